"""Times the router's schedules on this GPU, and fits the constants of its cost model."""

import argparse
import json
import os
import statistics
from pathlib import Path

import least_squares
import torch
from time_schedules import GATES, Race, draw_shapes, run_races

from moe_gate import cuda
from moe_gate.cli.flags import output_file, positive
from moe_gate.cli.terminal import describe_device, find_device, progress_bar
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.router.cost import FITTED


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    flag, names = parser.add_argument, {"choices": GATES, "metavar": "GATE"}
    flag("--gates", nargs="+", default=list(GATES), help="whose rules to time (default: all)", **names)
    flag("--float32", nargs="*", default=["qwen3", "kimi-k2"], help="to time with a float32 weight too", **names)
    flag("--shapes", type=positive, default=600, metavar="N", help="random ones to time (default: %(default)s)")
    flag("--options", type=positive, default=12, metavar="N", help="to time for each shape (default: %(default)s)")
    flag("--seed", type=int, default=0, help="of the random shapes")
    flag("--rounds", type=int, default=20, metavar="N", help="of the fit (default: %(default)s)")
    flag("--save", type=output_file, metavar="FILE", help="write the timings here, a line for each shape as it ends")
    flag("--load", type=Path, nargs="+", metavar="FILE", help="fit to saved timings of any cards, with no GPU")
    args = parser.parse_args(argv)
    if args.shapes < 3:
        parser.error("--shapes must be at least 3, since a third are left out of the fit")
    if args.load:
        races = load(args.load)
    else:
        device = find_device()
        if device.type != "cuda" or cuda.device_arch(device) != HOPPER:
            parser.error(f"timing the fused kernels needs a Hopper GPU. Found: {describe_device(device)}")
        races = measure(args, device)

    print(f"{sum(len(race.times) for race in races):,} timings of {len(races)} shapes")
    report("shipped", FITTED, races)
    fitted = least_squares.fit([race for race in races if not race.left_out], rounds=args.rounds)
    report("fitted", fitted, races)
    print("For `Constants` in moe_gate/cuda/router/cost.py:")
    print(*(f"    {name}: float = {value:g}" for name, value in fitted._asdict().items()), sep="\n")


def measure(args, device):
    gates = [(GATES[name], torch.bfloat16) for name in args.gates]
    gates += [(GATES[name], torch.float32) for name in args.float32]
    shapes, races = draw_shapes(gates, args.shapes, args.seed), []
    with progress_bar(auto_refresh=False) as progress, open(args.save or os.devnull, "w", buffering=1) as file:
        task = progress.add_task("timing schedules", total=len(shapes))
        for race in run_races(shapes, device, args.options):
            races.append(race)
            print(json.dumps(race.as_json()), file=file)
            progress.update(task, advance=1, refresh=True)
    return races


def load(paths):
    return [Race.from_json(json.loads(line)) for path in paths for line in path.read_text().splitlines()]


def report(name, constants, races):
    for which, left_out in ("in the fit", False), ("left out of the fit", True):
        found = [least_squares.losses(race, constants) for race in races if race.left_out == left_out]
        to_fastest, to_cublas = zip(*found, strict=True)
        print(
            f"On {len(found)} shapes {which}, the {name} constants choose "
            f"{statistics.geometric_mean(to_fastest) - 1:.1%} behind the fastest, and {max(to_fastest) - 1:.0%} at "
            f"worst. Their choice takes at most {max(to_cublas):.2f} times as long as cuBLAS and select."
        )


if __name__ == "__main__":
    main()
