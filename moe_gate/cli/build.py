"""`moe-gate build`."""

import argparse

from moe_gate import check, cuda, jit
from moe_gate.cli.flags import DTYPES, chosen_gates
from moe_gate.cli.terminal import find_device, progress_bar
from moe_gate.cuda import attention, permute, support


def run(args: argparse.Namespace) -> None:
    device = find_device()
    arch = args.arch or (cuda.device_arch(device) if device.type == "cuda" else support.chosen_arch() or "sm_90a")
    support.check_arch(arch, "arch")
    builds = [
        build
        for gate in chosen_gates(args).values()
        for build in cuda.builds(
            gate.rule, DTYPES[args.dtype], bias=gate.bias, selection_bias=gate.selection_bias, arch=arch
        )
    ]
    if args.layer:
        builds += permute.builds(arch)
    if args.attention:
        if arch != "sm_90a" or args.dtype == "float32":
            raise ValueError(f"the attention kernel is for sm_90a and 16-bit dtypes, not {arch} and {args.dtype}")
        builds += attention.builds([DTYPES[args.dtype]])
    if args.check:
        builds += check.builds(check.cases(chosen_gates(args), DTYPES[args.dtype], arch))
    with progress_bar() as progress:
        task = progress.add_task(f"building for {arch}", total=len(builds))
        libraries = jit.build(builds, on_done=lambda _: progress.advance(task))
    for library, build in dict(zip(libraries, builds, strict=True)).items():
        print(f"{library}  {build.name}")
