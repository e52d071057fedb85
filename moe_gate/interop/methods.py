"""Wrapping a method of another library's class, where that library has no hook for us."""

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
