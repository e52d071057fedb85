"""The router's gradient in eager mode, as two autograd nodes: one for the rule, and one for the linear layer.

A node's incoming gradients and saved tensors live until it returns. With two nodes, those of the rule are gone before
the largest tensor, x's gradient, is allocated.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gate import cuda, reference
from moe_gate.ops.eager import is_plain, refuse_double_backward
from moe_gate.ops.plan import Plan


def route_with_gradient(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    indices: Tensor | None,
    plan: Plan,
) -> cuda.Outputs:
    logits = x if weight is None else _Linear.apply(x, weight, bias, mask)
    return _Rule.apply(logits, (x, weight, bias, selection_bias, mask, indices), plan)


def linear_gradients(
    ctx: Any, dz: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of x, the weight and the bias, which are the first inputs of `ctx`. It has `x_dtype` and `bias_dtype`."""
    need_x, need_weight, *need_rest = ctx.needs_input_grad
    rows = _matrix(dz)
    d_x = d_weight = d_bias = None
    if need_weight:
        x = x if mask is None else torch.where(mask.unsqueeze(-1), x, 0)  # 0 * NaN is NaN
        d_weight = _product(rows.T, _matrix(x), weight.dtype)
        del x
    if ctx.bias_dtype is not None and need_rest[0]:
        d_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    if need_x:
        d_x = _product(rows, weight, ctx.x_dtype)
        d_x = d_x if dz.ndim == 2 else d_x.view(*dz.shape[:-1], weight.shape[1])
    return d_x, d_weight, d_bias


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    product = reference.linear(a, b.T, None) if a.dtype == torch.float32 else torch.mm(a, b)
    return product if product.dtype == dtype else product.to(dtype)


class _Linear(torch.autograd.Function):
    """Computes nothing. Its result only has the shape of the logits, which the fused kernel need never store."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
        ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
        ctx.save_for_backward(x if weight.requires_grad else None, weight, mask)
        shape, dtype = (*x.shape[:-1], weight.shape[0]), cuda.operand_dtype(x.dtype, weight.dtype)
        return x.new_empty_strided(shape, (0,) * x.ndim, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        return *linear_gradients(ctx, dz, *ctx.saved_tensors), None


class _Rule(torch.autograd.Function):
    """Runs the forward kernel on `operands`, and sends the gradient to `logits`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, operands: tuple[Any, ...], plan: Plan) -> cuda.Outputs:
        assert plan.saving_forward is not None
        weights, chosen, dense, counts, shares, balance, z, picked = plan.saving_forward(*operands)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(picked if dense is None else dense, chosen, operands[4], counts)
        ctx.plan, ctx.logits_dtype = plan, logits.dtype
        return weights, chosen, dense if plan.return_logits else None, counts, shares, balance, z, None

    @staticmethod
    def backward(ctx: Any, d_weights: Any, _: Any, d_logits: Any, __: Any, *d_stats: Any) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        plan, tensors = ctx.plan, (*ctx.saved_tensors, d_weights, d_logits, *d_stats[:3])
        if is_plain(*tensors):
            return cuda.backward(plan.rule, plan.saves_all_logits, ctx.logits_dtype, *tensors), None, None
        settings = plan.saves_all_logits, ctx.logits_dtype, plan.rule.experts, *plan.options
        return torch.ops.moe_gate.route_backward(*tensors, *settings), None, None
