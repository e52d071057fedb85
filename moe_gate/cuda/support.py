"""What the kernels can serve, and on which cards."""

import functools

import torch

from moe_gate import jit
from moe_gate.cuda import source
from moe_gate.cuda.schedule import persistent_tiling
from moe_gate.rule import Rule

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_GROUPS = 32
MAX_GROUP_TOP = 32
MAX_TOKENS = 2**31 - 1024  # a tile past the last token is still indexed by an int


@functools.cache
def device_arch(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return source.HOPPER if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def obstacle(
    rule: Rule, dtype: torch.dtype, device: torch.device, *, selection_bias: bool, bias: bool = False
) -> str | None:
    """Why the kernels cannot serve a rule on operands of `dtype`, or None if they can."""
    limits = {"the number of experts": (rule.experts, MAX_EXPERTS), "top_k": (rule.top_k, MAX_TOP_K)}
    if rule.grouped:
        limits |= {"num_groups": (rule.num_groups, MAX_GROUPS), "group_top": (rule.group_top, MAX_GROUP_TOP)}
    for name, (value, limit) in limits.items():
        if value > limit:
            return f"{name} is {value}, and the kernels take at most {limit}"
    if dtype == torch.float64:
        return "an operand is torch.float64, and the kernels take bfloat16, float16 and float32"
    return card_obstacle(device) or jit.obstacle(
        source.builds(rule, dtype, selection_bias=selection_bias, bias=bias, arch=device_arch(device))
    )


def card_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, and the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"the card is {device_arch(device)}, and the kernels need sm_80 or newer"
    return None


def describe(rule: Rule, dtype: torch.dtype, device: torch.device) -> str:
    """One line on the kernels that would serve a rule."""
    if not source.is_fused(rule, dtype, device_arch(device)):
        return "a cuBLAS GEMM, then the select kernel"
    if persistent_tiling(rule):
        return "one fused kernel: decode, split or the persistent CUTLASS GEMM, by the number of tokens"
    return "one fused kernel: decode or split, by the number of tokens"
