"""Which calls attention's kernels serve, and the libraries that those need."""

from collections.abc import Sequence

import torch

from moe_gate import jit
from moe_gate.cuda.attention import backward, forward
from moe_gate.cuda.attention.schedule import TILINGS, Tiling, tiling_for
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch

MAX_HEAD_DIM = TILINGS[-1].head_dim


def builds(dtypes: Sequence[torch.dtype] = HALVES, head_dim: int | None = None) -> list[jit.Build]:
    """Everything that `attend` and its gradient can need, by default for heads of every size."""
    tilings = TILINGS if head_dim is None else [tiling_for(head_dim, head_dim)] if head_dim <= MAX_HEAD_DIM else []
    return [build for dtype in dtypes if dtype in HALVES for tiling in tilings for build in builds_of(dtype, tiling)]


def builds_of(dtype: torch.dtype, tiling: Tiling) -> list[jit.Build]:
    return [forward.build(dtype, tiling), backward.build(dtype, tiling)]


def obstacle(dtype: torch.dtype, device: torch.device, head_dim: int, value_dim: int) -> str | None:
    """Why the kernels cannot serve heads of these sizes and this dtype, or None if they can."""
    if dtype not in HALVES:
        return f"q is {dtype}, and the attention kernel takes bfloat16 and float16"
    if (widest := max(head_dim, value_dim)) > MAX_HEAD_DIM:
        return f"the head size is {widest}, and the attention kernel takes at most {MAX_HEAD_DIM}"
    if device.type == "cuda" and not torch.version.hip and device_arch(device) != HOPPER:
        return f"the architecture in use is {device_arch(device)}, and the attention kernel needs {HOPPER}"
    return card_obstacle(device) or jit.obstacle(builds_of(dtype, tiling_for(head_dim, value_dim)))
