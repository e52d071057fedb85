"""Allocates and launches the kernel of `kernels/permute/heads.cuh`."""

from torch import Tensor

from moe_gate.cuda.binding import DTYPE_CODES, address, packed
from moe_gate.cuda.permute import last_offset, launch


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
    cos, sin, positions = packed(cos), packed(sin), packed(positions)
    launch(
        "heads", source, source.data_ptr(), result.data_ptr(), address(positions),
        0 if offsets is None else last_offset(offsets), address(cos), address(sin),
        heads * head_dim if to_rows else source.stride(0), slots // top_k, top_k, heads, head_dim,
        1 if cos is None else len(cos), to_rows, DTYPE_CODES[source.dtype],
    )  # fmt: skip
    return result


def allocate(source: Tensor, positions: Tensor | None, to_rows: bool) -> Tensor:
    (count, heads, head_dim), top_k = source.shape, 1 if positions is None else positions.shape[-1]
    if to_rows:
        return source.new_empty(count * top_k, heads // top_k, head_dim)
    return source.new_empty(count // top_k, heads * top_k, head_dim)
