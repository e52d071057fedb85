"""Argument checks. Each error names the argument, its value and what is allowed."""

from typing import NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "cutlass", "torch")
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)
INTEGERS = (*INDEX_DTYPES, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Spec(NamedTuple):
    """What is static about a tensor. For tokens, the shape is the last dimension alone."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def check_tensor(name: str, value: object, optional: bool = False) -> None:
    if not isinstance(value, Tensor) and not (optional and value is None):
        raise ValueError(f"{name} is a {type(value).__name__}, but must be a tensor")


def check_local_tokens(x: object) -> None:
    """The kernels read plain memory, and only the caller knows how the ranks' gradients are to be joined."""
    if type(x) is not Tensor and hasattr(x, "device_mesh"):
        raise ValueError(
            "x is a DTensor, but must be this rank's own tokens, each with its whole hidden dimension: "
            "pass x.to_local(), and wrap the result with DTensor.from_local"
        )


def check_operand(
    name: str,
    value: Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    shape: tuple[int, ...] | None = None,
    meaning: str = "",
) -> None:
    """`meaning` explains the `shape`."""
    check_tensor(name, value)
    check_kind(name, value, dtypes, device)
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must be {list(shape)}{meaning and ': '}{meaning}")


def check_offsets(name: str, offsets: Tensor, device: torch.device) -> None:
    check_operand(name, offsets, (torch.int32,), device)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {list(offsets.shape)}, but must be [experts]")


def check_rows(name: str, rows: Tensor) -> torch.device:
    """Returns their device."""
    check_tensor(name, rows)
    check_kind(name, rows, FLOATS, device := rows.device)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} has shape {list(rows.shape)}, but must be [rows, width] with a width of at least 1")
    return device


def check_kind(name: str, spec: Spec | Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if spec.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {spec.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if spec.device != device:
        raise ValueError(f"{name} is on {spec.device}, but must be on {device} with the tokens")


def as_mask(mask: Tensor, x: Tensor) -> Tensor:
    """The mask of the tokens `x` as booleans. Floats are refused: in an additive mask it is zero that means real."""
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        if mask.dtype not in INTEGERS:
            raise ValueError(f"mask has dtype {mask.dtype}, but must be torch.bool, or integers with 0 for padding")
        mask = mask.bool()
    check_operand("mask", mask, (torch.bool,), x.device, x.shape[:-1], "one value per token")
    return mask


def as_ids(indices: Tensor, x: Tensor, top_k: int) -> Tensor:
    """The experts that the tokens `x` replay, in one of `INDEX_DTYPES`."""
    check_tensor("indices", indices)
    if indices.dtype not in INDEX_DTYPES:
        if indices.dtype not in INTEGERS:
            raise ValueError(f"indices has dtype {indices.dtype}, but must be torch.int64 or other integers")
        indices = indices.long()
    check_operand("indices", indices, INDEX_DTYPES, x.device, (*x.shape[:-1], top_k), "top_k ids per token")
    return indices
