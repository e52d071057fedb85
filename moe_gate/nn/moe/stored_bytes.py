"""Keeps averages of a model's parameters, such as EMA and SWA, from spoiling those that hold quantised bytes.

Such an average takes the bytes for numbers, computes in floats, and truncates the result as it copies it back.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from moe_gate.interop.methods import wrap_method
from moe_gate.interop.torch_internals import own_parameters, under_dispatch_mode


class StoredBytes(nn.Parameter):
    """A frozen parameter that only other bytes can overwrite. Its `detach()` and its `data` are of this class too."""

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Floats are taken only if they are an average of the present bytes with themselves, which changes nothing."""
        if not other.is_floating_point():
            return super().copy_(other, non_blocking)
        if not torch.allclose(other, self.to(other), rtol=1e-6, atol=0):
            raise ValueError(
                "this parameter holds the bytes of quantised experts, which floats cannot overwrite: "
                "average only models that have the same quantised weights, or call QuantizedWeight.copy_"
            )
        return self

    def detach(self) -> Tensor:
        return _protected(super().detach())

    @property
    def data(self) -> Tensor:
        return _protected(super().data)

    @data.setter
    def data(self, other: Tensor) -> None:
        if other.is_floating_point():
            self.copy_(other)
        else:
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """It stays frozen when a whole model is made trainable."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold a plain parameter, so that they open without this package."""
        return nn.Parameter(super().detach(), requires_grad=False).__reduce_ex__(protocol)


def protect(parameter: Any) -> None:
    """In place. A `DTensor` has to keep its class, so it is safe only in `AveragedModel`."""
    _teach_averaged_model()
    if type(parameter) is nn.Parameter:
        parameter.__class__ = StoredBytes


def _protected(alias: Tensor) -> Tensor:
    """The first run of a compiled graph is under a dispatch mode that needs each parameter's `data` to be plain."""
    return StoredBytes(alias, requires_grad=False) if type(alias) is Tensor and not under_dispatch_mode() else alias


@functools.cache
def _teach_averaged_model() -> None:
    """Its default on a GPU has no kernel for integers, and the others would expand the bytes to float32."""
    wrap_method(AveragedModel, "update_parameters", _update_parameters)


def _update_parameters(stock: Callable[..., None], average: AveragedModel, model: nn.Module) -> None:
    """Hides the bytes from PyTorch's method, and copies them as it does with buffers."""
    ours, theirs = _bytes_in(average.module), _bytes_in(model)
    if [key for _, key, _ in ours] != [key for _, key, _ in theirs]:
        raise ValueError("the model and its average are not quantised alike: quantise before making the AveragedModel")
    try:
        for experts, key, _ in ours + theirs:
            own_parameters(experts)[key] = None
        stock(average, model)
    finally:
        for experts, key, parameter in ours + theirs:
            own_parameters(experts)[key] = parameter
    for (_, _, target), (_, _, source) in zip(ours, theirs, strict=True):
        target.detach().copy_(source)


def _bytes_in(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    from moe_gate.nn.moe.quantizable import quantized_experts  # Here, because that module imports this one.

    return [(each, key, getattr(each, key)) for each in quantized_experts(model) for key in each.stored_keys()]
