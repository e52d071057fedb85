"""The host side of `kernels/experts/`. Hopper has our grouped GEMMs, and other cards the steps around PyTorch's."""

import torch

from moe_gate import jit
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch, dtype_obstacle
from moe_gate.cuda.experts import few_rows, few_tokens, gemm, layer, swiglu

__all__ = ["builds", "few_rows", "few_tokens", "fits_gemms", "gemm", "has_gemms", "layer", "obstacle", "swiglu"]


def has_gemms(dtype: torch.dtype, arch: str) -> bool:
    return arch == HOPPER and dtype in HALVES


def fits_gemms(experts: int, outputs: int, inputs: int) -> bool:
    return experts <= gemm.MAX_EXPERTS and outputs % 8 == 0 and inputs % 8 == 0


def builds(dtype: torch.dtype, arch: str = HOPPER, fused: bool = True) -> list[jit.Build]:
    """Everything that runs between `dispatch` and `combine`, forward and backward.

    Without `fused`, it is for the shapes that the grouped GEMMs do not take.
    """
    if fused and has_gemms(dtype, arch):
        return [gemm.build(dtype)]
    return [swiglu.KERNEL.build(arch), *([few_rows.KERNEL.build(arch)] if dtype in HALVES else [])]


def obstacle(dtype: torch.dtype, device: torch.device, fused: bool = False) -> str | None:
    """Why the kernels cannot serve rows of `dtype`, or None if they can."""
    return dtype_obstacle(dtype) or card_obstacle(device) or jit.obstacle(builds(dtype, device_arch(device), fused))
