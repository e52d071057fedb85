"""Config -> C++ text. Generated source only instantiates templates from `kernels/`."""

import functools
from pathlib import Path

import torch

from moe_gate.cuda.card import BLACKWELL, HALVES, HOPPER
from moe_gate.cuda.kernel import Kernel, config_struct
from moe_gate.cuda.router import clusters, decode, invariant, split, team, terms, tiled
from moe_gate.cuda.router.arguments import Arguments, BackwardArguments
from moe_gate.cuda.router.call import Call
from moe_gate.cuda.router.options import Residency, Tiling
from moe_gate.cuda.router.schedule import (
    MAX_BLACKWELL_EXPERTS,
    MAX_FUSED_EXPERTS,
    blackwell_tiling,
    may_choose_unfused,
    persistent_tiling,
)
from moe_gate.cuda.structs import DTYPE_NAMES
from moe_gate.jit import Build
from moe_gate.rule import Rule

KERNELS = {
    "persistent": Kernel("router/persistent.cuh", persistent=(Arguments, Residency)),
    "blackwell": Kernel("router/blackwell.cuh", blackwell=(Arguments, Residency)),
    "split": Kernel("router/split.cuh", split=(Arguments, split.SplitSchedule)),
    "tiled": Kernel("router/tiled.cuh", tiled=(Arguments, tiled.TiledSchedule)),
    "decode": Kernel("router/decode.cuh", decode=(Arguments, decode.DecodeSchedule)),
    "select": Kernel("router/select.cuh", select=(Arguments, Residency)),
    "backward": Kernel("router/backward.cuh", backward=(BackwardArguments, Residency)),
}

_MOST_EXPERTS = {HOPPER: MAX_FUSED_EXPERTS} | dict.fromkeys(BLACKWELL, MAX_BLACKWELL_EXPERTS)
# CuTe has a wgmma for any other width only on request, since their header slows a build. A tile must be one wgmma.
_COMMON_WIDTHS = 16, 32, 64, 96, 128, 192, 256
_CUTLASS_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}


def is_fused(call: Call, arch: str) -> bool:
    """Whether the router has GEMMs of its own for such calls. If not, another GEMM always runs ahead of `select`."""
    if arch in BLACKWELL and (call.batch_invariant or call.float32_weight):
        return False
    return (
        call.x_dtype == call.weight_dtype in HALVES or call.float32_weight
    ) and call.rule.experts <= _MOST_EXPERTS.get(arch, 0)


def builds(call: Call, arch: str = HOPPER) -> list[Build]:
    """Everything that such calls can need at any token count, forward and backward. The slowest to build is first."""
    return list(builds_by_kind(call, arch).values())


def builds_by_kind(call: Call, arch: str) -> dict[str, Build]:
    portable = {"select": select(call, arch), "backward": backward(call.rule, arch)}
    if terms.may_serve(call):
        portable["terms"] = terms.KERNEL.build(arch)
    if not is_fused(call, arch):
        return portable | ({"invariant": invariant.KERNEL.build(arch)} if invariant.may_serve(call) else {})
    if arch in BLACKWELL:
        return {"blackwell": blackwell(call, arch)} | portable
    tiling = None if call.batch_invariant else persistent_tiling(call.rule)
    return {
        **({"persistent": persistent(call, tiling)} if tiling else {}),
        "split": _split(call),
        **({"tiled": _tiled(call)} if tiled.may_serve(call.problem(1)) else {}),
        **({} if call.batch_invariant or call.width % 8 else {"decode": _decode(call)}),
        **({"select": portable["select"]} if may_choose_unfused(call.problem(1)) else {}),
        **{kind: portable[kind] for kind in ("backward", "terms")[: 1 + call.float32_weight]},
        "clusters": clusters.KERNEL.build(HOPPER),
    }


def persistent(call: Call, tiling: Tiling) -> Build:
    source = _gemm_source("persistent", call, tiling)
    generator = _generator(call.x_dtype, tiling, "cooperative" if tiling.cooperative else "pingpong")
    flags = ["-DCUTLASS_ENABLE_GDC_FOR_SM90=1"]
    if tiling.experts not in _COMMON_WIDTHS:
        flags.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    return Build(_name("large-batch", call.rule), source, HOPPER, tuple(flags), generator)


def blackwell(call: Call, arch: str) -> Build:
    tiling = blackwell_tiling(call.rule, call.selection_bias)
    source, generator = _gemm_source("blackwell", call, tiling), _generator(call.x_dtype, tiling, "blackwell")
    return Build(_name("Blackwell", call.rule), source, arch, ("-DCUTLASS_ENABLE_GDC_FOR_SM100=1",), generator)


def select(call: Call, arch: str) -> Build:
    source = KERNELS["select"].source(_rule(call._replace(weight_dtype=None)), "<Rule>")
    return Build(_name("select", call.rule), source, arch)


def backward(rule: Rule, arch: str) -> Build:
    ungrouped = Rule(rule.experts, rule.top_k, rule.score, softcap=rule.softcap)  # how they were chosen plays no part
    return Build(_name("backward", rule), KERNELS["backward"].source(rule_struct(ungrouped, False), "<Rule>"), arch)


def _split(call: Call) -> Build:
    rule = call.rule
    config = config_struct(
        "Config",
        kOperands=DTYPE_NAMES[call.x_dtype],
        kHeaderBytes=split.header_bytes(rule),
        kScratchBytes=split.scratch_bytes(rule),
    )
    source = KERNELS["split"].source(_rule(call) + config, "<Rule, Config>")
    return Build(_name("middle-batch", rule), source, HOPPER)


def _tiled(call: Call) -> Build:
    config = config_struct("Config", kOperands=DTYPE_NAMES[call.x_dtype], kTeams=team.is_built(call))
    return Build(_name("tiled", call.rule), KERNELS["tiled"].source(_rule(call) + config, "<Rule, Config>"), HOPPER)


def _decode(call: Call) -> Build:
    shapes = ", ".join(f"moe_gate::DecodeTile<{m}, {n}>" for m, n in decode.tiles(call.problem(1)))
    config = config_struct(
        "Config",
        kOperands=DTYPE_NAMES[call.x_dtype],
        Tiles=f"moe_gate::DecodeTiles<{shapes}>",
        kTeams=team.is_built(call),
    )
    source = KERNELS["decode"].source(_rule(call) + config, "<Rule, Config>")
    return Build(_name("decode", call.rule), source, HOPPER)


def _gemm_source(kind: str, call: Call, tiling: Tiling) -> str:
    # A branch that may change the logits makes the compiler copy them, and a wide row has no registers for that.
    # A whole row in one thread is loaded with its maxima on SM103, which hold only if nothing changes the logits.
    plain = (tiling.experts > 32 * tiling.lanes or tiling.lanes == 1) and not (call.bias or call.rule.round_logits)
    shape = config_struct(
        "Tiling",
        kTokens=tiling.tokens,
        kExperts=tiling.experts,
        kAcross=tiling.across,
        kParts=tiling.parts,
        kThreads=tiling.threads,
        kLanes=tiling.lanes,
        kDepth=tiling.depth,
    )
    config = _rule(call, plain) + shape
    if kind == "blackwell":
        return KERNELS[kind].source(config + '#include "generated.cuh"\n', "<Rule, Tiling, Gemm>")
    on_device = '#ifdef __CUDA_ARCH__\n#include "generated.cuh"\nstruct Emitted : Gemm {};\n#endif\n'
    return KERNELS[kind].source(f"{config}struct Emitted;\n{on_device}", "<Rule, Tiling, Emitted>")


def _generator(dtype: torch.dtype, tiling: Tiling, schedule: str) -> str:
    return _emitter() + (
        f"emit({_CUTLASS_ELEMENTS[dtype]!r}, tile={[tiling.tokens, tiling.experts, tiling.depth]}, "
        f"cluster={[tiling.across, tiling.parts, 1]}, stages={tiling.stages}, schedule={schedule!r}, "
        "node='moe_gate::TopKSoftmaxNode<Rule, Tiling>')\n"
    )


def _rule(call: Call, plain: bool = False) -> str:
    return rule_struct(call.rule, call.selection_bias, plain, call.float32_weight, call.histogram)


def rule_struct(
    rule: Rule, selection_bias: bool, plain: bool = False, float32_weight: bool = False, histogram: bool = False
) -> str:
    return config_struct(
        "Rule",
        Score=f"moe_gate::{rule.score.title().replace('_', '')}",
        kExperts=rule.experts,
        kTopK=rule.top_k,
        kGroups=rule.num_groups if rule.grouped else 1,
        kTopGroups=rule.top_groups if rule.grouped else 1,
        kGroupTop=rule.group_top if rule.grouped else 1,
        kSelectionBias=selection_bias,
        kSoftcap=rule.softcap is not None,
        kFloat32Weight=float32_weight,
        kHistogram=histogram,
        kPlainLogits=plain,
    )


def _name(kernel: str, rule: Rule) -> str:
    return f"the {kernel} kernel for {rule.top_k} of {rule.experts} experts"


@functools.cache
def _emitter() -> str:
    return Path(__file__).with_name("emit_gemm.py").read_text(encoding="utf-8")
