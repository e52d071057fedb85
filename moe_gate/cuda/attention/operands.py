"""Queries, keys and values as attention's kernels take them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.cuda.structs import Int, Int64, Pointer, pack

MAX_ROWS = 2**29  # keys, or queries times heads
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


def readable(tensor: Tensor) -> tuple[Tensor, bytes]:
    """The tensor, or a copy if the TMA engine cannot read it in place, and its `HeadTensor`."""
    (batch, length, heads, head_dim), (by_batch, by_position, by_head, by_element) = tensor.shape, tensor.stride()
    # The stride of a dimension of size 1 can be anything.
    strides = by_batch if batch > 1 else 8, by_position if length > 1 else 8, by_head if heads > 1 else 8
    pointer = tensor.data_ptr()
    if by_element != 1 or pointer % 16 or (strides[0] | strides[1] | strides[2]) % 8 or 0 in strides:
        return readable(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, pack(HeadTensor(pointer, batch, length, heads, head_dim, *strides))


def padded(tensor: Tensor) -> Tensor:
    """With zeros after each head, so that every row starts on 16 bytes."""
    return F.pad(tensor, (0, -tensor.shape[-1] % 8)) if tensor.shape[-1] % 8 else tensor


def count_sequences(q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Raises if the kernels' 32-bit indices could not reach every row."""
    batch, queries, heads, _ = q.shape
    sequences = batch if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if (rows := max(max(batch * queries, sequences) * heads, k.shape[1])) >= MAX_ROWS:
        raise ValueError(f"this call has {rows} keys, or queries times heads, but the kernel takes under {MAX_ROWS}")
    return sequences


def window_field(window: int | None) -> int:
    return min(window or _NO_WINDOW, _NO_WINDOW)
