"""Attention's gradients from PyTorch's cuDNN and flash kernels, given our kernel's result and log-sum-exp."""

import torch
from torch import Tensor

from moe_gate.reference.attention import Options
from moe_gate.torch_internals import cudnn_attention_backward, flash_attention_backward

Gradients = tuple[Tensor, Tensor, Tensor]

_MOST_SEQUENCES = 65535  # a dimension of their grids


def serves(q: Tensor, k: Tensor, options: Options) -> bool:
    sequences = q.shape[0] if options.cu_seqlens_q is None else options.cu_seqlens_q.shape[0] - 1
    some_work = q.numel() > 0 and k.numel() > 0 and 0 < sequences <= _MOST_SEQUENCES
    known = options.seqused_k is None and q.shape[-1] % 8 == 0
    has_flash = flash_attention_backward is not None and torch.backends.cuda.is_flash_attention_available()
    return some_work and known and has_flash


def backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options) -> Gradients:
    operands = [_aligned(tensor) for tensor in (d_out, q, k, v, out)]
    d_q, d_k, d_v = (_cudnn if _cudnn_serves(q, k, options) else _flash)(operands, lse, options)
    return d_q.contiguous(), d_k.contiguous(), d_v.contiguous()


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def _cudnn_serves(q: Tensor, k: Tensor, options: Options) -> bool:
    """cuDNN is the faster, but knows no window, aligns a causal mask top left, and builds a plan for each shape."""
    if options.cu_seqlens_q is not None or options.window is not None or torch.are_deterministic_algorithms_enabled():
        return False
    usual = q.shape[1] == k.shape[1] and q.shape[1] % 128 == 0 and q.shape[-1] in (64, 128)
    has_cudnn = cudnn_attention_backward is not None and torch.backends.cudnn.is_available()
    return usual and has_cudnn and torch.backends.cuda.cudnn_sdp_enabled()


def _cudnn(operands: list[Tensor], lse: Tensor, options: Options) -> Gradients:
    length, no_seed = lse.shape[-1], lse.new_empty((), dtype=torch.int64)
    d_q, d_k, d_v = cudnn_attention_backward(
        *(tensor.transpose(1, 2) for tensor in operands), lse.unsqueeze(-1), no_seed, no_seed, None, None, None,
        length, length, 0.0, options.causal, scale=options.scale,
    )  # fmt: skip
    return d_q.transpose(1, 2), d_k.transpose(1, 2), d_v.transpose(1, 2)


def _flash(operands: list[Tensor], lse: Tensor, options: Options) -> Gradients:
    cu_q, cu_k, queries, keys = options.cu_seqlens_q, options.cu_seqlens_k, operands[1].shape[1], operands[2].shape[1]
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # It subtracts this from the -inf of a row without keys.
    if cu_q is not None and cu_k is not None:
        operands, lse, cu_q, cu_k = [tensor[0] for tensor in operands], lse[0], cu_q.contiguous(), cu_k.contiguous()
    window = {}
    if options.window is not None and options.window < keys:
        window = {"window_size_left": options.window - 1, "window_size_right": 0}
    no_seed = lse.new_empty(2, dtype=torch.uint64)
    # All the rows stand in for the longest sequence's, which only the device knows.
    d_q, d_k, d_v = flash_attention_backward(
        *operands, lse, cu_q, cu_k, queries, keys, 0.0, options.causal, no_seed, no_seed, scale=options.scale, **window
    )
    if cu_q is None or cu_k is None:
        return d_q, d_k, d_v
    return _zero_outside(d_q, cu_q)[None], _zero_outside(d_k, cu_k)[None], _zero_outside(d_v, cu_k)[None]


def _zero_outside(gradient: Tensor, bounds: Tensor) -> Tensor:
    """The flash kernel leaves the rows of no sequence unwritten."""
    rows = torch.arange(gradient.shape[0], device=gradient.device)[:, None, None]
    return gradient.masked_fill_((rows < bounds[0]) | (rows >= bounds[-1]), 0)
