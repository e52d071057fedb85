"""The kernels of `kernels/permute/` as `torch.library` operators, with their shapes and their gradients."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import few_rows, heads, permute
from moe_gate.ops import backend as backends
from moe_gate.ops.eager import refuse_double_backward
from moe_gate.ops.operator import define


def on_kernels(backend: str, dtype: torch.dtype, device: torch.device, experts: int = 1) -> bool:
    """Whether a call gets the kernels. Only the sort has a limit on `experts`."""
    return backends.on_kernels(backend, permute.obstacle, dtype, device, experts)


def _dispatch_fake(x: Tensor, indices: Tensor, kept: Tensor | None, experts: int) -> tuple[Tensor, ...]:
    positions = indices.new_empty(indices.shape, dtype=torch.int32)
    return x.new_empty(indices.numel(), x.shape[-1]), positions, positions.new_empty(experts)


def _save_plan(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _dispatch_gradient(ctx: Any, d_rows: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    return None if d_rows is None else _dispatch_backward(d_rows, None, *ctx.saved_tensors), None, None, None


def _combine_fake(rows: Tensor, weights: Tensor | None, positions: Tensor, offsets: Tensor) -> Tensor:
    return rows.new_empty(*positions.shape[:-1], rows.shape[-1])


def _combine_gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    return *_combine_backward(d_y, *ctx.saved_tensors), None, None


def _swiglu_gradient(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    return _swiglu_backward(*ctx.saved_tensors, d_hidden), None


def _few_rows_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    """The weight's is laid out as the weight is, or accumulating it would take a copy."""
    refuse_double_backward()
    rows, weight, offsets = ctx.saved_tensors
    d_rows = few_rows_linear(d_result, weight.mT, offsets) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return d_rows, None, None
    if weight.is_contiguous():
        return d_rows, _few_rows_outer(d_result, rows, offsets), None
    return d_rows, _few_rows_outer(rows, d_result, offsets).mT, None


def _save_arrangement(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.to_rows = inputs[5]


def _arrange_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    return arrange_heads(d_result, *ctx.saved_tensors, not ctx.to_rows), *[None] * 5


dispatch = define(
    "dispatch(Tensor x, Tensor indices, Tensor? kept, int experts) -> (Tensor, Tensor, Tensor)",
    permute.dispatch,
    _dispatch_fake,
    _save_plan,
    _dispatch_gradient,
)
combine = define(
    "combine(Tensor rows, Tensor weights, Tensor positions, Tensor offsets) -> Tensor",
    permute.combine,
    _combine_fake,
    _save_inputs,
    _combine_gradient,
)
swiglu = define(
    "swiglu(Tensor gate_up, Tensor offsets) -> Tensor",
    permute.swiglu,
    lambda gate_up, offsets: gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2),
    _save_inputs,
    _swiglu_gradient,
)
few_rows_linear = define(
    "few_rows_linear(Tensor rows, Tensor weight, Tensor offsets) -> Tensor",
    few_rows.linear,
    lambda rows, weight, _: rows.new_empty(rows.shape[0], weight.shape[1]),
    _save_inputs,
    _few_rows_gradient,
)
arrange_heads = define(
    "arrange_heads(Tensor x, Tensor? cos, Tensor? sin, Tensor? positions, Tensor? offsets, bool to_rows) -> Tensor",
    heads.arrange,
    lambda x, cos, sin, positions, offsets, to_rows: heads.allocate(x, positions, to_rows),
    _save_arrangement,
    _arrange_gradient,
)
_few_rows_outer = define(
    "few_rows_outer(Tensor left, Tensor right, Tensor offsets) -> Tensor",
    few_rows.outer,
    lambda left, right, offsets: left.new_empty(offsets.shape[0], left.shape[1], right.shape[1]),
)
_dispatch_backward = define(
    "dispatch_backward(Tensor d_rows, Tensor? weights, Tensor positions, Tensor offsets) -> Tensor",
    permute.combine,
    _combine_fake,
)
_combine_backward = define(
    "combine_backward(Tensor d_y, Tensor rows, Tensor weights, Tensor positions, Tensor offsets) -> (Tensor, Tensor)",
    permute.combine_backward,
    lambda d_y, rows, weights, *_: (rows.new_empty(rows.shape), weights.new_empty(weights.shape)),
)
_swiglu_backward = define(
    "swiglu_backward(Tensor gate_up, Tensor offsets, Tensor d_hidden) -> Tensor",
    permute.swiglu,
    lambda gate_up, *_: gate_up.new_empty(gate_up.shape),
)
