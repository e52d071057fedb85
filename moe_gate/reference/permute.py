"""Moving tokens to their experts' rows and back. Slots that are not kept are selected away, since 0 * NaN is NaN."""

import torch
from torch import Tensor

from moe_gate.reference.precision import working_dtype
from moe_gate.reference.router import check_range


def dispatch(x: Tensor, indices: Tensor, kept: Tensor | None, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, each slot's position among them, and the offsets."""
    check_range(indices if kept is None else indices * kept, experts)
    buckets = (indices if kept is None else torch.where(kept, indices, experts)).flatten().long()
    order = buckets.argsort(stable=True)
    positions = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    counts = buckets.new_zeros(experts + 1).scatter_add(0, buckets, torch.ones_like(buckets))

    # A copy for each slot and then a permutation, so that the gradient is a sum in a fixed order.
    slots = x.unsqueeze(-2).expand(*indices.shape, x.shape[-1])
    if kept is not None:
        slots = torch.where(kept.unsqueeze(-1), slots, 0)
    rows = slots.reshape(-1, x.shape[-1]).index_select(0, order)
    return rows, positions.view(indices.shape).int(), counts[:experts].cumsum(0).int()


def combine(rows: Tensor, weights: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """Each token's weighted sum of its rows, rounded once."""
    kept, dtype = positions < offsets[-1], working_dtype(rows, weights)
    slots = rows.index_select(0, positions.flatten().long()).view(*positions.shape, rows.shape[-1])
    slots = torch.where(kept.unsqueeze(-1), slots, 0).to(dtype)
    return (slots * torch.where(kept, weights, 0).to(dtype).unsqueeze(-1)).sum(-2).to(rows.dtype)
