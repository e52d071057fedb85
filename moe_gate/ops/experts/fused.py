"""Hopper's kernels for the experts as one operator, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.experts import layer
from moe_gate.operators import define, refuse_double_backward

_DIFFERENTIABLE = 6  # the leading inputs


def fused_experts(
    operands: tuple[Tensor | None, ...], routing: tuple[Tensor | None, ...], rows: int, code: str, weigh_inputs: bool
) -> Tensor:
    """The arguments are those of `layer.forward`, in its order."""
    save = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
    return _experts(*operands, *routing, rows, code, weigh_inputs, save)[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, *operands, indices, _, given_offsets, _, code, weigh_inputs, ctx.has_saved = inputs
    _, pre_activation, *own_sort = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(pre_activation)
    ctx.settings, ctx.inputs = (code, weigh_inputs), len(inputs)
    sort = [None, given_offsets, None] if indices is None else own_sort
    ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, *operands, pre_activation, *sort)


def _gradient(ctx: Any, d_y: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    if not ctx.has_saved:
        raise RuntimeError("this graph was traced without gradients: trace it again with inputs that require them")
    if d_y is None:
        return (None,) * ctx.inputs
    needs = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    gradients = _experts_backward(d_y, *ctx.saved_tensors, *ctx.settings, needs)
    wanted = [gradient if need else None for gradient, need in zip(gradients, needs, strict=True)]
    return *wanted, *[None] * (ctx.inputs - _DIFFERENTIABLE)


_OPERANDS = "Tensor? weights, Tensor up_proj, Tensor down_proj, Tensor? up_bias, Tensor? down_bias"
_experts = define(
    f"experts(Tensor x, {_OPERANDS}, Tensor? indices, Tensor? kept, Tensor? offsets, SymInt rows, str activation, "
    "bool weigh_inputs, bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    layer.forward,
    layer.allocate,
    _save,
    _gradient,
)
_experts_backward = define(
    f"experts_backward(Tensor d_y, Tensor? x, {_OPERANDS}, Tensor pre_activation, Tensor? positions, Tensor offsets, "
    "Tensor? order, str activation, bool weigh_inputs, bool[] needs) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    layer.backward,
    layer.allocate_gradients,
)
