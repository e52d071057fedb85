"""Allocates and launches the move between the experts' rows and attention's heads, with the rotary embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.card import HOPPER, card_obstacle, device_arch, dtype_obstacle
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.structs import DTYPE_CODES, Int, Int64, Pointer, address, contiguous, last_offset


class HeadsArguments(NamedTuple):
    source: Pointer
    result: Pointer
    positions: Pointer
    end: Pointer
    cos: Pointer
    sin: Pointer
    row_stride: Int64
    tokens: Int
    top_k: Int
    heads: Int
    head_dim: Int
    table_rows: Int
    to_rows: Int
    dtype: Int


KERNEL = Kernel("attention/heads.cuh", heads=(HeadsArguments,))


def builds(arch: str = HOPPER) -> list[jit.Build]:
    return [KERNEL.build(arch)]


def obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernel cannot serve heads of `dtype`, or None if it can."""
    return dtype_obstacle(dtype) or card_obstacle(device) or jit.obstacle(builds(device_arch(device)))


def arrange(
    source: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    offsets: Tensor | None,
    to_rows: bool,
) -> Tensor:
    """From rows, `[tokens * K, heads, head_dim]`, to `[tokens, heads * K, head_dim]`, or back."""
    result, top_k = allocate(source, positions, to_rows), 1 if positions is None else positions.shape[-1]
    if not result.numel():
        return result
    slots, heads, head_dim = (result if to_rows else source).shape
    if to_rows or source.stride()[1:] != (head_dim, 1):  # Rows may be a slice of wider ones, as keys are.
        source = source.contiguous()
    cos, sin, positions = contiguous(cos), contiguous(sin), contiguous(positions)
    arguments = HeadsArguments(
        source=source.data_ptr(),
        result=result.data_ptr(),
        positions=address(positions),
        end=0 if offsets is None else last_offset(offsets),
        cos=address(cos),
        sin=address(sin),
        row_stride=heads * head_dim if to_rows else source.stride(0),
        tokens=slots // top_k,
        top_k=top_k,
        heads=heads,
        head_dim=head_dim,
        table_rows=1 if cos is None else len(cos),
        to_rows=to_rows,
        dtype=DTYPE_CODES[source.dtype],
    )
    KERNEL.launch("heads", source.get_device(), arguments)
    return result


def allocate(source: Tensor, positions: Tensor | None, to_rows: bool) -> Tensor:
    (count, heads, head_dim), top_k = source.shape, 1 if positions is None else positions.shape[-1]
    if to_rows:
        return source.new_empty(count * top_k, heads // top_k, head_dim)
    return source.new_empty(count // top_k, heads * top_k, head_dim)
