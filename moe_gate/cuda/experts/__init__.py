"""The host side of `kernels/experts/`."""

import torch

from moe_gate import jit
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch, dtype_obstacle
from moe_gate.cuda.experts import few_rows, few_tokens, swiglu

__all__ = ["builds", "few_rows", "few_tokens", "obstacle", "swiglu"]


def builds(dtype: torch.dtype, arch: str = HOPPER) -> list[jit.Build]:
    """Everything that runs between `dispatch` and `combine`, forward and backward, for every shape."""
    return [swiglu.KERNEL.build(arch), *([few_rows.KERNEL.build(arch)] if dtype in HALVES else [])]


def obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot serve rows of `dtype`, or None if they can."""
    return dtype_obstacle(dtype) or card_obstacle(device) or jit.obstacle(builds(dtype, device_arch(device)))
