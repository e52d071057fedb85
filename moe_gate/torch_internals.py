"""Every private name of PyTorch's that the package uses, each with what serves in its place if a release drops it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _private(path: str, fallback: Any) -> Any:
    """`torch.<path>` if this release has it."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


# Inductor's generated code calls these three, at a fraction of the cost of the public functions.
current_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_current_device: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# These let a warm call skip a slower way that is always right, so "true" is a safe answer.
may_have_dispatch_mode: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: True)
may_autocast: Callable[[], bool] = _private("_C._is_any_autocast_enabled", lambda: True)

any_requires_grad: Callable[..., bool] = _private(
    "_C._any_requires_grad", lambda *values: any(getattr(value, "requires_grad", False) for value in values)
)


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition.is_meta and not condition:
        raise RuntimeError(message)


assert_on_device: Callable[[Tensor, str], None] = _private("_assert_async", _assert_on_host)

# Attention's gradients from another kernel's result. Without them, the definition computes the gradients.
cudnn_attention_backward = _private("ops.aten._scaled_dot_product_cudnn_attention_backward", None)
flash_attention_backward = _private("ops.aten._flash_attention_backward", None)


def assume_constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
