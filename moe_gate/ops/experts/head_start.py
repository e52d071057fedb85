"""Starts a layer's libraries together, where its first call would wait for one after another."""

import functools

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda import experts, permute
from moe_gate.cuda.card import card_obstacle, device_arch, dtype_obstacle
from moe_gate.operators import is_eager


def start_builds(x: Tensor, num_experts: int, intermediate: int, backend: str) -> None:
    """For `apply_experts` on these tokens. It returns at once."""
    if backend != "torch" and x.is_cuda and is_eager(x):  # A tracer's sizes may be symbols.
        _start(x.dtype, x.device, num_experts, x.shape[-1], intermediate)


@functools.cache
def _start(dtype: torch.dtype, device: torch.device, *sizes: int) -> None:
    if not (dtype_obstacle(dtype) or card_obstacle(device)):
        arch = device_arch(device)
        jit.build_in_background(experts.builds(dtype, arch, experts.fits_gemms(*sizes)) + permute.builds(arch))
