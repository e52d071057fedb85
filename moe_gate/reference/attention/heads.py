"""The rotary embedding, and moving attention heads between the experts' rows and the tokens."""

import torch
from einops import rearrange
from torch import Tensor

from moe_gate.reference.precision import working_dtype


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates element i of each of `[..., heads, head_dim]` together with element i + head_dim / 2, and rounds once."""
    wide = heads.to(working_dtype(heads))
    first, second = wide.chunk(2, -1)
    return (wide * cos.unsqueeze(-2) + torch.cat([-second, first], -1) * sin.unsqueeze(-2)).to(heads.dtype)


def rows_to_heads(rows: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """From `[tokens * K, heads, head_dim]` to `[..., heads * K, head_dim]`. Slots that are not kept give zeros."""
    slots = rows.index_select(0, positions.flatten().long()).view(*positions.shape, *rows.shape[1:])
    return rearrange(torch.where((positions < offsets[-1])[..., None, None], slots, 0), "... k h d -> ... (h k) d")


def heads_to_rows(heads: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """The inverse of `rows_to_heads`."""
    slots = heads.unflatten(-2, (-1, positions.shape[-1])).transpose(-3, -2)
    slots = torch.where((positions < offsets[-1])[..., None, None], slots, 0).flatten(0, -3)
    return torch.empty_like(slots).index_copy(0, positions.flatten().long(), slots)
