"""Config -> C++ text. Generated source only instantiates templates from `kernels/`."""

import functools
from pathlib import Path

import torch

from moe_gate.cuda.call import HALVES
from moe_gate.cuda.options import Tiling
from moe_gate.cuda.schedule import MAX_FUSED_EXPERTS, persistent_tiling
from moe_gate.jit import Build
from moe_gate.rule import Rule

HOPPER = "sm_90a"
_ELEMENTS = {torch.bfloat16: ("bf16", "kBFloat16"), torch.float16: ("f16", "kFloat16")}


def is_fused(rule: Rule, dtype: torch.dtype, arch: str) -> bool:
    """Whether the GEMM runs in our kernels, or in cuBLAS ahead of `select`."""
    return arch == HOPPER and dtype in HALVES and rule.experts <= MAX_FUSED_EXPERTS


def builds(
    rule: Rule, dtype: torch.dtype, *, selection_bias: bool, bias: bool = False, arch: str = HOPPER
) -> list[Build]:
    """Everything that a gate can need at any token count, forward and backward. The slowest to build is first."""
    return list(builds_by_kind(rule, dtype, selection_bias, bias, arch).values())


def builds_by_kind(rule: Rule, dtype: torch.dtype, selection_bias: bool, bias: bool, arch: str) -> dict[str, Build]:
    if not is_fused(rule, dtype, arch):
        return {"select": select(rule, selection_bias, arch), "backward": backward(rule, arch)}
    tiling = persistent_tiling(rule)
    return ({"persistent": persistent(rule, dtype, selection_bias, bias, tiling)} if tiling else {}) | {
        "split": split(rule, dtype, selection_bias),
        "decode": decode(rule, dtype, selection_bias),
        "backward": backward(rule, arch),
    }


def persistent(rule: Rule, dtype: torch.dtype, selection_bias: bool, bias: bool, tiling: Tiling) -> Build:
    # A branch that may change the logits makes the compiler copy them, and a wide tile has no registers for that.
    plain = tiling.experts > 128 and not (bias or rule.round_logits)
    call = (
        f"emit({_ELEMENTS[dtype][0]!r}, tile={[tiling.tokens, tiling.experts, 64]}, "
        f"cluster={[tiling.across, tiling.parts, 1]}, cooperative={tiling.cooperative}, "
        f"node='moe_gate::TopKSoftmaxNode<Rule, Tiling>', subtile={tiling.subtile})\n"
    )
    source = (
        _preamble("persistent", rule, selection_bias, plain)
        + _struct("Tiling", kTokens=tiling.tokens, kExperts=tiling.experts, kParts=tiling.parts)
        + '#include "generated.cuh"\n'
        + _entry("launch_persistent<Rule, Tiling, Gemm>", "Residency")
    )
    return Build(_name("large-batch", rule), source, HOPPER, ("-DCUTLASS_ENABLE_GDC_FOR_SM90=1",), _emitter() + call)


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
