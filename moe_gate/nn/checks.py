"""Checks of the modules' settings. Each error names the argument, its value and what is allowed."""

import math


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, int) and not isinstance(value, bool) and least <= value and (most is None or value <= most):
        return
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ValueError(f"{name}={value!r} must be an integer {allowed}")


def check_positive(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{name}={value!r} must be a positive finite number")


def check_not_negative(name: str, value: object, below: float = math.inf) -> None:
    if not (isinstance(value, int | float) and 0 <= value < below):
        bound = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name}={value!r} must be a number that is at least 0 and {bound}")


def check_flag(name: str, value: object) -> None:
    """`route` takes a tensor under the same name, so one is easily passed here."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} is a {type(value).__name__}, but must be True or False")
