"""The `moe-gate` command. Each of `info`, `check`, `build` and `bench` has a module."""

import argparse
import sys
from collections.abc import Callable, Sequence

import torch

from moe_gate import jit
from moe_gate.cli import bench, build, check, info
from moe_gate.cli.flags import add_gate_flags, output_file, positive
from moe_gate.formats import FORMATS


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, jit.BuildError, torch.OutOfMemoryError) as error:
        print(f"moe-gate: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-gate", description="A fused mixture-of-experts router.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], None], summary: str, **defaults: None
    ) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        add_gate_flags(subparser)
        subparser.set_defaults(run=run, **defaults)
        return subparser.add_argument

    command("info", info.run, "say which backend a gate gets on this machine, and why")
    command("check", check.run, "compare every kernel that this card gets with the reference")

    flag = command("build", build.run, "compile a gate's or a model's kernels into the cache; needs no GPU", dtype=None)
    flag("--model", metavar="NAME_OR_FOLDER", help="a model of transformers under patch, by default in its own dtype")
    flag("--patch-experts", action="store_true", help="with --model: as patch(model, experts=True)")
    flag("--autocast", choices=["bfloat16", "float16"], help="with --model: it will run under autocast to this dtype")
    flag("--arch", help="such as sm_90a, sm_80 or compute_80 (default: MOE_GATE_ARCH, else this GPU, else sm_90a)")
    flag("--layer", action="store_true", help="also build the kernels of dispatch, combine and MoE")
    flag("--format", nargs="+", choices=list(FORMATS), help="with --layer or --model: also for these formats")
    flag("--attention", action="store_true", help="also build the kernels of attend")
    flag("--check", action="store_true", help="also build all that moe-gate check runs")

    flag = command("bench", bench.run, "time a gate beside PyTorch, or a whole layer")
    flag("--tokens", type=positive, nargs="+", metavar="N", help="default: 1 to 65,536, or to 1,024 on the CPU")
    flag("--train", action="store_true", help="time forward and backward, with the balance loss and the z-loss")
    flag("--batch-invariant", action="store_true", help="time moe_gate with batch_invariant=True")
    flag("--compile", action="store_true", help="time torch.compile of the PyTorch router too")
    flag("--back-to-back", action="store_true", help="time routers one after another, and not each behind a norm")
    flag("--host", action="store_true", help="wall-clock time without a CUDA graph, Python included")
    flag(
        "--layer", action="store_true", help="time a whole MoE layer; with --train, a step and the memory that it keeps"
    )
    flag("--attention", action="store_true", help="time attend beside PyTorch's kernels; with --train, its backward")
    flag("--intermediate", type=positive, metavar="N", help=f"the layer's expert size (default: {bench.INTERMEDIATE})")
    flag("--format", choices=list(FORMATS), help="with --layer: quantise the experts to this format")
    flag("--lora", type=positive, metavar="RANK", help="with --layer: time frozen experts with and without adapters")
    flag("--cpu", action="store_true", help="time on the CPU even if there is a GPU")
    flag("--json", type=output_file, metavar="FILE", help="write the measurements here")
    flag("--plot", type=output_file, metavar="FILE", help="draw time against tokens here; needs the [plot] extra")
    return parser
