"""The one way to define a `torch.library` operator, and when a call may skip PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from moe_gate import func_grad
from moe_gate.interop.torch_internals import (
    any_requires_grad,
    assume_constant_result,
    in_dual_level,
    in_func_grad,
    is_jit_tracing,
    may_be_transformed,
    may_have_dispatch_mode,
)

_library = torch.library.Library("moe_gate", "DEF")
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, torch.dtype})


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    gradient: Callable[..., Any] | None = None,
    *,
    any_device: bool = False,
) -> Callable[..., Any]:
    """Registers an operator, and returns a function that calls it by the cheapest way that will do.

    Tracers, transforms, dispatch modes and tensor subclasses must see the operator. Other calls skip the dispatcher,
    whose autograd costs the host twice what a classic `Function` does.

    Args:
        schema: Its name and arguments. The first is a tensor.
        run: Computes the results.
        fake: Allocates them.
        save: `save(ctx, inputs, output)` keeps what `gradient(ctx, *incoming)` needs.
        any_device: Whether `run` also takes tensors that are not on a CUDA device.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd" if any_device else "CUDA")
    torch.library.register_fake(f"moe_gate::{name}", fake, lib=_library)
    operator = getattr(torch.ops.moe_gate, name).default
    differentiable = transformable = None
    if gradient:
        torch.library.register_autograd(operator, gradient, setup_context=save, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = run(*inputs)
            if save:
                save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradient)}
        function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        differentiable, transformable = function.apply, func_grad.make_function(operator, save, gradient)

    def call(*inputs: Any) -> Any:
        if not (is_plain(*inputs) and (inputs[0].is_cuda or (any_device and inputs[0].is_cpu))):
            if in_dual_level():
                _refuse_tangents(name, inputs)
            if not any_device:  # A trace would keep the kernel that its example's sizes chose, for any other sizes.
                refuse_tracing("kernels")
            if not is_compiling() and transformable and in_func_grad():
                return transformable(*inputs)
            return operator(*inputs)
        if differentiable and torch.is_grad_enabled() and any_requires_grad(*inputs):
            return differentiable(*inputs)
        return run(*inputs)

    return call


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The `save` of an operator whose inputs are all tensors, and all needed."""
    ctx.save_for_backward(*inputs)


def is_plain(*arguments: object) -> bool:
    """False wherever PyTorch has to see a call, and for a tensor subclass, whose address may not be its data's."""
    if is_compiling() or may_have_dispatch_mode() or is_jit_tracing() or may_be_transformed() or in_dual_level():
        return False
    return _PLAIN.issuperset(map(type, arguments))


def is_eager(*arguments: object) -> bool:
    """False only under a tracer and for a subclass: a dispatch mode may cover just one of a checkpoint's two passes."""
    return not (is_compiling() or is_jit_tracing()) and _PLAIN.issuperset(map(type, arguments))


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording the calls on this tensor, so that the host may not wait for them."""
    return tensor.is_cuda and not is_compiling() and torch.cuda.is_current_stream_capturing()


@assume_constant_result
def is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()  # The first spares importing `torch.onnx`.


def refuse_tracing(subject: str) -> None:
    if not is_compiling() and is_jit_tracing():
        raise NotImplementedError(f"torch.jit.trace cannot record moe_gate's {subject}: use torch.export")


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_gate's kernels have no double backward: use backend='torch' with create_graph=True")


def _refuse_tangents(name: str, inputs: tuple[Any, ...]) -> None:
    """PyTorch drops the tangents of an operator that is defined in Python, and says nothing."""
    floats = (each for each in inputs if isinstance(each, Tensor) and each.is_floating_point())
    # A wrapper of `torch.func` shows only the tangent of the innermost transform, and a compiler's tensor none.
    if is_compiling() or any(
        torch.func.debug_unwrap(each) is not each or unpack_dual(each).tangent is not None for each in floats
    ):
        raise NotImplementedError(
            f"moe_gate::{name} has no forward-mode derivative: use reverse mode. With backend='torch', select, "
            "dispatch and combine have one, and so has route without round_logits and batch_invariant"
        )
