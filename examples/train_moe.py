"""Trains a small byte-level mixture-of-experts language model, by default on Python's own standard library.

python examples/train_moe.py --balancing loss-free
torchrun --nproc-per-node 2 examples/train_moe.py --text book.txt
"""

import argparse
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from language_model import EXPERT_ATTENTION, HEAD_SIZE, LanguageModel, draw_batch, read_text
from rich.progress import Progress
from torch import Tensor, nn

import moe_gate

WARMUP_STEPS = 30
BIAS_RATE = 2e-3
VALIDATION_BATCHES = 4
# A resumed run must agree with its checkpoint on these.
MODEL_FLAGS = ("attention", "balancing", "layers", "width", "experts", "top_k", "context")

Report = dict[str, Any]


@torch.no_grad()
def validate(model: LanguageModel, batches: list[Tensor]) -> Report:
    model.eval()
    with moe_gate.record(model) as recording:
        loss = torch.stack([model(batch) for batch in batches]).mean()
    model.train()
    return {
        "validation_loss": loss.item(),
        "max_over_mean": moe_gate.load_stats(recording.load).max_over_mean.mean().item(),
        "load": [counts.tolist() for counts in recording.load.values()],
    }


def save_checkpoint(args: argparse.Namespace, model: nn.Module, optimizer: Any, reports: list[Report]) -> None:
    flags = {name: getattr(args, name) for name in MODEL_FLAGS}
    state = {"flags": flags, "model": model.state_dict(), "optimizer": optimizer.state_dict(), "reports": reports}
    unfinished = args.out / "checkpoint.part"  # An interrupted write must not cost the last checkpoint.
    torch.save(state, unfinished)
    unfinished.replace(args.out / "checkpoint.pt")


def load_checkpoint(args: argparse.Namespace, model: nn.Module, optimizer: Any) -> list[Report]:
    state = torch.load(args.out / "checkpoint.pt", map_location="cpu")
    for name, value in state["flags"].items():
        if getattr(args, name) != value:
            raise SystemExit(f"the checkpoint was trained with --{name.replace('_', '-')} {value}")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["reports"]


def train(args: argparse.Namespace, device: torch.device, rank: int, ranks: int) -> list[Report]:
    """Returns a report for each validation."""
    text, held_out = read_text(args)
    validation = [draw_batch(held_out, args, number, device) for number in range(VALIDATION_BATCHES)]
    torch.manual_seed(args.seed)
    model = LanguageModel(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    reports = load_checkpoint(args, model, optimizer) if args.resume else []
    forward = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    done = reports[-1]["step"] if reports else 0

    with Progress(disable=rank > 0) as progress:
        task = progress.add_task(f"training on {device.type}", total=args.steps, completed=done)
        losses, start = [], time.perf_counter()
        for step in range(done + 1, args.steps + 1):
            optimizer.param_groups[0]["lr"] = args.lr * min(step / WARMUP_STEPS, (WARMUP_STEPS / step) ** 0.25)
            loss = forward(draw_batch(text, args, step * ranks + rank, device))
            (moe_gate.add_auxiliary_losses(model, loss) if args.balancing == "auxiliary" else loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if args.balancing == "loss-free":
                moe_gate.update_selection_bias(model, BIAS_RATE)
            losses.append(loss.detach())
            progress.advance(task)

            if rank == 0 and (step % args.validate_every == 0 or step == args.steps):
                report = {"step": step, "loss": torch.stack(losses).mean().item()}  # It waits for the device.
                tokens = len(losses) * ranks * args.batch_size * args.context
                report |= {"tokens_per_second": tokens / (time.perf_counter() - start)} | validate(model, validation)
                reports.append(report)
                print(
                    "step {step:5}: loss {loss:.3f}, validation {validation_loss:.3f}, "
                    "max load {max_over_mean:.2f}x mean, {tokens_per_second:,.0f} tokens/s".format(**report)
                )
                save_checkpoint(args, model, optimizer, reports)
                losses, start = [], time.perf_counter()
    return reports


def save_plots(reports: list[Report], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, steps = figure.subplots(), [report["step"] for report in reports]
    for key, label in ("loss", "training"), ("validation_loss", "validation"):
        axes.plot(steps, [report[key] for report in reports], "o-", markersize=3, label=label)
    axes.set(xlabel="step", ylabel="loss, nats per byte")
    axes.legend(frameon=False)
    figure.savefig(folder / "loss.png", dpi=150)
    moe_gate.plot_load(torch.tensor(reports[-1]["load"]), folder / "load.png")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Trains a small byte-level MoE language model.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    flag = parser.add_argument
    flag("--text", type=Path, help="a file to learn, in place of Python's standard library")
    flag("--balancing", choices=["none", "auxiliary", "loss-free"], default="auxiliary", help="of the experts' load")
    flag("--attention", choices=["dense", *EXPERT_ATTENTION], default="dense", help="the kind in each block")
    flag("--backend", choices=["auto", "cutlass", "torch"], default="auto", help="of the gates and the layers")
    flag("--steps", type=positive, default=600, help="in all, those before a resume included")
    flag("--validate-every", type=positive, default=50, help="steps between validations and checkpoints")
    flag("--batch-size", type=positive, default=32, help="sequences on each rank")
    flag("--context", type=positive, default=64, help="bytes in a sequence")
    flag("--layers", type=positive, default=3, help="blocks of attention and experts")
    flag("--width", type=positive, default=128, help=f"hidden and intermediate size, a multiple of {HEAD_SIZE}")
    flag("--experts", type=positive, default=8, help="in each layer")
    flag("--top-k", type=positive, default=2, help="experts for each byte")
    flag("--lr", type=float, default=4e-3, help="the peak learning rate")
    flag("--seed", type=int, default=0, help="of the weights and the batches")
    flag("--out", type=Path, default=Path("build/train"), help="the folder for the checkpoint and the plots")
    flag("--resume", action="store_true", help="go on from the checkpoint in that folder")
    flag("--plots", action=argparse.BooleanOptionalAction, default=True, help="draw the loss and the expert load")
    flag("--json", type=Path, metavar="FILE", help="save the curves, the tokens per second and the loads")
    args = parser.parse_args(argv)

    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file")
    if args.width % HEAD_SIZE:
        parser.error(f"--width {args.width} must be a multiple of {HEAD_SIZE}")
    if args.top_k > args.experts:
        parser.error(f"--top-k {args.top_k} must be at most --experts {args.experts}")
    if args.resume and not (args.out / "checkpoint.pt").is_file():
        parser.error(f"--resume finds no checkpoint.pt in {args.out}")
    if args.plots and not importlib.util.find_spec("matplotlib"):
        parser.error("the plots need matplotlib: install it, or pass --no-plots")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    for folder in [args.out, args.json.parent] if args.json else [args.out]:
        folder.mkdir(parents=True, exist_ok=True)
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    reports = train(args, device, rank, ranks)
    if ranks > 1:
        dist.destroy_process_group()

    if rank == 0 and args.json:
        summary = {
            "flags": vars(args),
            "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
            "tokens_per_second": statistics.median(report["tokens_per_second"] for report in reports),
            "reports": reports,
        }
        args.json.write_text(json.dumps(summary, default=str) + "\n")
    if rank == 0 and args.plots:
        save_plots(reports, args.out)
        print(f"Saved loss.png, load.png and checkpoint.pt in {args.out}")


if __name__ == "__main__":
    main()
