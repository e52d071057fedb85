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
    _check_kind(name, value, dtypes, device)


def check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}={value!r} must be one of {allowed}")


def check_operands(x: Spec, weight: Spec | None, bias: Spec | None, selection_bias: Spec | None) -> int:
    """Returns the number of experts. Without a weight, `x` holds logits."""
    name, last = ("logits", "experts") if weight is None else ("x", "hidden")
    if not x.shape or x.shape[0] == 0:
        raise ValueError(f"{name} has {'an empty last' if x.shape else 'no'} dimension, but must be [..., {last}]")
    _check_kind(name, x, FLOATS, x.device)
    experts = x.shape[0]
    if weight is not None:
        if len(weight.shape) != 2 or weight.shape[1] != x.shape[0]:
            raise ValueError(f"weight has shape {list(weight.shape)}, but must be [experts, {x.shape[0]}] to match x")
        _check_kind("weight", weight, FLOATS, x.device)
        experts = weight.shape[0]
    for name, vector in ("bias", bias), ("selection_bias", selection_bias):
        if vector is not None:
            _check_shape(name, vector, (experts,), "one value per expert")
            _check_kind(name, vector, FLOATS, x.device)
    return experts


def check_per_token(x: Tensor, top_k: int, mask: Tensor | None, indices: Tensor | None) -> None:
    tokens = tuple(x.shape[:-1])
    for name, tensor, shape, dtypes, meaning in (
        ("mask", mask, tokens, (torch.bool,), "one value per token"),
        ("indices", indices, (*tokens, top_k), INDEX_DTYPES, "top_k ids per token"),
    ):
        if tensor is not None:
            check_tensor(name, tensor)
            spec = Spec(tensor.shape, tensor.dtype, tensor.device)
            _check_shape(name, spec, shape, meaning)
            _check_kind(name, spec, dtypes, x.device)


def _check_shape(name: str, spec: Spec, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(spec.shape) != shape:
        raise ValueError(f"{name} has shape {list(spec.shape)}, but must be {list(shape)}: {meaning}")


def _check_kind(name: str, spec: Spec | Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if spec.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {spec.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if spec.device != device:
        raise ValueError(f"{name} is on {spec.device}, but must be on {device} with the tokens")
