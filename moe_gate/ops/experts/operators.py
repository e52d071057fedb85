"""The experts' linear layers and activation as operators, with their shapes and their gradients."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moe_gate.cuda.experts import few_rows, linear
from moe_gate.cuda.experts import swiglu as activation
from moe_gate.operators import define, refuse_double_backward, save_inputs
from moe_gate.projection import layout_of
from moe_gate.reference import experts as reference

Operator = Callable[..., Tensor]


def _define_weight_gradient(name: str, run: Operator, gradient: Any = None) -> Operator:
    """Each expert's `left.T @ right`. Only the reference's has a gradient, and runs on any device."""
    return define(
        f"{name}_weight_gradient(Tensor left, Tensor right, Tensor offsets) -> Tensor",
        run,
        lambda left, right, offsets: left.new_empty(offsets.shape[0], left.shape[1], right.shape[1]),
        save_inputs,
        gradient,
        any_device=gradient is not None,
    )


def _gradient_of_weight(operator: Operator, d_result: Tensor, rows: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    """Laid out as the weight is, to save a copy."""
    return operator(d_result, rows, offsets) if weight.is_contiguous() else operator(rows, d_result, offsets).mT


def _define_plain_linear(name: str, run: Operator, weight_gradient: Operator, is_kernel: bool) -> Operator:
    """Each expert's `rows @ weight.T`, for weights that are not quantised."""

    def gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        if is_kernel:
            refuse_double_backward()
        (rows, offsets, weight), (need_rows, _, need_weight) = ctx.saved_tensors, ctx.needs_input_grad
        d_rows = operator(d_result, offsets, weight.mT) if need_rows else None
        d_weight = _gradient_of_weight(weight_gradient, d_result, rows, offsets, weight) if need_weight else None
        return d_rows, None, d_weight

    operator = define(
        f"{name}_linear(Tensor rows, Tensor offsets, Tensor weight) -> Tensor",
        run,
        lambda rows, _, weight: rows.new_empty(rows.shape[0], weight.shape[1]),
        save_inputs,
        gradient,
        any_device=not is_kernel,
    )
    return operator


def _looped_second_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offsets = ctx.saved_tensors
    return looped_linear(right, offsets, d_result), looped_linear(left, offsets, d_result.mT), None


few_rows_linear = _define_plain_linear(
    "few_rows", few_rows.linear, _define_weight_gradient("few_rows", few_rows.weight_gradient), is_kernel=True
)
# The loops are operators because a compiler cannot trace a loop whose bounds are data.
looped_linear = _define_plain_linear(
    "looped",
    reference.linear,
    _define_weight_gradient("looped", reference.weight_gradient, _looped_second_gradient),
    is_kernel=False,
)


def _quantized_fake(rows: Tensor, _: Tensor, data: Tensor, scales: Tensor, halves: bool, backward: bool) -> Tensor:
    layout = layout_of(data, scales)
    return rows.new_empty(rows.shape[0], layout.inputs if backward else layout.outputs)


def _save_quantized(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, data, scales, ctx.halves, ctx.is_backward = inputs
    ctx.save_for_backward(offsets, data, scales)


def _quantized_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_backward:
        raise RuntimeError("quantised experts have no double backward: dequantize their weights")
    return looped_quantized_linear(d_result, *ctx.saved_tensors, ctx.halves, True), None, None, None, None, None


looped_quantized_linear = define(
    "looped_quantized_linear(Tensor rows, Tensor offsets, Tensor data, Tensor scales, bool halves, bool backward) "
    "-> Tensor",
    reference.quantized_linear,
    _quantized_fake,
    _save_quantized,
    _quantized_gradient,
    any_device=True,
)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, offsets, weight, bias, scales, ctx.halves = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    _, _, need_weight, *_ = ctx.needs_input_grad
    ctx.save_for_backward(rows if need_weight else None, offsets, weight, scales)


def _grouped_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    rows, offsets, weight, scales = ctx.saved_tensors
    need_rows, _, need_weight, need_bias, *_ = ctx.needs_input_grad
    d_rows = _grouped_input_gradient(d_result, offsets, weight, scales, ctx.halves) if need_rows else None
    d_weight = _gradient_of_weight(_grouped_weight_gradient, d_result, rows, offsets, weight) if need_weight else None
    d_bias = _grouped_bias_gradient(d_result, offsets).to(ctx.bias_dtype) if need_bias else None
    return d_rows, None, d_weight, d_bias, None, None


grouped_linear = define(
    "grouped_linear(Tensor rows, Tensor offsets, Tensor weight, Tensor? bias, Tensor? scales, bool halves) -> Tensor",
    linear.forward,
    lambda rows, _, weight, *rest: rows.new_empty(rows.shape[0], weight.shape[1]),
    _save_grouped,
    _grouped_gradient,
)
_grouped_input_gradient = define(
    "grouped_input_gradient(Tensor d_result, Tensor offsets, Tensor weight, Tensor? scales, bool halves) -> Tensor",
    linear.input_gradient,
    lambda d_result, _, weight, scales, halves: d_result.new_empty(d_result.shape[0], layout_of(weight, scales).inputs),
)
_grouped_weight_gradient = _define_weight_gradient("grouped", linear.weight_gradient)
_grouped_bias_gradient = define(
    "grouped_bias_gradient(Tensor d_result, Tensor offsets) -> Tensor",
    linear.bias_gradient,
    lambda d_result, offsets: d_result.new_empty(offsets.shape[0], d_result.shape[1]),
)


def _swiglu_gradient(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    return _swiglu_backward(*ctx.saved_tensors, d_hidden), None


swiglu = define(
    "swiglu(Tensor gate_up, Tensor offsets) -> Tensor",
    activation.swiglu,
    lambda gate_up, offsets: gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2),
    save_inputs,
    _swiglu_gradient,
)
_swiglu_backward = define(
    "swiglu_backward(Tensor gate_up, Tensor offsets, Tensor d_hidden) -> Tensor",
    activation.swiglu,
    lambda gate_up, *_: gate_up.new_empty(gate_up.shape),
)
