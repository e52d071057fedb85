"""Times the router's schedules on this GPU, and fits the constants of its cost model.

python tests/tools/fit_cost_model.py [--shapes N] [--options N] [--json FILE]
"""

import argparse
import json
import statistics

import least_squares
import time_schedules
import torch

from moe_gate import cuda
from moe_gate.bench.sweep import Method
from moe_gate.cli.flags import output_file, positive
from moe_gate.cli.terminal import describe_device, find_device, progress_bar
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.cost import FITTED


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flag = parser.add_argument
    flag("--shapes", type=positive, default=300, metavar="N", help="random ones to time (default: %(default)s)")
    flag("--options", type=positive, default=24, metavar="N", help="to time for each problem (default: %(default)s)")
    flag("--json", type=output_file, metavar="FILE", help="write the timings here")
    args = parser.parse_args(argv)
    if args.shapes < 3:
        parser.error("--shapes must be at least 3, since a third are left out of the fit")
    device = find_device()
    if device.type != "cuda" or cuda.device_arch(device) != HOPPER:
        parser.error(f"timing the fused kernels needs a Hopper GPU. Found: {describe_device(device)}")
    shapes, races = time_schedules.preset_shapes() + time_schedules.random_shapes(args.shapes), []
    fitted_on, left_out = [], []
    with progress_bar(auto_refresh=False) as progress:
        task = progress.add_task("timing schedules", total=2 * len(shapes))
        for weight_dtype in torch.bfloat16, torch.float32:
            timed = time_schedules.measure_schedules(shapes, Method(device, weight_dtype=weight_dtype), args.options)
            for number, race in enumerate(timed):
                races.append(race)
                is_left_out = number >= len(shapes) - args.shapes // 3  # The last third of the random shapes.
                (left_out if is_left_out else fitted_on).append(race)
                progress.update(task, advance=1, refresh=True)
    if args.json:
        args.json.write_text(json.dumps([each.as_json() for race in races for each in race]) + "\n")

    card = measure_card(device)
    fitted = least_squares.fit(fitted_on, card)
    print(f"{describe_device(device)}: {sum(map(len, races)):,} timings of {len(races)} problems")
    for name, constants in ("shipped", FITTED), ("fitted", fitted):
        for which, part in ("in the fit", fitted_on), ("left out of the fit", left_out):
            regrets = least_squares.regrets(part, card, constants)
            mean, worst = statistics.geometric_mean(regrets) - 1, max(regrets) - 1
            print(
                f"On shapes {which}, the {name} constants choose {mean:.1%} behind the fastest, {worst:.0%} at worst."
            )
    print("For `Constants` in moe_gate/cuda/router/cost.py:")
    print(*(f"    {name}: float = {value:g}" for name, value in fitted._asdict().items()), sep="\n")


if __name__ == "__main__":
    main()
