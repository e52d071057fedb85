"""`dispatch`, `swiglu_experts` and `combine` in one call.

With a few tokens the host's time rivals the GPU's, so their five kernels share one set of checks and one autograd node.
A node holds all that it saved until it returns, which for many tokens would raise the peak of memory.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gate.ops import permute_library as kernels
from moe_gate.ops.eager import is_eager, refuse_double_backward
from moe_gate.ops.experts import autocast, check_projections, swiglu_experts
from moe_gate.ops.grouped import are_few
from moe_gate.ops.permute import check_routing, combine, dispatch
from moe_gate.routing import Routing


def routed_swiglu(x: Tensor, routing: Routing, gate_up_proj: Tensor, down_proj: Tensor, backend: str) -> Tensor:
    """Each token's weighted sum of its experts' results."""
    x, gate_up_proj, down_proj = autocast(x), autocast(gate_up_proj), autocast(down_proj)
    if _one_node_serves(x, routing, gate_up_proj, down_proj, backend):
        check_routing(x, routing)
        check_projections(routing.num_experts, x, gate_up_proj, down_proj)
        operands = x, routing.weights, gate_up_proj, down_proj, routing.indices, routing.kept
        return _FewTokens.apply(*operands) if torch.is_grad_enabled() else _forward(*operands)[0]
    rows, plan = dispatch(x, routing, backend=backend)
    return combine(swiglu_experts(rows, plan.offsets, gate_up_proj, down_proj, backend=backend), plan, backend=backend)


def _one_node_serves(x: Tensor, routing: Routing, gate_up_proj: Tensor, down_proj: Tensor, backend: str) -> bool:
    if not is_eager(x, routing.weights, routing.indices, routing.kept) or routing.weights.dtype == torch.float64:
        return False
    slots = routing.indices.numel()
    return are_few(slots, gate_up_proj, backend) and are_few(slots, down_proj, backend)


def _forward(
    x: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, kept: Tensor | None
) -> tuple[Tensor, ...]:
    """The result, and then what its gradient needs."""
    rows, positions, offsets = kernels.dispatch(x, indices, kept, gate_up_proj.shape[0])
    gate_up = kernels.few_rows_linear(rows, gate_up_proj, offsets)
    hidden = kernels.swiglu(gate_up, offsets)
    results, weights = kernels.few_rows_linear(hidden, down_proj, offsets), weights.float()
    y = kernels.combine(results, weights, positions, offsets)
    return y, rows, gate_up, hidden, results, weights, positions, offsets


class _FewTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        y, *saved = _forward(*operands)
        ctx.save_for_backward(*operands[2:4], *saved)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        gate_up_proj, down_proj, rows, gate_up, hidden, results, weights, positions, offsets = ctx.saved_tensors
        need_x, _, need_gate_up, need_down, *_ = ctx.needs_input_grad
        d_results, d_weights = kernels.combine_backward(d_y, results, weights, positions, offsets)
        d_hidden, d_down = kernels.few_rows_gradients(hidden, down_proj, offsets, d_results, True, need_down)
        d_both = kernels.swiglu_backward(gate_up, offsets, d_hidden)
        d_rows, d_gate_up = kernels.few_rows_gradients(rows, gate_up_proj, offsets, d_both, need_x, need_gate_up)
        d_x = kernels.dispatch_backward(d_rows, None, positions, offsets) if need_x else None
        return d_x, d_weights, d_gate_up, d_down, None, None
