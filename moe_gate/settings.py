"""Checks of single settings. Each returns the value as Python's own type, or names it and says what is allowed.

A NumPy scalar must not get further: `torch.compile` takes it for a tensor, and a narrow one overflows in arithmetic.
"""

import math
from typing import Any

import numpy as np
import torch

FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_TINY = torch.finfo(torch.float32).tiny  # The reciprocal of anything smaller may be infinite.
_INT64_MAX = 2**63 - 1


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's. Anything else stays as it is."""
    return value.item() if isinstance(value, np.generic) else value


def check_flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value := plain(value), int | float) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{named(name, value)} must be True or False")


def check_integer(name: str, value: Any, least: int, most: int | None = None, bound: str = "") -> int:
    """`bound` says where `most` comes from."""
    is_integer = isinstance(value := plain(value), int) and not isinstance(value, bool)
    if is_integer and least <= value <= (_INT64_MAX if most is None else most):
        return value
    if most is not None:
        allowed = f"an integer from {least} to {most}" + (f" ({bound})" if bound else "")
    elif is_integer and value > _INT64_MAX:
        allowed = "an integer that int64 can hold"
    else:
        allowed = "a positive integer" if least == 1 else f"an integer of at least {least}"
    raise ValueError(f"{named(name, value)} must be {allowed}")


def check_number(name: str, value: Any) -> float:
    if isinstance(value := plain(value), int | float) and (value == 0 or FLOAT32_TINY <= abs(value) <= FLOAT32_MAX):
        return float(value)
    raise ValueError(f"{named(name, value)} must be a finite number that float32 can hold")


def check_positive(name: str, value: Any) -> float:
    if isinstance(value := plain(value), int | float) and FLOAT32_TINY <= value <= FLOAT32_MAX:
        return float(value)
    raise ValueError(f"{named(name, value)} must be a positive finite number that float32 can hold")


def check_not_negative(name: str, value: Any, below: float = math.inf) -> float:
    """For rates and coefficients, which a schedule may take as close to zero as it likes."""
    if isinstance(value := plain(value), int | float) and 0 <= value < below and value <= FLOAT32_MAX:
        return float(value)
    bound = "finite in float32" if below == math.inf else f"below {below}"
    raise ValueError(f"{named(name, value)} must be a number that is at least 0 and {bound}")


def check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if not isinstance(value, type(allowed[0])) or value not in allowed:  # An array would compare element by element.
        raise ValueError(f"{named(name, value)} must be one of {allowed}")
    return value


def check_type(name: str, value: Any, kind: Any, description: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is a {type(value).__name__}, but must be {description}")
    return value


def named(name: str, value: Any) -> str:
    """The start of a message: with the value if that is short, and else with its type."""
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return f"{name}={value!r}"
    return f"{name} is a {type(value).__name__}, but"


def store_plain(frozen: Any, **fields: Any) -> None:
    """For a frozen dataclass's `__post_init__`, which has checked these fields."""
    for name, value in fields.items():
        if type(value) is not type(getattr(frozen, name)):
            object.__setattr__(frozen, name, value)
