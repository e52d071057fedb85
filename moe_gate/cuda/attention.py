"""Allocates and launches the kernels of `kernels/attention/`. There is one library for each dtype and tiling."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention_schedule import SCHEDULERS, TILINGS, Problem, Tiling, choose, tiling_for
from moe_gate.cuda.binding import QUEUE, address, check, current_device, current_stream, packed
from moe_gate.cuda.source import HOPPER
from moe_gate.cuda.support import card_obstacle, device_arch

MAX_HEAD_DIM = TILINGS[-1].head_dim
MAX_ROWS = 2**29  # positions times heads
_NO_WINDOW = 2**30
_DTYPES = {torch.bfloat16: "kBFloat16", torch.float16: "kFloat16"}
_ARGUMENTS = struct.Struct(f"{QUEUE}{'P4i3q' * 3}7P3if5i0P")  # `Arguments` in kernels/attention/problem.cuh


def builds(dtypes: Sequence[torch.dtype] = tuple(_DTYPES)) -> list[jit.Build]:
    """Everything that `attend` can need."""
    return [_build(dtype, tiling) for dtype in dtypes if dtype in _DTYPES for tiling in TILINGS]


def obstacle(dtype: torch.dtype, device: torch.device, head_dim: int) -> str | None:
    """Why the kernel cannot serve heads of this size and dtype, or None if it can."""
    if dtype not in _DTYPES:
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
    device, options = q.get_device(), (cu_seqlens_q, cu_seqlens_k, seqused_k, causal, window, scale)
    if current_device() != device:
        with torch.cuda.device(device):
            return forward(q, k, v, *options)
    batch, queries, heads, head_dim = q.shape
    if head_dim % 8:  # Rows must start on 16 bytes.
        q, k, v = (F.pad(tensor, (0, -head_dim % 8)) for tensor in (q, k, v))
        out, lse = forward(q, k, v, *options)
        return out[..., :head_dim].contiguous(), lse

    _, keys, key_heads, _ = k.shape
    sequences = batch if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if (rows := max(max(batch * queries, sequences) * heads, keys)) >= MAX_ROWS:
        raise ValueError(f"this call has {rows} keys, or queries times heads, but the kernel takes under {MAX_ROWS}")
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, queries), dtype=torch.float32)
    if not (sequences and queries and keys):
        return out.zero_(), lse.fill_(-torch.inf)

    run, sms, l2_bytes = _entry_point(device, q.dtype, head_dim)
    kinds = cu_seqlens_q is not None, causal, window, seqused_k is not None
    schedule = choose(Problem(sequences, queries, keys, heads, key_heads, head_dim, *kinds), sms, l2_bytes)
    splits = schedule.splits
    parts = [lse.new_empty(splits, *whole.shape) if splits > 1 else None for whole in (out, lse)]
    lengths = packed(cu_seqlens_q), packed(cu_seqlens_k), packed(seqused_k)
    (q, q_fields), (k, k_fields), (v, v_fields) = _readable(q), _readable(k), _readable(v)
    arguments = _ARGUMENTS.pack(
        current_stream(device), device, *q_fields, *k_fields, *v_fields,
        *map(address, (out, lse, *parts, *lengths)), sequences, causal, min(window or _NO_WINDOW, _NO_WINDOW), scale,
        SCHEDULERS.index(schedule.scheduler), schedule.pack, splits, schedule.section_rows, sms,
    )  # fmt: skip
    check(run(arguments, device))
    return out, lse


def _readable(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor, or a copy if the TMA engine cannot read it in place, and its `Tensor4d`."""
    (batch, length, heads, head_dim), (by_batch, by_position, by_head, by_element) = tensor.shape, tensor.stride()
    # The stride of a dimension of size 1 can be anything.
    strides = by_head if heads > 1 else 8, by_position if length > 1 else 8, by_batch if batch > 1 else 8
    pointer = tensor.data_ptr()
    if by_element != 1 or pointer % 16 or (strides[0] | strides[1] | strides[2]) % 8 or 0 in strides:
        return _readable(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, (pointer, head_dim, heads, length, batch, *strides)


@functools.cache
def _entry_point(device: int, dtype: torch.dtype, head_dim: int) -> tuple[Callable[..., bytes | None], int, int]:
    """The function to call, and the card's SMs and bytes of L2."""
    (library,) = jit.load([_build(dtype, tiling_for(head_dim))])
    run = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)(("run", library))
    card = torch.cuda.get_device_properties(device)
    return run, card.multi_processor_count, card.L2_cache_size


def _build(dtype: torch.dtype, tiling: Tiling) -> jit.Build:
    source = f"""#include "attention/kernel.cuh"
using namespace moe_gate;
struct Config {{
  static constexpr Dtype kDtype = Dtype::{_DTYPES[dtype]};
  static constexpr int kHeadDim = {tiling.head_dim}, kWarpgroups = {tiling.warpgroups};
  static constexpr int kBlockKeys = {tiling.block_keys}, kStages = {tiling.stages};
}};
static_assert(sizeof(attention::Arguments) == {_ARGUMENTS.size});
MOE_EXPORT char const* run(attention::Arguments const* args, int device) {{
  return on_device(device, [&] {{ return attention::launch_forward<Config>(*args); }});
}}
"""
    return jit.Build(f"the attention kernel for {dtype} heads of up to {tiling.head_dim}", source, HOPPER)
