"""Changing a module's class in place, and changing it back.

A new module would lose the hooks, and fail the `isinstance` tests, by which transformers records router logits. An
assigned `forward` would not pickle. A subclass of the original has neither fault.
"""

from types import MethodType
from typing import Any, ClassVar

from torch import nn

# Where an instance may hold a bound `forward`. accelerate keeps the real one under the second name.
_FORWARDS = ("forward", "_old_forward")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_subclasses: dict[tuple[type, type], type["Patched"]] = {}


class Unsupported(Exception):
    """Why a module stays as it is."""


class Patched(nn.Module):
    """The base of our mixins. A patched module's class derives from one of them, and then from `original`."""

    original: ClassVar[type[nn.Module]]
    backend: str

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this one has none of its own.
        return _blank, type(self).__bases__, self.__getstate__()

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), "patched by moe_gate"]))


def swap(module: nn.Module, mixin: type[Patched], **settings: Any) -> None:
    """`settings` become attributes, which `restore` removes."""
    if not isinstance(module, Patched):
        _set_class(module, _subclass(mixin, type(module)))
    vars(module).update(settings, _patch_settings=tuple(settings))


def restore(module: nn.Module) -> None:
    if not isinstance(module, Patched):
        return
    if "original" not in vars(type(module)):
        raise RuntimeError(f"{type(module).__name__} was derived from a patched class: undo that change first")
    for name in (*vars(module).pop("_patch_settings"), "_player"):
        vars(module).pop(name, None)
    _set_class(module, module.original)


def stock_class(module: nn.Module) -> type[nn.Module]:
    return module.original if isinstance(module, Patched) else type(module)


def runs_own_forward(module: nn.Module) -> bool:
    """Whether a call reaches the `forward` of the module's class, and not one that was assigned to it."""
    assigned = vars(module).get("_old_forward", vars(module).get("forward"))
    return assigned is None or getattr(assigned, "__func__", None) is type(module).forward


def is_hooked(module: nn.Module) -> bool:
    """Whether using the module's weight, in place of calling the module, would leave something out."""
    return "forward" in module.__dict__ or any(getattr(module, hooks) for hooks in _HOOKS)


def _subclass(mixin: type, original: type) -> type[Patched]:
    bases = mixin, original
    if bases not in _subclasses:
        # The name stays, because transformers and accelerate pick modules by it.
        _subclasses[bases] = type(original.__name__, bases, {"original": original, "__module__": mixin.__module__})
    return _subclasses[bases]


def _blank(mixin: type[Patched], original: type[nn.Module]) -> Patched:
    return object.__new__(_subclass(mixin, original))


def _set_class(module: nn.Module, new: type[nn.Module]) -> None:
    old = type(module).forward
    module.__class__ = new
    for name in _FORWARDS:
        if getattr(vars(module).get(name), "__func__", None) is old:
            vars(module)[name] = MethodType(new.forward, module)
