"""Moving tokens to their experts' rows and back. Slots that are not kept are selected away, since 0 * NaN is NaN."""

import torch
from torch import Tensor

from moe_gate.reference.precision import working_dtype
from moe_gate.reference.router import check_range


def dispatch(
    x: Tensor, indices: Tensor, kept: Tensor | None, experts: int, row_count: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, or only the first `row_count`, each slot's position among them, and the offsets."""
    check_range(indices if kept is None else indices * kept, experts)
    buckets = (indices if kept is None else torch.where(kept, indices, experts)).flatten().long()
    order = buckets.argsort(stable=True)
    positions = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    counts = buckets.new_zeros(experts + 1).scatter_add(0, buckets, torch.ones_like(buckets))
    plan = positions.view(indices.shape).int(), counts[:experts].cumsum(0).int()
    if row_count is not None:
        first = order[:row_count]
        rows = x.reshape(-1, x.shape[-1]).index_select(0, first // indices.shape[-1])
        return torch.where((buckets[first] < experts).unsqueeze(-1), rows, 0), *plan

    # A copy for each slot and then a permutation, so that the gradient is a sum in a fixed order.
    slots = x.unsqueeze(-2).expand(*indices.shape, x.shape[-1])
    if kept is not None:
        slots = torch.where(kept.unsqueeze(-1), slots, 0)
    return slots.reshape(-1, x.shape[-1]).index_select(0, order), *plan


def combine(rows: Tensor, weights: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """Each token's weighted sum of its rows, rounded once."""
    kept, dtype = positions < offsets[-1], working_dtype(rows, weights)
    if rows.shape[0] < positions.numel():  # Most slots have no row, so each row goes to its token.
        slots = positions.flatten().argsort()[: rows.shape[0]]
        real = kept.flatten()[slots].unsqueeze(-1)
        terms = torch.where(real, rows, 0).to(dtype) * torch.where(real, weights.flatten()[slots, None], 0).to(dtype)
        y = terms.new_zeros(*positions.shape[:-1], rows.shape[-1])
        return y.view(-1, rows.shape[-1]).index_add(0, slots // positions.shape[-1], terms).view_as(y).to(rows.dtype)
    slots = rows.index_select(0, positions.flatten().long()).view(*positions.shape, rows.shape[-1])
    slots = torch.where(kept.unsqueeze(-1), slots, 0).to(dtype)
    return (slots * torch.where(kept, weights, 0).to(dtype).unsqueeze(-1)).sum(-2).to(rows.dtype)
