"""What the router's kernels can serve, and which of them serves what."""

import itertools

from moe_gate import jit
from moe_gate.cuda.card import BLACKWELL, OPT_INS, card_obstacle, device_arch, dtype_obstacle
from moe_gate.cuda.router import schedule, source, tiled
from moe_gate.cuda.router.call import Call
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.options import Card

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_GROUPS = 32
MAX_GROUP_TOP = 32
MAX_TOKENS = 2**31 - 1024  # a tile past the last token is still indexed by an int


def obstacle(call: Call) -> str | None:
    """Why the kernels cannot serve such calls, or None if they can."""
    if reason := rule_obstacle(call) or card_obstacle(call.device):
        return reason
    return jit.obstacle(source.builds(call, device_arch(call.device)))


def rule_obstacle(call: Call) -> str | None:
    """The obstacles that hold on every machine."""
    rule = call.rule
    limits = {"the number of experts": (rule.experts, MAX_EXPERTS), "top_k": (rule.top_k, MAX_TOP_K)}
    if rule.grouped:
        limits |= {"num_groups": (rule.num_groups, MAX_GROUPS), "group_top": (rule.group_top, MAX_GROUP_TOP)}
    for name, (value, limit) in limits.items():
        if value > limit:
            return f"{name} is {value}, and the kernels take at most {limit}"
    return dtype_obstacle(call.x_dtype, call.weight_dtype)


def describe(call: Call) -> str:
    """Which kernel serves which token counts on the call's card, a line for each."""
    arch = device_arch(call.device)
    if not source.is_fused(call, arch):
        return "a cuBLAS GEMM, then the select kernel"
    if arch in BLACKWELL:
        return "one fused kernel: the persistent CUTLASS GEMM, or cuBLAS and select for the calls that it cannot serve"
    has_two = tiled.may_serve(call.problem(1)) or schedule.may_choose_unfused(call.problem(1))
    ways = "one fused kernel" + ", or a GEMM and then a kernel that selects" * has_two
    return f"{ways}, by the number of tokens\n{describe_ranges(call, measure_card(call.device))}"


def describe_ranges(call: Call, card: Card) -> str:
    """Near a switch two kernels are about as fast, and take turns as the tiles fill the card well or badly."""
    spans: dict[str, list[str]] = {}
    counts = sorted({schedule.bucket(tokens) for tokens in range(1, schedule.LARGE_BATCH + 1)})
    first = 1
    for kind, run in itertools.groupby(counts, lambda tokens: schedule.choose(call.problem(tokens), card).kind):
        *_, last = run
        span = f"{first:,}" if first == last else f"{first:,} to {last:,}"
        spans.setdefault(kind, []).append(f"{first:,} or more" if last == counts[-1] else span)
        first = last + 1
    return "\n".join(f"{kind}: {', '.join(each)}" for kind, each in spans.items())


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
