"""`dispatch`, `swiglu_experts` and `combine` in one call.

For a few tokens they are one operator, which saves the host most of its time. Its autograd node holds all that it saved
until it returns, which for many tokens would raise the peak of memory.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import permute
from moe_gate.cuda.experts import few_tokens
from moe_gate.operators import define, refuse_double_backward
from moe_gate.ops.autocast import autocast
from moe_gate.ops.backend import on_kernels
from moe_gate.ops.experts.grouped import are_few
from moe_gate.ops.experts.verbs import check_projections, swiglu_experts
from moe_gate.ops.permute.verbs import check_routing, combine, dispatch
from moe_gate.routing import Routing


def routed_swiglu(x: Tensor, routing: Routing, gate_up_proj: Tensor, down_proj: Tensor, backend: str) -> Tensor:
    """Each token's weighted sum of its experts' results."""
    x, gate_up_proj, down_proj = autocast(x), autocast(gate_up_proj), autocast(down_proj)
    slots, weights = routing.indices.numel(), routing.weights
    few = (
        weights.dtype != torch.float64 and are_few(slots, gate_up_proj, backend) and are_few(slots, down_proj, backend)
    )
    if few and on_kernels(backend, permute.obstacle, down_proj.dtype, down_proj.device):
        check_routing(x, routing)
        check_projections(routing.num_experts, x, gate_up_proj, down_proj)
        return _few_tokens(x, weights, gate_up_proj, down_proj, routing.indices, routing.kept)[0]
    rows, plan = dispatch(x, routing, backend=backend)
    return combine(swiglu_experts(rows, plan.offsets, gate_up_proj, down_proj, backend=backend), plan, backend=backend)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[1:4], output[1])


def _gradient(ctx: Any, d_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    if d_y is None:
        return (None,) * 6
    needs = ctx.needs_input_grad[:4]
    gradients = _few_tokens_backward(d_y, *ctx.saved_tensors, needs[0], *needs[2:])
    return *[gradient if need else None for gradient, need in zip(gradients, needs, strict=True)], None, None


_OPERANDS = "Tensor weights, Tensor gate_up_proj, Tensor down_proj"
_few_tokens = define(
    f"few_tokens(Tensor x, {_OPERANDS}, Tensor indices, Tensor? kept) -> (Tensor, Tensor)",
    few_tokens.forward,
    few_tokens.allocate,
    _save,
    _gradient,
)
_few_tokens_backward = define(
    f"few_tokens_backward(Tensor d_y, {_OPERANDS}, Tensor steps, bool need_x, bool need_gate_up, bool need_down) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    few_tokens.backward,
    few_tokens.allocate_gradients,
)
