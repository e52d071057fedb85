"""The forward kernels as the operator `moe_gate::route`, for tracers, dispatch modes and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import router as kernels
from moe_gate.operators import define
from moe_gate.ops.router.gradient import RULE_SCHEMA, linear_gradients, rule_gradient, save_linear, save_rule
from moe_gate.ops.router.linear import logits_of
from moe_gate.ops.router.plan import make_rule, rule_fields, saves_all_logits


def route_by_operator(call: kernels.Call, operands: tuple[Any, ...], for_backward: bool) -> kernels.Outputs:
    x, weight, bias, selection_bias, mask, indices = operands
    dense = saves_all_logits(call) if for_backward else call.logits
    tensors = x, weight, bias, None if selection_bias is None else selection_bias.detach(), mask, indices
    options = dense, call.stats, for_backward and not dense, call.histogram, call.index_dtype, call.batch_invariant
    _experts, *rule = rule_fields(call.rule)  # The operator reads their number from a shape.
    weights, chosen, logits, counts, shares, balance, z, _picked, histogram = _operator(*tensors, *options, *rule)
    if not call.stats:
        counts = shares = balance = z = None
    if not call.histogram:
        histogram = None
    return weights, chosen, logits if call.logits else None, counts, shares, balance, z, None, histogram


def _parse(*arguments: Any) -> tuple[kernels.Call, tuple[Any, Any, Any, Any, Any, Any]]:
    """The operator's arguments as the call and its operands."""
    x, weight, bias, selection_bias, mask, indices, *settings = arguments
    logits, stats, picked, histogram, index_dtype, invariant, *fields = settings
    call = kernels.Call(
        make_rule(int(x.shape[-1] if weight is None else weight.shape[0]), *fields),
        x_dtype=x.dtype,
        weight_dtype=None if weight is None else weight.dtype,
        width=int(x.shape[-1]),
        device=x.device,
        bias=bias is not None,
        selection_bias=selection_bias is not None,
        index_dtype=index_dtype,
        batch_invariant=invariant,
        logits=logits,
        stats=stats,
        picked=picked,
        histogram=histogram,
    )
    return call, (x, weight, bias, selection_bias, mask, indices)


def _filled(outputs: kernels.Outputs) -> tuple[Tensor, ...]:
    return tuple(outputs[0].new_empty(0) if output is None else output for output in outputs)


def _route(*arguments: Any) -> tuple[Tensor, ...]:
    call, operands = _parse(*arguments)
    return _filled(kernels.forward_for(call)(*operands, logits_of))


def _route_fake(*arguments: Any) -> tuple[Tensor, ...]:
    call, (x, *_) = _parse(*arguments)
    weights = x.new_empty(*x.shape[:-1], call.rule.top_k, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=call.index_dtype)
    return _filled((weights, ids, *kernels.allocate_extras(call, ids)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    call, (x, weight, bias, _selection_bias, mask, _indices) = _parse(*inputs)
    *_, picked, _histogram = output
    ctx.mark_non_differentiable(picked)
    ctx.inputs = len(inputs)
    linear = (None, None, None) if weight is None else save_linear(ctx, x, weight, bias, mask)
    ctx.save_for_backward(*linear, *save_rule(ctx, call, output, mask))


def _gradient(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
    if not (ctx.call.logits or ctx.call.picked):
        raise RuntimeError("this graph was traced without gradients: trace it again with inputs that require them")
    x, weight, mask, *saved = ctx.saved_tensors
    dz = rule_gradient(ctx, tuple(saved), incoming)
    gradients = (dz,) if weight is None else linear_gradients(ctx, dz, x, weight, mask)
    return *gradients, *[None] * (ctx.inputs - len(gradients))


# Returns `Outputs`, with empty tensors for what was not asked for. Without a weight, `x` holds logits.
_operator = define(
    "route(Tensor x, Tensor? weight, Tensor? bias, Tensor? selection_bias, Tensor? mask, Tensor? indices, "
    "bool logits, bool stats, bool picked, bool histogram, ScalarType index_dtype, bool batch_invariant, "
    f"{RULE_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _route,
    _route_fake,
    _save,
    _gradient,
)
