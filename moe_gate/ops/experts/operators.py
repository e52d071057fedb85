"""The experts' linear layers and activation as operators, with their shapes and their gradients."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moe_gate.cuda.experts import few_rows, gemm
from moe_gate.cuda.experts import swiglu as activation
from moe_gate.operators import define, refuse_double_backward, save_inputs
from moe_gate.reference import experts as reference


def _define_linear(name: str, linear: Callable[..., Tensor], outer: Callable[..., Tensor], is_kernel: bool) -> Any:
    """Each expert's `rows @ weight.T`, and its `left.T @ right`. Each is the other's gradient."""

    def linear_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        if is_kernel:
            refuse_double_backward()
        rows, weight, offsets = ctx.saved_tensors
        d_rows = linear_operator(d_result, weight.mT, offsets) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return d_rows, None, None
        if weight.is_contiguous():
            return d_rows, outer_operator(d_result, rows, offsets), None
        return d_rows, outer_operator(rows, d_result, offsets).mT, None  # Laid out as the weight is, to save a copy.

    def outer_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        left, right, offsets = ctx.saved_tensors
        return linear_operator(right, d_result, offsets), linear_operator(left, d_result.mT, offsets), None

    linear_operator = define(
        f"{name}_linear(Tensor rows, Tensor weight, Tensor offsets) -> Tensor",
        linear,
        lambda rows, weight, _: rows.new_empty(rows.shape[0], weight.shape[1]),
        save_inputs,
        linear_gradient,
        any_device=not is_kernel,
    )
    outer_operator = define(
        f"{name}_outer(Tensor left, Tensor right, Tensor offsets) -> Tensor",
        outer,
        lambda left, right, offsets: left.new_empty(offsets.shape[0], left.shape[1], right.shape[1]),
        save_inputs,
        outer_gradient,
        any_device=not is_kernel,
    )
    return linear_operator


def _swiglu_gradient(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    return _swiglu_backward(*ctx.saved_tensors, d_hidden), None


gemm_linear = _define_linear("grouped", gemm.linear, gemm.outer, is_kernel=True)
few_rows_linear = _define_linear("few_rows", few_rows.linear, few_rows.outer, is_kernel=True)
# An operator, because a compiler cannot trace a loop whose bounds are data.
looped_linear = _define_linear("looped", reference.linear, reference.outer, is_kernel=False)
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
