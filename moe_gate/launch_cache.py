"""Caches the launch plan for each combination of shapes, strides and dtypes.

In a model that generates, Python runs from cold caches, and each function on the way to a launch costs microseconds.
So a call skips the checks and choices that an earlier one of the same signature has passed.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe_gate.interop.torch_internals import any_requires_grad
from moe_gate.operators import is_plain

T = TypeVar("T")
Signature = tuple[Any, ...]

_MOST_SIGNATURES = 4096


def signature_of(tensors: Iterable[Tensor | None], *settings: Any) -> Signature:
    return settings, *[None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]


class LaunchCache(dict[Signature | None, T]):
    def __init__(self, with_gradients: bool = False) -> None:
        """If calls that need gradients are served too, their signature says which tensors require them."""
        self._with_gradients = with_gradients

    def find(self, tensors: tuple[Tensor | None, ...], *settings: Any) -> tuple[Signature | None, T | None]:
        """The signature, which is None for a call that must be checked, and its cached plan. Nothing is checked."""
        if not is_plain(*tensors):
            return None, None
        try:
            if torch.is_grad_enabled() and any_requires_grad(*tensors):
                if not self._with_gradients:
                    return None, None
                settings = settings, *[t is not None and t.requires_grad for t in tensors]
            signature = settings, *[None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
            return signature, self.get(signature)
        except (AttributeError, TypeError, RuntimeError):  # The checks will name the argument.
            return None, None

    def add(self, signature: Signature, plan: T) -> None:
        if len(self) >= _MOST_SIGNATURES:
            self.clear()
        self[signature] = plan
