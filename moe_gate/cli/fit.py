"""`moe-gate fit`."""

import argparse
import json
import statistics

import torch

from moe_gate import cuda
from moe_gate.bench import Method, fit, schedules
from moe_gate.cli.terminal import describe_device, find_device, progress_bar
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.cost import FITTED


def run(args: argparse.Namespace) -> None:
    device = find_device()
    if device.type != "cuda" or cuda.device_arch(device) != HOPPER:
        raise ValueError(f"fit times the fused kernels, so it needs a Hopper GPU. Found: {describe_device(device)}")
    token_counts, races = args.tokens or schedules.TOKENS, []
    with progress_bar(auto_refresh=False) as progress:
        task = progress.add_task("timing schedules", total=2 * len(schedules.GATES) * len(token_counts))
        for weight_dtype in torch.bfloat16, torch.float32:
            method = Method(device, weight_dtype=weight_dtype)
            for race in schedules.measure_schedules(schedules.GATES, token_counts, method, args.options):
                races.append(race)
                progress.update(task, advance=1, refresh=True)
    if args.json:
        args.json.write_text(json.dumps([each.as_json() for race in races for each in race]) + "\n")

    card = measure_card(device)
    fitted = fit.fit(races, card)
    print(f"{describe_device(device)}: {sum(map(len, races)):,} timings of {len(races)} problems")
    for name, constants in ("shipped", FITTED), ("fitted", fitted):
        regrets = fit.regrets(races, card, constants)
        mean, worst = statistics.geometric_mean(regrets), max(regrets)
        print(f"The {name} constants choose {mean - 1:.1%} behind the fastest option, and {worst - 1:.0%} at worst.")
    print("For `Constants` in moe_gate/cuda/router/cost.py:")
    print(*(f"    {name}: float = {value:g}" for name, value in fitted._asdict().items()), sep="\n")
