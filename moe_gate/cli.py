"""The `moe-gate` command: `info`, `build` and `bench`."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from moe_gate import bench, cuda, jit
from moe_gate.cuda import attention, permute
from moe_gate.jit import cache, recipe, toolchain
from moe_gate.presets import PRESETS, Preset
from moe_gate.rule import SCORES, Rule

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_DEFAULT_PRESET = "qwen3"
_TOKENS = {"cuda": (1, 16, 128, 1024, 4096, 16384, 65536), "cpu": (1, 16, 128, 1024)}
_LAYER_TOKENS = {"cuda": (16, 16384), "cpu": (16,)}
_INTERMEDIATE = 768  # Qwen3's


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


def _info(args: argparse.Namespace) -> None:
    device, dtype = _device(), _DTYPES[args.dtype]
    facts = [
        ("torch", torch.__version__),
        ("device", _describe_device(device)),
        ("nvcc", _fact_or_reason(lambda: "{0.version} at {0.path}, from {0.origin}".format(toolchain.find_nvcc()))),
        ("CUTLASS", _fact_or_reason(lambda: toolchain.find_cutlass().version)),
        ("cache", _fact_or_reason(_describe_cache)),
    ]
    for name, gate in _gates(args).items():
        if reason := cuda.obstacle(gate.rule, dtype, device, bias=gate.bias, selection_bias=gate.selection_bias):
            backend = f"torch, because {reason}"
        else:
            backend = f"cutlass: {cuda.describe(gate.rule, dtype, device)}"
        facts += [("gate", f"{name}, {args.dtype}"), ("backend", backend)]

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for fact in facts:
        table.add_row(*fact)
    Console(markup=False).print(table)


def _build(args: argparse.Namespace) -> None:
    arch = args.arch or (cuda.device_arch(_device()) if torch.cuda.is_available() else "sm_90a")
    recipe.check_arch(arch)
    builds = [
        build
        for gate in _gates(args).values()
        for build in cuda.builds(
            gate.rule, _DTYPES[args.dtype], bias=gate.bias, selection_bias=gate.selection_bias, arch=arch
        )
    ]
    if args.layer:
        builds += permute.builds(arch)
    if args.attention:
        if arch != "sm_90a" or args.dtype == "float32":
            raise ValueError(f"the attention kernel is for sm_90a and 16-bit dtypes, not {arch} and {args.dtype}")
        builds += attention.builds([_DTYPES[args.dtype]])
    with _progress() as progress:
        task = progress.add_task(f"building for {arch}", total=len(builds))
        libraries = jit.build(builds, on_done=lambda _: progress.advance(task))
    for library, build in dict(zip(libraries, builds, strict=True)).items():
        print(f"{library}  {build.name}")


def _bench(args: argparse.Namespace) -> None:
    (_bench_attention if args.attention else _bench_gates)(args)


def _bench_attention(args: argparse.Namespace) -> None:
    for flag, value in vars(args).items():
        if value and flag not in ("command", "run", "attention", "dtype", "json"):
            raise ValueError(f"--attention takes only --dtype and --json, but {flag} is set")
    device, dtype = _device(), _DTYPES[args.dtype]
    if reason := attention.obstacle(dtype, device, attention.MAX_HEAD_DIM):
        raise ValueError(f"--attention cannot be timed: {reason}")
    results = list(bench.measure_attention(device, dtype))
    print(f"{_describe_device(device)}, {args.dtype}: GPU time of the forward pass in a CUDA graph, from a cold L2")
    Console().print(bench.make_attention_table(results))
    if args.json:
        bench.write_attention_json(results, device, args.json)


def _bench_gates(args: argparse.Namespace) -> None:
    gates, device, dtype = _gates(args), _device(cpu=args.cpu), _DTYPES[args.dtype]
    token_counts = sorted(set(args.tokens or (_LAYER_TOKENS if args.layer else _TOKENS)[device.type]))
    method = bench.Method(device, dtype, args.train, args.batch_invariant, args.host, args.compile)
    for flag in ("train", "batch_invariant", "compile", "plot") if args.layer else ("intermediate",):
        if getattr(args, flag):
            raise ValueError(f"--{flag.replace('_', '-')} has no meaning {'with' if args.layer else 'without'} --layer")
    if args.plot:
        bench.check_plot(args.plot)
    for name, gate in gates.items():
        reason = cuda.obstacle(gate.rule, dtype, device, bias=gate.bias, selection_bias=gate.selection_bias)
        if reason and device.type == "cuda":
            raise ValueError(f"the kernels cannot serve {name}: {reason}")
    (_bench_layers if args.layer else _bench_routers)(args, gates, token_counts, method)


def _bench_layers(
    args: argparse.Namespace, gates: dict[str, Preset], token_counts: list[int], method: bench.Method
) -> None:
    results = []
    print(method.describe_clock())
    for name, gate in gates.items():
        for result in bench.measure_layer(name, gate, args.intermediate or _INTERMEDIATE, token_counts, method):
            Console().print(bench.make_layer_table(result))
            results.append(result)
    if args.json:
        bench.write_layer_json(results, method.describe_clock(), args.json)


def _bench_routers(
    args: argparse.Namespace, gates: dict[str, Preset], token_counts: list[int], method: bench.Method
) -> None:
    rows = []
    # Redrawn only between measurements: a drawing thread would take the GIL from the calls being timed.
    with _progress(auto_refresh=False) as progress:
        task = progress.add_task("", total=len(gates) * len(token_counts))
        for name, gate in gates.items():
            progress.update(task, description=f"timing {name}", refresh=True)
            for tokens, microseconds in bench.sweep(gate, token_counts, method):
                rows.append(bench.Row(name, tokens, microseconds))
                progress.update(task, advance=1, refresh=True)

    print(method.describe())
    Console().print(bench.make_table(rows))
    if args.json:
        bench.write_json(rows, method.describe(), args.json)
    if args.plot:
        bench.draw_plot(rows, method.describe(), args.plot)


def _gates(args: argparse.Namespace) -> dict[str, Preset]:
    """The gates that the flags describe, by name. A flag beside a preset overrides that field of it."""

    def given(kind: type) -> dict:
        flags = ((field.name, getattr(args, field.name, None)) for field in dataclasses.fields(kind))
        return {name: value for name, value in flags if value is not None}

    rule, rest = given(Rule), given(Preset)
    if rule and not args.preset:
        if args.experts is None or args.top_k is None:
            raise ValueError("a gate needs --preset, or both --experts and --top-k")
        gate = dataclasses.replace(Preset(PRESETS[_DEFAULT_PRESET].hidden_size, Rule(**rule)), **rest)
        return {f"{gate.hidden_size} x {gate.rule.experts}, top {gate.rule.top_k}": gate}

    names = args.preset or [_DEFAULT_PRESET]
    suffix = " (modified)" if rule or rest else ""
    return {
        name + suffix: dataclasses.replace(PRESETS[name], rule=dataclasses.replace(PRESETS[name].rule, **rule), **rest)
        for name in (PRESETS if "all" in names else names)
    }


def _device(*, cpu: bool = False) -> torch.device:
    if cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({cuda.device_arch(device)})"
    return "CPU: PyTorch sees no GPU" if torch.version.cuda else "CPU: this PyTorch was built without CUDA"


def _describe_cache() -> str:
    lines = []
    for folder in cache.folders():
        sizes = [library.stat().st_size for library in folder.glob("*/nvcc-*.so")]
        lines.append(f"{folder} (libraries: {len(sizes)}, {sum(sizes) / 1e6:.1f} MB)")
    return ", read-only\n".join(lines)


def _fact_or_reason(look_up: Callable[[], str]) -> str:
    try:
        return look_up()
    except jit.BuildError as error:
        return f"none. {error}"


def _progress(*, auto_refresh: bool = True) -> Progress:
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(
        *columns, console=console, auto_refresh=auto_refresh, transient=True, disable=not console.is_terminal
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-gate", description="A fused mixture-of-experts router for H100s.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        _add_gate_flags(subparser)
        return subparser.add_argument

    command("info", _info, "say which backend a gate gets on this machine, and why")

    flag = command("build", _build, "compile a gate's kernels into the cache; needs no GPU")
    flag("--arch", help="such as sm_90a or sm_80 (default: this machine's GPU, else sm_90a)")
    flag("--layer", action="store_true", help="also build the kernels of dispatch, combine and MoE")
    flag("--attention", action="store_true", help="also build the kernels of attend")

    flag = command("bench", _bench, "time a gate beside PyTorch, or a whole layer")
    flag("--tokens", type=_positive, nargs="+", metavar="N", help="default: 1 to 65,536, or to 1,024 on the CPU")
    flag("--train", action="store_true", help="time forward and backward, with the balance loss and the z-loss")
    flag("--batch-invariant", action="store_true", help="time moe_gate with batch_invariant=True")
    flag("--compile", action="store_true", help="time torch.compile of the PyTorch router too")
    flag("--host", action="store_true", help="wall-clock time without a CUDA graph, Python included")
    flag("--layer", action="store_true", help="time a whole MoE layer and its parts, at 16 and 16,384 tokens")
    flag("--attention", action="store_true", help="time attend beside PyTorch's kernels, and its schedulers")
    flag("--intermediate", type=_positive, metavar="N", help=f"the layer's expert size (default: {_INTERMEDIATE})")
    flag("--cpu", action="store_true", help="time on the CPU even if there is a GPU")
    flag("--json", type=_output_file, metavar="FILE", help="write the measurements here")
    flag("--plot", type=_output_file, metavar="FILE", help="draw time against tokens here; needs the [plot] extra")
    return parser


def _add_gate_flags(parser: argparse.ArgumentParser) -> None:
    """Each flag is stored under its field's name in `Preset` or `Rule`, and is None unless given."""
    about = f"Give presets, or --experts and --top-k. Other flags override a preset. Default: {_DEFAULT_PRESET}."
    flag = parser.add_argument_group("the gate", about).add_argument
    switch = argparse.BooleanOptionalAction
    flag("--preset", nargs="+", choices=[*PRESETS, "all"], metavar="NAME", help="one or more of %(choices)s")
    flag("--dtype", choices=_DTYPES, default="bfloat16", help="of the operands (default: %(default)s)")
    flag("--hidden", dest="hidden_size", type=_positive, metavar="N", help="hidden size")
    flag("--experts", type=_positive, metavar="N", help="number of experts")
    flag("--top-k", type=_positive, metavar="K", help="experts for each token")
    flag("--score", choices=SCORES, help="how logits become scores")
    flag("--renormalize", action=switch, help="make each token's weights sum to 1")
    flag("--scale", type=float, metavar="X", help="multiplies the weights")
    flag("--num-groups", type=_positive, metavar="N", help="equal, contiguous groups of experts")
    flag("--top-groups", type=_positive, metavar="N", help="choose only within this many groups")
    flag("--group-top", type=_positive, metavar="N", help="rank a group by the sum of this many scores")
    flag("--softcap", type=float, metavar="X", help="limit logits to this magnitude with tanh")
    flag("--round-logits", action=switch, help="round logits to the operands' dtype")
    flag("--bias", action=switch, help="add a bias to the logits")
    flag("--selection-bias", action=switch, help="add a bias to the scores, for choosing only")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _output_file(text: str) -> Path:
    """Checked up front, so that a typo does not cost a whole run."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a writable folder")
    return path


if __name__ == "__main__":
    sys.exit(main())
