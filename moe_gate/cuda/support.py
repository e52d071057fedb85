"""What the kernels can serve, and on which cards."""

import functools
import os

import torch

from moe_gate import jit
from moe_gate.cuda import source
from moe_gate.jit import recipe, toolchain
from moe_gate.rule import Rule

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_GROUPS = 32
MAX_GROUP_TOP = 32
MAX_TOKENS = 2**31 - 1024  # a tile past the last token is still indexed by an int

OLDEST_CARD = (8, 0)
PORTABLE = "compute_80"
"""PTX that every supported card can run."""
OPT_INS = {"sm_100": "sm_100a", "sm_103": "sm_103a"}
"""A Blackwell card's default architecture, and the one that gives it the fused kernel."""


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
        return source.HOPPER
    return PORTABLE if (major, minor) > OLDEST_CARD and toolchain.nvcc_lacks(own) else own


def chosen_arch() -> str | None:
    """`MOE_GATE_ARCH`, if it is set."""
    if chosen := os.environ.get("MOE_GATE_ARCH"):
        check_arch(chosen, "MOE_GATE_ARCH")
    return chosen or None


def check_arch(arch: str, name: str) -> None:
    recipe.check_arch(arch, name)
    if recipe.capability_of(arch) < OLDEST_CARD:
        raise ValueError(f"{name}={arch!r} is too old: the kernels need sm_80 or newer")


def obstacle(
    rule: Rule, dtype: torch.dtype, device: torch.device, *, selection_bias: bool, bias: bool = False
) -> str | None:
    """Why the kernels cannot serve a rule on operands of `dtype`, or None if they can."""
    if reason := rule_obstacle(rule, dtype) or card_obstacle(device):
        return reason
    return jit.obstacle(source.builds(rule, dtype, selection_bias=selection_bias, bias=bias, arch=device_arch(device)))


def rule_obstacle(rule: Rule, dtype: torch.dtype) -> str | None:
    limits = {"the number of experts": (rule.experts, MAX_EXPERTS), "top_k": (rule.top_k, MAX_TOP_K)}
    if rule.grouped:
        limits |= {"num_groups": (rule.num_groups, MAX_GROUPS), "group_top": (rule.group_top, MAX_GROUP_TOP)}
    for name, (value, limit) in limits.items():
        if value > limit:
            return f"{name} is {value}, and the kernels take at most {limit}"
    if dtype == torch.float64:
        return "an operand is torch.float64, and the kernels take bfloat16, float16 and float32"
    return None


def card_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, and the kernels need an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CARD:
        return f"the card is sm_{major}{minor}, and the kernels need sm_80 or newer"
    return None


def describe(rule: Rule, dtype: torch.dtype, device: torch.device) -> str:
    """One line on the kernels that would serve a rule."""
    kinds = source.builds_by_kind(rule, dtype, False, False, device_arch(device))
    if "split" in kinds:
        choices = "decode, split or the persistent CUTLASS GEMM" if "persistent" in kinds else "decode or split"
        return f"one fused kernel: {choices}, by the number of tokens"
    if "persistent" in kinds:
        return "one fused kernel: the persistent CUTLASS GEMM, or cuBLAS and select for the calls that it cannot serve"
    return "a cuBLAS GEMM, then the select kernel"


def advice(arch: str) -> str | None:
    """What the owner of a Blackwell card should know."""
    if arch in OPT_INS:
        return (
            "This card has a fused router kernel that has been compiled but never run, so it is off. Verify it with "
            f"`MOE_GATE_ARCH={OPT_INS[arch]} moe-gate check`, and keep that setting to use it."
        )
    if arch in OPT_INS.values():
        return (
            f"MOE_GATE_ARCH={arch} turns on a fused router kernel that has been compiled but never run by this "
            "project. Use it only if `moe-gate check` passes for your gate; unset it for cuBLAS and the select kernel."
        )
    return None
