"""Making a `torch.library` operator of a launch, its shapes and its gradient."""

from collections.abc import Callable
from typing import Any

import torch

from moe_gate.ops.eager import is_plain

_library = torch.library.Library("moe_gate", "FRAGMENT")


def define(
    schema: str,
    launch: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers an operator, and returns a function that calls it by the cheapest way that will do.

    Tracers, dispatch modes and tensor subclasses must see the operator. Other calls skip the dispatcher, whose
    autograd costs the host twice what a classic `Function` does.
    """
    name = _library.define(schema)
    _library.impl(name, launch, "CUDA")
    torch.library.register_fake(f"moe_gate::{name}", fake, lib=_library)
    operator = getattr(torch.ops.moe_gate, name).default
    differentiable = None
    if save and gradient:
        torch.library.register_autograd(operator, gradient, setup_context=save, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = launch(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradient)}
        function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        differentiable = function.apply

    def call(*inputs: Any) -> Any:
        if not is_plain(*inputs):
            return operator(*inputs)
        if differentiable and torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return differentiable(*inputs)
        return launch(*inputs)

    return call
