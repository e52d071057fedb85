"""`moe-gate build`."""

import argparse

from moe_gate import check, cuda, jit
from moe_gate.cli.flags import DTYPES, chosen_gates
from moe_gate.cli.terminal import find_device, progress_bar
from moe_gate.cuda import attention, card, experts, permute, router


def run(args: argparse.Namespace) -> None:
    device = find_device()
    arch = args.arch or (cuda.device_arch(device) if device.type == "cuda" else card.chosen_arch() or "sm_90a")
    card.check_arch(arch, "arch")
    builds = [
        build
        for gate in chosen_gates(args).values()
        for build in router.builds(router.Call.of_preset(gate, DTYPES[args.dtype], device), arch)
    ]
    if args.layer:
        builds += permute.builds(arch) + experts.builds(DTYPES[args.dtype], arch)
    if args.attention:
        if arch != "sm_90a" or args.dtype == "float32":
            raise ValueError(f"the attention kernel is for sm_90a and 16-bit dtypes, not {arch} and {args.dtype}")
        builds += attention.builds([DTYPES[args.dtype]]) + attention.heads.builds(arch)
    if args.check:
        builds += check.builds(check.cases(chosen_gates(args), DTYPES[args.dtype], arch))
    with progress_bar() as progress:
        task = progress.add_task(f"building for {arch}", total=len(builds))
        libraries = jit.build(builds, on_done=lambda _: progress.advance(task))
    for library, build in dict(zip(libraries, builds, strict=True)).items():
        print(f"{library}  {build.name}")
