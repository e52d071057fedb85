"""Argument checks. Each error names the argument, its value and what is allowed."""

from typing import NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "cutlass", "torch")
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)


class Spec(NamedTuple):
    """What is static about a tensor. For tokens, the shape is the last dimension alone."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def check_tensor(name: str, value: object, optional: bool = False) -> None:
    if not isinstance(value, Tensor) and not (optional and value is None):
        raise ValueError(f"{name} is a {type(value).__name__}, but must be a tensor")


def check_operand(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    check_tensor(name, value)
    check_kind(name, value, dtypes, device)


def check_rows(name: str, rows: Tensor) -> torch.device:
    """Returns their device."""
    check_tensor(name, rows)
    device = rows.device
    check_operand(name, rows, FLOATS, device)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} has shape {list(rows.shape)}, but must be [rows, width] with a width of at least 1")
    return device


def check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}={value!r} must be one of {allowed}")


def check_kind(name: str, spec: Spec | Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if spec.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {spec.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if spec.device != device:
        raise ValueError(f"{name} is on {spec.device}, but must be on {device} with the tokens")
