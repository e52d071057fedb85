"""The router's gradient, in two halves: the rule's, and the linear layer's.

The operator runs both in one autograd node. Eager calls give each a node of its own: a node's incoming gradients and
saved tensors live until it returns, so those of the rule are then gone before the largest tensor, x's gradient, is
allocated. Both save the same tensors in the same order, since a checkpoint may take one way and recompute the other.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import router as kernels
from moe_gate.interop.torch_internals import may_be_transformed
from moe_gate.operators import define, refuse_double_backward
from moe_gate.ops.router.linear import as_matrix, logits_of, token_gradient, weight_gradient
from moe_gate.ops.router.plan import make_rule, rule_fields

RULE_SCHEMA = (
    "int top_k, str score, bool renormalize, float scale, int num_groups, int top_groups, int group_top, "
    "float? softcap, bool round_logits"
)


def save_linear(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> tuple[Any, ...]:
    """Returns the tensors that `linear_gradients` takes."""
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    return x if weight.requires_grad or may_be_transformed() else None, weight, mask


def linear_gradients(
    ctx: Any, dz: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of x, the weight and the bias, which are the first inputs of `ctx`."""
    need_x, need_weight, need_bias, *_ = ctx.needs_input_grad
    d_weight = d_bias = None
    if need_weight:
        x = x if mask is None else torch.where(mask.unsqueeze(-1), x, 0)  # 0 * NaN is NaN
        d_weight = weight_gradient(dz, x, weight.dtype)
        del x
    if need_bias:
        d_bias = as_matrix(dz).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return token_gradient(dz, weight, ctx.x_dtype) if need_x else None, d_weight, d_bias


def save_rule(ctx: Any, call: kernels.Call, outputs: kernels.Outputs, mask: Tensor | None) -> tuple[Any, ...]:
    """Returns the tensors that `rule_gradient` takes."""
    _weights, chosen, logits, counts, *_other_stats, picked, _histogram = outputs
    ctx.set_materialize_grads(False)
    ctx.call = call
    return logits if call.logits else picked, chosen, mask, counts if call.stats else None


def rule_gradient(ctx: Any, saved: tuple[Any, ...], incoming: tuple[Any, ...]) -> Tensor:
    """The raw logits' gradient, from those of the `Outputs`."""
    refuse_double_backward()
    call, (d_weights, _d_chosen, d_logits, _d_counts, *d_stats, _d_picked, _d_histogram) = ctx.call, incoming
    dtype = call.x_dtype if call.weight_dtype is None else kernels.operand_dtype(call.x_dtype, call.weight_dtype)
    wanted = d_weights, d_logits if call.logits else None, *(d_stats if call.stats else [None] * 3)
    return _route_backward(*saved, *wanted, call.logits, dtype, *rule_fields(call.rule))


def route_with_gradient(forward: kernels.Forward, operands: tuple[Any, ...], return_logits: bool) -> kernels.Outputs:
    x, weight, bias, _selection_bias, mask, _indices = operands
    return _Rule.apply(x if weight is None else _Linear.apply(x, weight, bias, mask), forward, operands, return_logits)


class _Linear(torch.autograd.Function):
    """Computes nothing. Its result only has the shape of the logits, which the fused kernel need never store."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(*save_linear(ctx, x, weight, bias, mask))
        shape, dtype = (*x.shape[:-1], weight.shape[0]), kernels.operand_dtype(x.dtype, weight.dtype)
        return x.new_empty_strided(shape, (0,) * x.ndim, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        return *linear_gradients(ctx, dz, *ctx.saved_tensors), None


class _Rule(torch.autograd.Function):
    """Runs the forward kernel on `operands`, and sends the gradient to `logits`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, forward: Any, operands: tuple[Any, ...], return_logits: bool) -> Any:
        weights, chosen, dense, *stats, _picked, histogram = outputs = forward(*operands, logits_of)
        *_, mask, _indices = operands
        ctx.save_for_backward(*save_rule(ctx, forward.call, outputs, mask))
        return weights, chosen, dense if return_logits else None, *stats, None, histogram

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        return rule_gradient(ctx, ctx.saved_tensors, incoming), None, None, None


def _backward(*arguments: Any) -> Tensor:
    *tensors, dense, dtype = arguments[:-_RULE_LENGTH]
    return kernels.backward(make_rule(*arguments[-_RULE_LENGTH:]), dense, dtype, *tensors)


def _backward_fake(saved: Tensor, *arguments: Any) -> Tensor:
    dtype, experts, *_ = arguments[-_RULE_LENGTH - 1 :]
    return saved.new_empty(*saved.shape[:-1], experts, dtype=dtype)


_RULE_LENGTH = 1 + len(RULE_SCHEMA.split(","))

# `saved` holds all logits if `dense`, and else those of the chosen experts.
_route_backward = define(
    "route_backward(Tensor saved, Tensor indices, Tensor? mask, Tensor? counts, Tensor? d_weights, Tensor? d_logits, "
    "Tensor? d_shares, Tensor? d_balance, Tensor? d_z, bool dense, ScalarType dtype, int experts, "
    f"{RULE_SCHEMA}) -> Tensor",
    _backward,
    _backward_fake,
)
