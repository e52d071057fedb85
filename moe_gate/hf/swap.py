"""Changing a module's class in place, and changing it back.

A new module would lose the hooks, and fail the `isinstance` tests, by which transformers records router logits. An
assigned `forward` would not pickle. A subclass of the original has neither fault.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from torch.compiler import is_compiling

from moe_gate.interop.bypass import HOOKS, may_bypass
from moe_gate.interop.methods import module_of
from moe_gate.interop.torch_internals import assume_constant_result

# Where an instance may hold a bound `forward`. accelerate keeps the real one under the second name.
_FORWARDS = ("forward", "_old_forward")
# The methods of transformers' classes that our mixins stand in for.
_METHODS = ("forward", "route_tokens_to_experts", "map", "reduce")

_subclasses: dict[tuple[Any, ...], type["Patched"]] = {}


class Unsupported(Exception):
    """Why a module stays as it is."""


class Patched(nn.Module):
    """The base of our mixins. A patched module's class derives from one of them, and then from `original`."""

    original: ClassVar[type[nn.Module]]
    stock_methods: ClassVar[dict[str, Any]]
    """Those of `original` that the mixin reproduces."""
    is_permanent: ClassVar[bool] = False
    """Whether `original` could no longer run the module, so that `restore` leaves it alone."""
    backend: str = "auto"

    if TYPE_CHECKING:  # A mixin reads the attributes of `original`.

        def __getattr__(self, name: str) -> Any: ...

    def is_superseded(self) -> bool:
        """Whether another library has since replaced one of those."""
        pairs = [(getattr(self.original, name), stock) for name, stock in self.stock_methods.items()]
        return not all(theirs is stock or _is_rewrapped(theirs, stock) for theirs, stock in pairs)

    def check_may_run_unpatched(self) -> None:
        """Raises if a call that another library's method serves would lose more than speed."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and a patched class has only its original's.
        return _blank, type(self).__bases__, self.__getstate__()

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), "patched by moe_gate"]))


def swap(module: nn.Module, mixin: type[Patched], **settings: Any) -> None:
    """`settings` become attributes, which `restore` removes."""
    if not isinstance(module, mixin):
        _set_class(module, _subclass(mixin, stock_class(module)))
    configure(module, **settings)


def configure(module: nn.Module, **settings: Any) -> None:
    """Adds to the settings of a patched module, or changes them."""
    vars(module).update(settings, _patch_settings={*vars(module).get("_patch_settings", ()), *settings})


def restore(modules: Mapping[str, nn.Module]) -> None:
    """Gives those that are patched their original classes back: all of them, or none."""
    patched = {
        name: module for name, module in modules.items() if isinstance(module, Patched) and not module.is_permanent
    }
    for name, module in patched.items():
        if "original" not in vars(type(module)):
            raise RuntimeError(f"cannot restore {name!r}: its class became {type(module).__name__} after patching")
        if module.stock_methods and not may_bypass(module, allow=HOOKS):  # A wrapper would go on calling ours.
            raise RuntimeError(f"cannot restore {name!r}: its forward was wrapped or replaced after patching")
    for module in set(patched.values()):  # A module may have several names.
        for name in (*vars(module).pop("_patch_settings"), "_accumulators", "_replayer"):
            vars(module).pop(name, None)
        _set_class(module, module.original)


def stock_class(module: nn.Module) -> type[nn.Module]:
    return module.original if isinstance(module, Patched) else type(module)


def runs_stock_code(module: nn.Module) -> bool:
    """Whether no other library has replaced the module's `forward`, or a method of its class in transformers."""
    kind = stock_class(module)
    methods = [getattr(kind, name) for name in _METHODS if hasattr(kind, name)]
    return may_bypass(module, allow=HOOKS) and (not is_transformers(kind) or all(map(_is_stock, methods)))


def _is_stock(method: object) -> bool:
    return module_of(method).startswith(("transformers.", "torch."))


def is_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def _subclass(mixin: type, original: type) -> type[Patched]:
    names = [name for name in _METHODS if getattr(mixin, name, None) is not getattr(nn.Module, name, None)]
    stock = {name: method if _is_stock(method := getattr(original, name)) else None for name in names}
    key = mixin, original, *stock.values()
    if key not in _subclasses:
        members = {name: _unless_replaced(getattr(mixin, name), original, stock[name]) for name in names}
        facts = {"original": original, "stock_methods": stock, "__module__": mixin.__module__}
        # The name stays, because transformers and accelerate pick modules by it.
        _subclasses[key] = type(original.__name__, (mixin, original), members | facts)
    return _subclasses[key]


def _unless_replaced(ours: Callable[..., Any], original: type, stock: object) -> Callable[..., Any]:
    """A subclass's method would hide one that another library puts on the original class. This one gives way."""
    name = ours.__name__

    @functools.wraps(ours)
    def method(*args: Any, **kwargs: Any) -> Any:
        if (theirs := getattr(original, name)) is stock or _is_rewrapped(theirs, stock):
            return ours(*args, **kwargs)
        args[0].check_may_run_unpatched()
        if not is_compiling():
            warnings.warn(f"{original.__name__} runs unpatched, because its {name} was replaced", stacklevel=1)
        return theirs(*args, **kwargs)

    return method


@assume_constant_result
def _is_rewrapped(method: Any, stock: Any) -> bool:
    """transformers wraps the `forward` of `FP8Experts` once more whenever it makes such a module."""
    return stock is not None and _is_stock(method) and inspect.unwrap(method) is inspect.unwrap(stock)


def _blank(mixin: type[Patched], original: type[nn.Module]) -> Patched:
    return object.__new__(_subclass(mixin, original))


def _set_class(module: nn.Module, new: type[nn.Module]) -> None:
    old = type(module).forward
    module.__class__ = new
    for name in _FORWARDS:
        if getattr(vars(module).get(name), "__func__", None) is old:
            vars(module)[name] = MethodType(new.forward, module)
