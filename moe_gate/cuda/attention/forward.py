"""Allocates and launches attention's forward kernel. There is one library for each dtype and tiling."""

import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention.schedule import SCHEDULERS, TILINGS, Problem, Tiling, choose, tiling_for
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch
from moe_gate.cuda.kernel import Kernel, Launcher, config_struct
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Int64, Pointer, address, contiguous, pack

MAX_HEAD_DIM = TILINGS[-1].head_dim
MAX_ROWS = 2**29  # positions times heads
_NO_WINDOW = 2**30


class HeadTensor(NamedTuple):
    data: Pointer
    batch: Int
    length: Int
    heads: Int
    head_dim: Int
    batch_stride: Int64
    position_stride: Int64
    head_stride: Int64


class Arguments(NamedTuple):
    q: Annotated[bytes, HeadTensor]
    k: Annotated[bytes, HeadTensor]
    v: Annotated[bytes, HeadTensor]
    out: Pointer
    lse: Pointer
    partial_out: Pointer
    partial_lse: Pointer
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    seqused_k: Pointer
    sequences: Int
    causal: Int
    window: Int
    scale: Float
    schedule: Int
    pack: Int
    splits: Int
    section_rows: Int
    resident_ctas: Int


KERNEL = Kernel("attention/forward.cuh", namespace="moe_gate::attention", forward=(Arguments,))


def builds(dtypes: Sequence[torch.dtype] = HALVES, head_dim: int | None = None) -> list[jit.Build]:
    """Everything that `attend` can need, by default for heads of every size."""
    tilings = TILINGS if head_dim is None else [tiling_for(head_dim)] if head_dim <= MAX_HEAD_DIM else []
    return [_build(dtype, tiling) for dtype in dtypes if dtype in HALVES for tiling in tilings]


def obstacle(dtype: torch.dtype, device: torch.device, head_dim: int) -> str | None:
    """Why the kernel cannot serve heads of this size and dtype, or None if it can."""
    if dtype not in HALVES:
        return f"q is {dtype}, and the attention kernel takes bfloat16 and float16"
    if head_dim > MAX_HEAD_DIM:
        return f"the head size is {head_dim}, and the attention kernel takes at most {MAX_HEAD_DIM}"
    if device.type == "cuda" and not torch.version.hip and device_arch(device) != HOPPER:
        return f"the architecture in use is {device_arch(device)}, and the attention kernel needs {HOPPER}"
    return card_obstacle(device) or jit.obstacle([_build(dtype, tiling_for(head_dim))])


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp of `[batch, length, heads, head_dim]`. Packed sequences are a batch of one."""
    batch, queries, heads, head_dim = q.shape
    if head_dim % 8:  # Rows must start on 16 bytes.
        q, k, v = (F.pad(tensor, (0, -head_dim % 8)) for tensor in (q, k, v))
        out, lse = forward(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, causal, window, scale)
        return out[..., :head_dim].contiguous(), lse

    _, keys, key_heads, _ = k.shape
    sequences = batch if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if (rows := max(max(batch * queries, sequences) * heads, keys)) >= MAX_ROWS:
        raise ValueError(f"this call has {rows} keys, or queries times heads, but the kernel takes under {MAX_ROWS}")
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, queries), dtype=torch.float32)
    if not (sequences and queries and keys):
        return out.zero_(), lse.fill_(-torch.inf)

    launch, sms, l2_bytes = _bound(q.get_device(), q.dtype, head_dim)
    kinds = cu_seqlens_q is not None, causal, window, seqused_k is not None
    schedule = choose(Problem(sequences, queries, keys, heads, key_heads, head_dim, *kinds), sms, l2_bytes)
    splits = schedule.splits
    partial_out, partial_lse = (lse.new_empty(splits, *whole.shape) if splits > 1 else None for whole in (out, lse))
    cu_seqlens_q, cu_seqlens_k, seqused_k = contiguous(cu_seqlens_q), contiguous(cu_seqlens_k), contiguous(seqused_k)
    (q, q_fields), (k, k_fields), (v, v_fields) = _readable(q), _readable(k), _readable(v)
    launch(
        q=q_fields,
        k=k_fields,
        v=v_fields,
        out=out.data_ptr(),
        lse=lse.data_ptr(),
        partial_out=address(partial_out),
        partial_lse=address(partial_lse),
        cu_seqlens_q=address(cu_seqlens_q),
        cu_seqlens_k=address(cu_seqlens_k),
        seqused_k=address(seqused_k),
        sequences=sequences,
        causal=causal,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        scale=scale,
        schedule=SCHEDULERS.index(schedule.scheduler),
        pack=schedule.pack,
        splits=splits,
        section_rows=schedule.section_rows,
        resident_ctas=sms,
    )
    return out, lse


def _readable(tensor: Tensor) -> tuple[Tensor, bytes]:
    """The tensor, or a copy if the TMA engine cannot read it in place, and its `HeadTensor`."""
    (batch, length, heads, head_dim), (by_batch, by_position, by_head, by_element) = tensor.shape, tensor.stride()
    # The stride of a dimension of size 1 can be anything.
    strides = by_batch if batch > 1 else 8, by_position if length > 1 else 8, by_head if heads > 1 else 8
    pointer = tensor.data_ptr()
    if by_element != 1 or pointer % 16 or (strides[0] | strides[1] | strides[2]) % 8 or 0 in strides:
        return _readable(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, pack(HeadTensor(pointer, batch, length, heads, head_dim, *strides))


@functools.cache
def _bound(device: int, dtype: torch.dtype, head_dim: int) -> tuple[Launcher, int, int]:
    """The launcher, and the card's SMs and bytes of L2."""
    card = torch.cuda.get_device_properties(device)
    launch = KERNEL.bind("forward", _build(dtype, tiling_for(head_dim)), device)
    return launch, card.multi_processor_count, card.L2_cache_size


def _build(dtype: torch.dtype, tiling: Tiling) -> jit.Build:
    config = config_struct(
        "Config",
        kDtype=DTYPE_NAMES[dtype],
        kHeadDim=tiling.head_dim,
        kWarpgroups=tiling.warpgroups,
        kBlockKeys=tiling.block_keys,
        kStages=tiling.stages,
    )
    name = f"the attention kernel for {dtype} heads of up to {tiling.head_dim}"
    return jit.Build(name, KERNEL.source(config, "<Config>"), HOPPER)
