"""Allocates for and calls `kernels/permute/few_tokens.cuh`."""

import torch
from torch import Tensor

from moe_gate.cuda.binding import DTYPE_CODES, address, packed
from moe_gate.cuda.few_rows import readable
from moe_gate.cuda.permute import SLOTS_PER_CTA, launch, sort_schedule

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]

_ABSENT = (0,) * 6


def forward(
    x: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the steps that led to it, which the backward pass reads."""
    y, steps = allocate(x, weights, gate_up_proj, down_proj)
    x, weights, indices, kept = x.contiguous(), weights.contiguous(), indices.contiguous(), packed(kept)
    (gate_up_proj, down_proj), sort, sizes = _describe(weights, gate_up_proj, down_proj, indices.dtype)
    values = [tensor.data_ptr() for tensor in (x, weights, gate_up_proj, down_proj, y, steps)]
    launch("few_tokens", x, indices.data_ptr(), address(kept), *sort, *values, *_ABSENT, *sizes)
    return y, steps


def backward(
    d_y: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, steps: Tensor, *needs: bool
) -> Gradients:
    """Of x, the weights and the two projections. `needs` are for x and the projections: the unneeded are empty."""
    (gate_up_proj, down_proj), sort, sizes = _describe(weights, gate_up_proj, down_proj, torch.int32)
    results = allocate_gradients(d_y, weights, gate_up_proj, down_proj, steps, *needs)
    d_y, d_steps = d_y.contiguous(), torch.empty_like(steps)
    values = 0, 0, gate_up_proj.data_ptr(), down_proj.data_ptr(), 0, steps.data_ptr()
    gradients = [tensor.data_ptr() for tensor in (*results, d_y, d_steps)]  # An empty tensor's address is null.
    launch("few_tokens_backward", d_y, 0, 0, *sort, *values, *gradients, *sizes)
    return results


def allocate(x: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    (experts, hidden, intermediate), slots = down_proj.shape, weights.numel()
    counts = (slots // SLOTS_PER_CTA + 1) * (experts + 1)  # At least the sort's workspace.
    halves = slots * (2 * hidden + 3 * intermediate) + 2 * (2 * slots + experts + counts)  # `Steps`
    return x.new_empty(x.shape), x.new_empty(2 * halves, dtype=torch.uint8)


def allocate_gradients(
    d_y: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, _: Tensor, *needs: bool
) -> Gradients:
    need_x, need_gate_up, need_down = needs
    return (
        d_y.new_empty(d_y.shape if need_x else 0),
        weights.new_empty(weights.shape),
        torch.empty_like(gate_up_proj) if need_gate_up else d_y.new_empty(0),
        torch.empty_like(down_proj) if need_down else d_y.new_empty(0),
    )


def _describe(
    weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, index_dtype: torch.dtype
) -> tuple[tuple[Tensor, Tensor], tuple[int, ...], tuple[int, ...]]:
    """Projections that the kernels can read, the sort's fields after `kept`, and the fields after the arrays."""
    (experts, hidden, intermediate), slots = down_proj.shape, weights.numel()
    (gate_up_proj, gate_up_transposed), (down_proj, down_transposed) = readable(gate_up_proj), readable(down_proj)
    sort = 0, 0, 0, slots, experts, index_dtype == torch.int64, *sort_schedule(slots, experts)
    dtypes = DTYPE_CODES[down_proj.dtype], DTYPE_CODES[weights.dtype]
    sizes = weights.shape[-1], hidden, intermediate, gate_up_transposed, down_transposed, *dtypes
    return (gate_up_proj, down_proj), sort, sizes
