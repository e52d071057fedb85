"""`moe-gate build`."""

import argparse
import copy
import dataclasses
import warnings

from moe_gate import check, jit
from moe_gate.cli.flags import DTYPES, chosen_gates, weight_dtype
from moe_gate.cli.terminal import find_device, progress_bar
from moe_gate.cuda import attention, router
from moe_gate.cuda.experts import gemm
from moe_gate.formats import scales_dtype
from moe_gate.hf import patch, quantize_experts
from moe_gate.hf.models.empty import empty_model
from moe_gate.ops.experts import plan
from moe_gate.prebuilding import model_builds, target_arch
from moe_gate.presets import Preset
from moe_gate.projection import Layout
from moe_gate.rule import Rule

_GATE_FLAGS = {"preset", *(field.name for kind in (Rule, Preset) for field in dataclasses.fields(kind))}


def run(args: argparse.Namespace) -> None:
    arch = target_arch(args.arch)
    builds = _gate_builds(args, arch) if args.model is None else _model_builds(args, arch)
    with progress_bar() as progress:
        task = progress.add_task(f"building for {arch}", total=len(builds))
        libraries = jit.build(builds, on_done=lambda _: progress.advance(task))
    for library, build in dict(zip(libraries, builds, strict=True)).items():
        print(f"{library}  {build.name}")


def _gate_builds(args: argparse.Namespace, arch: str) -> list[jit.Build]:
    if args.patch_experts or args.autocast:
        raise ValueError("--patch-experts and --autocast need --model")
    if args.format and not args.layer:
        raise ValueError("--format needs --layer or --model")
    gates, dtype, device = chosen_gates(args), DTYPES[args.dtype or "bfloat16"], find_device()
    calls = [router.Call.of_preset(gate, dtype, device, weight_dtype(args)) for gate in gates.values()]
    builds = [each for call in calls for each in router.builds(call, arch)]
    if args.layer:
        # The flags do not give the experts' size, on which it depends whether the grouped GEMMs take them.
        layouts = [Layout(1, 8, 8), Layout(gemm.MAX_EXPERTS + 1, 8, 8)]
        layouts += [Layout(1, 32, 32, name, scales_dtype(name, dtype)) for name in args.format or ()]
        builds += dict.fromkeys(build for layout in layouts for build in plan.builds(arch, dtype, [layout]))
    if args.attention:
        if reason := attention.limit_obstacle(arch, dtype):
            raise ValueError(f"--attention has nothing to build: {reason}")
        builds += attention.builds([dtype]) + attention.route.builds(dtype) + attention.heads.builds(arch)
    if args.check:
        builds += check.builds(check.cases(gates, dtype, arch, weight_dtype(args)))
    return builds


def _model_builds(args: argparse.Namespace, arch: str) -> list[jit.Build]:
    has_gate = any(getattr(args, name, None) is not None for name in _GATE_FLAGS - {"round_logits"})
    if has_gate or args.float32_weight or args.layer or args.attention or args.check:
        raise ValueError(
            "--model describes the gates, and takes only --arch, --dtype, --autocast, --patch-experts, --format "
            "and --no-round-logits beside it"
        )
    try:
        model = empty_model(args.model, DTYPES.get(args.dtype))
    except ImportError as error:
        raise ValueError(str(error)) from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "moe_gate.patch found nothing")
        report = patch(model, args.patch_experts or None, round_logits=args.round_logits is not False)
    if not report.patched:
        why = "; ".join(dict.fromkeys(report.skipped.values())) or "it has no mixture-of-experts router"
        raise ValueError(f"patch serves nothing in {args.model}: {why}")
    builds = model_builds(model, arch, DTYPES.get(args.autocast))
    for name in args.format or ():
        quantize_experts(quantized := copy.deepcopy(model), name)
        builds += model_builds(quantized, arch, DTYPES.get(args.autocast))
    return list(dict.fromkeys(builds))
