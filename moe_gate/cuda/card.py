"""The card: what its kernels are built for, and whether it can have any."""

import functools
import os

import torch

from moe_gate.jit import recipe, toolchain

OLDEST_CARD = (8, 0)
HOPPER = "sm_90a"
PORTABLE = "compute_80"
"""PTX that every supported card can run."""
OPT_INS = {"sm_100": "sm_100a", "sm_103": "sm_103a"}
"""A Blackwell card's default architecture, and the one that gives it the fused kernel."""
BLACKWELL = tuple(OPT_INS.values())
"""The architectures with tensor memory. Without the suffix, the same cards take cuBLAS and `select`."""
HALVES = (torch.bfloat16, torch.float16)


@functools.cache
def device_arch(device: torch.device) -> str:
    """What this card's kernels are built for. `MOE_GATE_ARCH` is read once, at the card's first use."""
    major, minor = torch.cuda.get_device_capability(device)
    own = f"sm_{major}{minor}"
    if chosen := chosen_arch():
        if not recipe.runs_on(chosen, (major, minor)):
            raise ValueError(
                f"MOE_GATE_ARCH={chosen!r} cannot run on {device}, which is {own}. "
                "Unset it, and the kernels are built for each card."
            )
        return chosen
    if (major, minor) == (9, 0):
        return HOPPER
    return PORTABLE if (major, minor) > OLDEST_CARD and toolchain.nvcc_lacks(own) else own


@functools.cache
def l2_bytes(device: int) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size


def chosen_arch() -> str | None:
    """`MOE_GATE_ARCH`, if it is set."""
    if chosen := os.environ.get("MOE_GATE_ARCH"):
        check_arch(chosen, "MOE_GATE_ARCH")
    return chosen or None


def check_arch(arch: str, name: str) -> None:
    recipe.check_arch(arch, name)
    if recipe.capability_of(arch) < OLDEST_CARD:
        raise ValueError(f"{name}={arch!r} is too old: the kernels need sm_80 or newer")


def card_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, and the kernels need an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CARD:
        return f"the card is sm_{major}{minor}, and the kernels need sm_80 or newer"
    return None


def dtype_obstacle(*dtypes: torch.dtype | None) -> str | None:
    for dtype in dtypes:
        if dtype not in (None, torch.float32, *HALVES):
            return f"an operand is {dtype}, and the kernels take bfloat16, float16 and float32"
    return None
