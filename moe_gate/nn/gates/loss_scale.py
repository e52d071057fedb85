"""How a gate's auxiliary loss joins the backward pass, and how it learns by what factor the task's loss was scaled.

A gate cannot see that factor, so it has to be told. `state_scale` tells it for one backward pass, and a fixed scale
serves the passes that state none. A backward pass with neither raises.

Scales are read and written inside operators. Those run when a compiled graph runs, and no compiler traces them.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate.interop.torch_internals import (
    assert_on_device,
    call_after_backward,
    has_gradient_hooks,
    may_be_transformed,
)
from moe_gate.nn.gates.accumulators import Accumulators
from moe_gate.operators import define

_NOT_STATED = (
    "this backward pass reached a gate's auxiliary loss, but the gate was not told how the task's loss is scaled. "
    "Run backward on moe_gate.add_auxiliary_losses(model, loss), or give Trainer a moe_gate.hf.BalancingCallback, or "
    "call moe_gate.set_auxiliary_loss_scale(model, scale) before the forward pass. "
    "For gradients without the auxiliary losses, call model.eval()"
)
_TWO_SCALES = "two results of add_auxiliary_losses were scaled differently: call it once, on the sum of the losses"


def attach_loss(weights: Tensor, loss: Tensor, accumulators: Accumulators) -> Tensor:
    """A copy of `weights`. A backward pass through it also backpropagates `loss`, times the stated scale."""
    if not loss.requires_grad:
        return weights
    if is_compiling():
        return _Attach.apply(weights, loss, accumulators.pass_scale, accumulators.fixed_scale)
    return apply(_Attach, weights, loss, accumulators)


def state_scale(
    total: Tensor, loss: Tensor, scales: list[Tensor], adjust: Callable[[Tensor], Tensor] | None, is_final: bool
) -> Tensor:
    """A copy of `total`. In a backward pass, its gradient becomes the `pass_scale` of some gates.

    Args:
        total: The value of the task's `loss` plus those of the auxiliary losses.
        loss: It gets the gradient. If a hook changes that, the scale changes too.
        scales: The `pass_scale` of each gate.
        adjust: What a hook on the model's outputs does to the task's gradient, if there is such a hook.
        is_final: Whether it is an error to state the scale again in the same pass.
    """
    if not is_compiling() and adjust is None and not is_final and loss.grad_fn is not None and has_gradient_hooks(loss):
        output = loss.output_nr

        def restate(grads: tuple[Tensor, ...]) -> None:
            for scale in scales:
                scale.data.copy_(grads[output].detach())

        loss.grad_fn.register_prehook(restate)  # It runs after the tensor's own hooks.
    return apply(_StateScale, total, loss, adjust, is_final, *scales)


def apply(function: Any, *inputs: Any) -> Tensor:
    """For an autograd function that copies its first input. The form for `torch.func` costs the host twice as much."""
    return (function if is_compiling() or not may_be_transformed() else _for_transforms(function)).apply(*inputs)


class _Attach(torch.autograd.Function):
    """Its last inputs are the accumulators, or under a compiler their two scales."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, *source: Any) -> Tensor:
        ctx.source = list(source)  # Not save_for_backward, whose hooks may copy a scale before it is written.
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if len(ctx.source) == 2:
            return grad, _read_scale(ctx.source[0], ctx.source[1], grad.detach()), None, None
        # A second-order pass comes through the weights too, and would have the losses' gradient added to it.
        if getattr(ctx, "made_graph", False):
            raise RuntimeError(
                "a gate with a loss coefficient has no double backward: set its coefficients to 0, and add "
                "the losses of its routing by hand"
            )
        ctx.made_graph = torch.is_grad_enabled()
        (accumulators,) = ctx.source
        return grad, _read_scale(accumulators.pass_scale, accumulators.fixed_scale, None), None


class _StateScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, loss: Tensor, adjust: Any, is_final: bool, *scales: Tensor) -> Tensor:
        ctx.adjust, ctx.is_final, ctx.scales = adjust, is_final, list(scales)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad.detach() if ctx.adjust is None else ctx.adjust(grad.detach())
        written = _write_scale(scale, ctx.scales, ctx.is_final)
        return None, written if is_compiling() else grad, None, None, *(None for _ in ctx.scales)


@functools.cache
def _for_transforms(function: Any) -> Any:
    methods = {
        "forward": lambda first, *_: first.clone(),
        "setup_context": lambda ctx, inputs, _: function.forward(ctx, *inputs),
    }
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(function.__name__, (function,), {**members, "generate_vmap_rule": True})


class _Statement:
    """Says that some scales are valid. Only the backward pass holds it, so it also ends with a pass that raises."""

    def __init__(self, is_final: bool) -> None:
        self.is_final, self.is_valid, self.was_read = is_final, True, False
        call_after_backward(self._end)

    def _end(self) -> None:
        self.is_final = self.is_valid = False


# By the address of each `pass_scale`, because an operator is given nothing but tensors.
_statements: weakref.WeakValueDictionary[int, _Statement] = weakref.WeakValueDictionary()


def _write(grad: Tensor, scales: list[Tensor], is_final: bool) -> Tensor:
    statement = _Statement(is_final)
    for scale in scales:
        if (earlier := _statements.get(scale.data_ptr())) is not None and earlier.is_final:
            raise RuntimeError("BalancingCallback adds the auxiliary losses: remove your call of add_auxiliary_losses")
        if earlier is not None and earlier.is_valid and not earlier.was_read:  # Both are meant for the same calls.
            assert_on_device(scale.isclose(grad.to(scale), atol=0, equal_nan=True), _TWO_SCALES)
        _statements[scale.data_ptr()] = statement
        scale.data.copy_(grad)  # `data` keeps the version, which a compiled graph that saved the scale checks.
    return grad.clone()


def _read(pass_scale: Tensor, fixed_scale: Tensor | None, after: Tensor | None) -> Tensor:
    if (statement := _statements.get(pass_scale.data_ptr())) is not None and statement.is_valid:
        statement.was_read = True
        return pass_scale.clone()
    if fixed_scale is None:
        raise RuntimeError(_NOT_STATED)
    return fixed_scale.clone()


# In a compiled graph, writing and reading are ordered by the gradient that flows from one to the other. That is why
# `read_scale` takes one as `after`: without it, a compiler would be free to read the scale in the forward pass.
_write_scale = define(
    "write_scale(Tensor grad, Tensor[] scales, bool is_final) -> Tensor",
    _write,
    lambda grad, *_: torch.empty_like(grad),
    any_device=True,
)
_read_scale = define(
    "read_scale(Tensor pass_scale, Tensor? fixed_scale, Tensor? after) -> Tensor",
    _read,
    lambda pass_scale, *_: torch.empty_like(pass_scale),
    any_device=True,
)
