"""Which calls attention's kernels serve, and the libraries that those need."""

from collections.abc import Sequence

import torch

from moe_gate import jit
from moe_gate.cuda.attention import backward, blocks, forward
from moe_gate.cuda.attention.blocks import sections
from moe_gate.cuda.attention.schedule import TILINGS, Tiling, tiling_for
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch

MAX_HEAD_DIM = TILINGS[-1].head_dim


def builds(dtypes: Sequence[torch.dtype] = HALVES, head_dim: int | None = None, arch: str = HOPPER) -> list[jit.Build]:
    """Everything that `attend` and its gradient can need, by default for heads and blocks of every size."""
    served = [dtype for dtype in dtypes if not limit_obstacle(arch, dtype, head_dim or 1)]
    tilings = [tiling_for(head_dim, head_dim)] if head_dim and served else TILINGS
    dense = [build for dtype in served for tiling in tilings for build in builds_of(dtype, tiling)]
    routed = [] if head_dim else [tiling for dtype in served for tiling in sections.tilings(dtype)]
    return dense + [build for tiling in routed for build in block_builds(*tiling)]


def builds_of(dtype: torch.dtype, tiling: Tiling) -> list[jit.Build]:
    return [forward.build(dtype, tiling), backward.build(dtype, tiling)]


def block_builds(dtype: torch.dtype, head_dim: int, block_size: int, arch: str = HOPPER) -> list[jit.Build]:
    """What `attend` with `blocks` and its gradient need, if the kernels serve them."""
    if limit_obstacle(arch, dtype, head_dim, block_size):
        return []
    tiling = sections.tiling_for(dtype, head_dim, head_dim, block_size)
    return [blocks.forward.build(tiling), blocks.backward.build(tiling)]


def limit_obstacle(arch: str, dtype: torch.dtype, head_dim: int = 1, block_size: int | None = None) -> str | None:
    """The obstacles that do not depend on this machine. `block_size` is None for dense attention."""
    if dtype not in HALVES:
        return f"q is {dtype}, and the attention kernel takes bfloat16 and float16"
    if head_dim > MAX_HEAD_DIM:
        return f"the head size is {head_dim}, and the attention kernel takes at most {MAX_HEAD_DIM}"
    if block_size and head_dim > sections.HEAD_DIMS[-1]:
        return f"the head size is {head_dim}, and with blocks the kernel takes at most {sections.HEAD_DIMS[-1]}"
    if block_size and block_size not in sections.BLOCK_SIZES:
        return f"block_size is {block_size}, and the attention kernel takes one of {sections.BLOCK_SIZES}"
    return None if arch == HOPPER else f"{arch} has no attention kernel, since that needs {HOPPER}"


def obstacle(
    dtype: torch.dtype, device: torch.device, head_dim: int, value_dim: int, block_size: int | None = None
) -> str | None:
    """Why the kernels cannot serve heads of these sizes and this dtype, or None if they can."""
    arch = device_arch(device) if device.type == "cuda" and not torch.version.hip else HOPPER
    if reason := limit_obstacle(arch, dtype, max(head_dim, value_dim), block_size) or card_obstacle(device):
        return reason
    if block_size:
        return jit.obstacle(block_builds(dtype, max(head_dim, value_dim), block_size))
    return jit.obstacle(builds_of(dtype, tiling_for(head_dim, value_dim)))
