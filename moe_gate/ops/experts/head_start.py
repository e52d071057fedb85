"""Starts a layer's libraries together, where its first call would wait for one after another."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda import experts, permute
from moe_gate.cuda.card import card_obstacle, device_arch, dtype_obstacle
from moe_gate.operators import is_eager


def expert_builds(shapes: Iterable[Sequence[int]], dtype: torch.dtype, arch: str) -> list[jit.Build]:
    """What `apply_experts` needs for projections of these shapes, of which the grouped GEMMs may take only one."""
    own = [build for shape in shapes for build in experts.builds(dtype, arch, experts.fits_gemms(*shape))]
    return [*dict.fromkeys(own), *permute.builds(arch)]


def start_builds(x: Tensor, up_shape: Sequence[int], down_shape: Sequence[int], backend: str) -> None:
    """For `apply_experts` on these tokens. It waits for no compiler."""
    if backend != "torch" and x.is_cuda and is_eager(x):  # A tracer's sizes may be symbols.
        _start(x.dtype, x.device, up_shape, down_shape)


@functools.cache
def _start(dtype: torch.dtype, device: torch.device, *shapes: Sequence[int]) -> None:
    if not (dtype_obstacle(dtype) or card_obstacle(device)):
        jit.build_in_background(expert_builds(shapes, dtype, device_arch(device)))
