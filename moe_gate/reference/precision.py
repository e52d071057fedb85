"""Rounding where the rule asks for it and nowhere else, whatever PyTorch's flags and compiler would prefer."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.operators import define, is_exporting_onnx


def working_dtype(*operands: Tensor | None) -> torch.dtype:
    """float32, or float64 if an operand is."""
    wide = any(operand is not None and operand.dtype == torch.float64 for operand in operands)
    return torch.float64 if wide else torch.float32


def product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T` in `dtype`, from every bit of the operands."""
    device, wide = x.device.type, gemm_dtype(dtype, x.device)
    with nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
        return F.linear(x.to(wide), weight.to(wide)).to(dtype)


def gemm_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or float64, which no flag coarsens. Changing the flags instead would race with other threads."""
    return torch.float64 if _may_round_float32(device.type) else dtype


def _may_round_float32(device: str) -> bool:
    """Whether a float32 GEMM is allowed to round its operands to tf32 or bf16."""
    if device not in ("cpu", "cuda"):
        return False
    if torch.compiler.is_compiling():
        return True  # A graph may run under other flags than it was traced with.
    library: Any = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("none", "ieee")


def round_to(z: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values that `dtype` has, in `z`'s own dtype. The gradient passes straight through."""
    return z.to(dtype).to(z.dtype) if is_exporting_onnx() else _round_to(z, dtype)


# It is an operator because Inductor drops a cast down and up again when it can see both.
_round_to = define(
    "round_to(Tensor z, ScalarType dtype) -> Tensor",
    lambda z, dtype: torch.empty_like(z).copy_(z.to(dtype)),
    lambda z, dtype: torch.empty_like(z),
    gradient=lambda ctx, grad: (grad, None),
    any_device=True,
)
