"""Config -> C++ text. Generated source only instantiates templates from `kernels/`."""

import functools
from pathlib import Path

import torch

from moe_gate.cuda.call import HALVES
from moe_gate.cuda.options import Tiling
from moe_gate.cuda.schedule import MAX_BLACKWELL_EXPERTS, MAX_FUSED_EXPERTS, blackwell_tiling, persistent_tiling
from moe_gate.jit import Build
from moe_gate.rule import Rule

HOPPER = "sm_90a"
BLACKWELL = ("sm_100a", "sm_103a")
"""The architectures with tensor memory. Without the suffix, the same cards take cuBLAS and `select`."""
_MOST_EXPERTS = {HOPPER: MAX_FUSED_EXPERTS} | dict.fromkeys(BLACKWELL, MAX_BLACKWELL_EXPERTS)
_ELEMENTS = {torch.bfloat16: ("bf16", "kBFloat16"), torch.float16: ("f16", "kFloat16")}


def is_fused(rule: Rule, dtype: torch.dtype, arch: str) -> bool:
    """Whether the GEMM runs in our kernels, or in cuBLAS ahead of `select`."""
    return dtype in HALVES and rule.experts <= _MOST_EXPERTS.get(arch, 0)


def builds(
    rule: Rule, dtype: torch.dtype, *, selection_bias: bool, bias: bool = False, arch: str = HOPPER
) -> list[Build]:
    """Everything that a gate can need at any token count, forward and backward. The slowest to build is first."""
    return list(builds_by_kind(rule, dtype, selection_bias, bias, arch).values())


def builds_by_kind(rule: Rule, dtype: torch.dtype, selection_bias: bool, bias: bool, arch: str) -> dict[str, Build]:
    portable = {"select": select(rule, selection_bias, arch), "backward": backward(rule, arch)}
    if not is_fused(rule, dtype, arch):
        return portable
    if arch in BLACKWELL:
        return {"persistent": blackwell(rule, dtype, selection_bias, bias, arch)} | portable
    tiling = persistent_tiling(rule)
    return ({"persistent": persistent(rule, dtype, selection_bias, bias, tiling)} if tiling else {}) | {
        "split": split(rule, dtype, selection_bias),
        "decode": decode(rule, dtype, selection_bias),
        "backward": backward(rule, arch),
    }


def persistent(rule: Rule, dtype: torch.dtype, selection_bias: bool, bias: bool, tiling: Tiling) -> Build:
    plain = _is_plain(rule, bias, tiling)
    source = _gemm_source("persistent", rule, selection_bias, plain, tiling, staged="uint8_t")
    generator = _generator(dtype, tiling, "cooperative" if tiling.cooperative else "pingpong")
    return Build(_name("large-batch", rule), source, HOPPER, ("-DCUTLASS_ENABLE_GDC_FOR_SM90=1",), generator)


def blackwell(rule: Rule, dtype: torch.dtype, selection_bias: bool, bias: bool, arch: str) -> Build:
    tiling = blackwell_tiling(rule, selection_bias)
    # The staged element decides how tensor memory is read. With one byte, a row's lanes would be 16 apart.
    source = _gemm_source("blackwell", rule, selection_bias, _is_plain(rule, bias, tiling), tiling, staged="uint16_t")
    generator = _generator(dtype, tiling, "blackwell")
    return Build(_name("Blackwell", rule), source, arch, ("-DCUTLASS_ENABLE_GDC_FOR_SM100=1",), generator)


def split(rule: Rule, dtype: torch.dtype, selection_bias: bool) -> Build:
    types = f"Rule, moe_gate::Dtype::{_ELEMENTS[dtype][1]}"
    source = (
        _preamble("split", rule, selection_bias)
        + _entry(f"launch_split<{types}>", "SplitSchedule")
        + "MOE_EXPORT char const* count_clusters(int device, int size, int* clusters) {\n"
        + f"  return moe_gate::on_device(device, [&] {{ return moe_gate::resident_clusters<{types}>"
        + "(device, size, *clusters); });\n}\n"
    )
    return Build(_name("middle-batch", rule), source, HOPPER)


def decode(rule: Rule, dtype: torch.dtype, selection_bias: bool) -> Build:
    launch = f"launch_decode<Rule, moe_gate::Dtype::{_ELEMENTS[dtype][1]}>"
    source = _preamble("decode", rule, selection_bias) + _entry(launch, "DecodeSchedule")
    return Build(_name("decode", rule), source, HOPPER)


def select(rule: Rule, selection_bias: bool, arch: str) -> Build:
    source = _preamble("select", rule, selection_bias) + _entry("launch_select<Rule>", "Residency")
    return Build(_name("select", rule), source, arch)


def backward(rule: Rule, arch: str) -> Build:
    ungrouped = Rule(rule.experts, rule.top_k, rule.score, softcap=rule.softcap)  # how they were chosen plays no part
    source = _preamble("backward", ungrouped, False) + _entry("launch_backward<Rule>", "Residency", "BackwardArguments")
    return Build(_name("backward", rule), source, arch)


def _is_plain(rule: Rule, bias: bool, tiling: Tiling) -> bool:
    """A branch that may change the logits makes the compiler copy them, and a wide row has no registers for that."""
    return tiling.experts > 32 * tiling.lanes and not (bias or rule.round_logits)


def _gemm_source(kernel: str, rule: Rule, selection_bias: bool, plain: bool, tiling: Tiling, staged: str) -> str:
    shape = {"kTokens": tiling.tokens, "kExperts": tiling.experts, "kParts": tiling.parts}
    return (
        _preamble(kernel, rule, selection_bias, plain)
        + _struct("Tiling", f"  using Staged = {staged};\n", **shape, kThreads=tiling.threads, kLanes=tiling.lanes)
        + '#include "generated.cuh"\n'
        + _entry(f"launch_{kernel}<Rule, Tiling, Gemm>", "Residency")
    )


def _generator(dtype: torch.dtype, tiling: Tiling, schedule: str) -> str:
    return _emitter() + (
        f"emit({_ELEMENTS[dtype][0]!r}, tile={[tiling.tokens, tiling.experts, 64]}, "
        f"cluster={[tiling.across, tiling.parts, 1]}, schedule={schedule!r}, "
        f"node='moe_gate::TopKSoftmaxNode<Rule, Tiling>', subtile={tiling.subtile})\n"
    )


def _preamble(kernel: str, rule: Rule, selection_bias: bool, plain: bool = False) -> str:
    groups = (rule.num_groups, rule.top_groups, rule.group_top) if rule.grouped else (1, 1, 1)
    return f'#include "router/{kernel}.cuh"\n' + _struct(
        "Rule",
        f"  using Score = moe_gate::{rule.score.title().replace('_', '')};\n",
        kExperts=rule.experts,
        kTopK=rule.top_k,
        **dict(zip(("kGroups", "kTopGroups", "kGroupTop"), groups, strict=True)),
        kSelectionBias=selection_bias,
        kSoftcap=rule.softcap is not None,
        kPlainLogits=plain,
    )


def _struct(name: str, types: str = "", /, **constants: int) -> str:
    lines = "".join(f"  static constexpr {type(v).__name__} {k} = {str(v).lower()};\n" for k, v in constants.items())
    return f"struct {name} {{\n{types}{lines}}};\n"


def _entry(function: str, schedule: str, arguments: str = "Arguments") -> str:
    return (
        f"MOE_EXPORT char const* run(moe_gate::{arguments} const* args, moe_gate::{schedule} const* schedule) {{\n"
        f"  return moe_gate::on_device(args->queue.device, [&] {{ return moe_gate::{function}(*args, *schedule); }});\n"
        "}\n"
    )


def _name(kernel: str, rule: Rule) -> str:
    return f"the {kernel} kernel for {rule.top_k} of {rule.experts} experts"


@functools.cache
def _emitter() -> str:
    return Path(__file__).with_name("emit_gemm.py").read_text(encoding="utf-8")
