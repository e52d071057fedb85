"""The methods of other libraries' classes: wrapping one where there is no hook, and telling who defined one."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap_method(kind: type, name: str, ours: Callable[..., Any]) -> None:
    """`ours` gets the method that it replaces as its first argument."""
    stock = getattr(kind, name)

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs)

    setattr(kind, name, method)


def module_of(function: object) -> str:
    """The name of the module that defines it, or "". Its `__module__` would not do, since `wraps` copies that."""
    return getattr(function, "__globals__", {}).get("__name__", "")
