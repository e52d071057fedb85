"""`moe-gate bench`."""

import argparse

import torch
from rich.console import Console

from moe_gate import cuda
from moe_gate.bench import attention, layer, report
from moe_gate.bench.sweep import Method, sweep
from moe_gate.cli.flags import DTYPES, chosen_gates, weight_dtype
from moe_gate.cli.terminal import describe_device, find_device, progress_bar
from moe_gate.cuda.attention import MAX_HEAD_DIM
from moe_gate.presets import Preset

_TOKENS = {"cuda": (1, 16, 128, 1024, 4096, 16384, 65536), "cpu": (1, 16, 128, 1024)}
_LAYER_TOKENS = {"cuda": (1, 16, 128, 1024, 4096, 16384), "cpu": (16,)}
_LAYER_TRAINING_TOKENS = {"cuda": (4096, 16384), "cpu": (16,)}
INTERMEDIATE = 768  # Qwen3's


def run(args: argparse.Namespace) -> None:
    (_bench_attention if args.attention else _bench_gates)(args)


def _bench_attention(args: argparse.Namespace) -> None:
    for flag, value in vars(args).items():
        if value and flag not in ("command", "run", "attention", "train", "dtype", "json"):
            raise ValueError(f"--attention takes only --train, --dtype and --json, but {flag} is set")
    device, dtype = find_device(), DTYPES[args.dtype]
    if reason := cuda.attention.obstacle(dtype, device, MAX_HEAD_DIM, MAX_HEAD_DIM):
        raise ValueError(f"--attention cannot be timed: {reason}")
    if args.train:
        results, clock = list(attention.measure_backward(device, dtype)), "wall time of the backward pass"
    else:
        results = list(attention.measure_forward(device, dtype))
        clock = "GPU time of the forward pass in a CUDA graph, from a cold L2"
    print(f"{describe_device(device)}, {args.dtype}: {clock}")
    Console().print(attention.make_table(results))
    if args.json:
        report.write_json(args.json, [each._asdict() for each in results], device=torch.cuda.get_device_name(device))


def _bench_gates(args: argparse.Namespace) -> None:
    gates, device, dtype = chosen_gates(args), find_device(cpu=args.cpu), DTYPES[args.dtype]
    defaults = (_LAYER_TRAINING_TOKENS if args.train else _LAYER_TOKENS) if args.layer else _TOKENS
    token_counts = sorted(set(args.tokens or defaults[device.type]))
    method = Method(
        device, dtype, args.train, args.batch_invariant, args.host, args.compile, weight_dtype(args), args.back_to_back
    )
    only_for_routers = "batch_invariant", "compile", "plot", "float32_weight", "back_to_back"
    for flag in only_for_routers if args.layer else ("intermediate", "format", "lora"):
        if getattr(args, flag):
            raise ValueError(f"--{flag.replace('_', '-')} has no meaning {'with' if args.layer else 'without'} --layer")
    if args.plot:
        report.check_plot(args.plot)
    for name, gate in gates.items():
        reason = cuda.router.obstacle(cuda.router.Call.of_preset(gate, dtype, device, method.weight_dtype))
        if reason and device.type == "cuda":
            raise ValueError(f"the kernels cannot serve {name}: {reason}")
    (_bench_layers if args.layer else _bench_routers)(args, gates, token_counts, method)


def _bench_layers(args: argparse.Namespace, gates: dict[str, Preset], token_counts: list[int], method: Method) -> None:
    results, description = [], layer.describe_layer_method(method, args.format, args.lora)
    print(description)
    for name, gate in gates.items():
        intermediate = args.intermediate or INTERMEDIATE
        measured = list(layer.measure_layer(name, gate, intermediate, token_counts, method, args.format, args.lora))
        Console().print(layer.make_layer_table(measured))
        results += measured
    if args.json:
        report.write_json(args.json, [each._asdict() for each in results], method=description)


def _bench_routers(args: argparse.Namespace, gates: dict[str, Preset], token_counts: list[int], method: Method) -> None:
    rows = []
    # Redrawn only between measurements: a drawing thread would take the GIL from the calls being timed.
    with progress_bar(auto_refresh=False) as progress:
        task = progress.add_task("", total=len(gates) * len(token_counts))
        for name, gate in gates.items():
            progress.update(task, description=f"timing {name}", refresh=True)
            for tokens, microseconds in sweep(gate, token_counts, method):
                rows.append(report.Row(name, tokens, microseconds))
                progress.update(task, advance=1, refresh=True)

    print(method.describe())
    Console().print(report.make_table(rows))
    if args.json:
        results = [row._asdict() | {"speedup": row.speedup} for row in rows]
        report.write_json(args.json, results, method=method.describe())
    if args.plot:
        report.draw_plot(rows, method.describe(), args.plot)
