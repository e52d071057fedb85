"""Trains a small byte-level mixture-of-experts language model, by default on Python's own standard library.

python examples/train_moe.py --balancing loss-free
torchrun --nproc-per-node 2 examples/train_moe.py --text book.txt
"""

import argparse
import hashlib
import importlib.util
import io
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from endings import deferred_interrupt, plain_errors
from language_model import (
    BIAS_RATES,
    BLOCK_SIZE,
    DIVERGED_LOSS,
    EXPERT_ATTENTION,
    LanguageModel,
    check_flags,
    draw_batch,
    evaluate,
    learning_rate,
    make_parser,
    positive,
    read_text,
)
from rich.progress import Progress
from torch import Tensor, nn

import moe_gate

VALIDATION_BATCHES = 4
# A resumed run must agree with its checkpoint on these, and on the text.
FIXED_FLAGS = ("attention", "balancing", "layers", "width", "experts", "top_k", "context", "seed")
LINE = (
    "step {step:5}: loss {loss:.3f}, validation {validation_loss:.3f}, "
    "max load {max_over_mean:.2f}x mean, {tokens_per_second:,.0f} tokens/s"
)

Report = dict[str, Any]


def validate(model: LanguageModel, batches: list[Tensor]) -> Report:
    with moe_gate.record(model) as recording:
        loss = evaluate(model, batches)
    return {
        "validation_loss": loss.item(),
        "max_over_mean": moe_gate.load_stats(recording.load).max_over_mean.mean().item(),
        "load": [counts.tolist() for counts in recording.load.values()],
    }


class Checkpoint:
    """The file that a run is resumed from."""

    def __init__(self, args: argparse.Namespace, text: Tensor, model: nn.Module, optimizer: Any) -> None:
        self.path, self.model, self.optimizer = args.out / "checkpoint.pt", model, optimizer
        self.flags = {name: getattr(args, name) for name in FIXED_FLAGS}
        self.text_hash = hashlib.sha256(text.numpy().tobytes()).hexdigest()

    def save(self, reports: list[Report]) -> None:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "reports": reports}
        # Into memory first, because `torch.save` hides a full disk behind an error of its own.
        torch.save(state | {"flags": self.flags, "text_hash": self.text_hash}, content := io.BytesIO())
        unfinished = self.path.with_suffix(".part")  # A failed write must not cost the last checkpoint.
        try:
            with unfinished.open("wb") as file:
                file.write(content.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path)
        except OSError as error:
            raise SystemExit(f"cannot save {self.path}: {error.strerror}. Any earlier checkpoint is kept.") from None
        finally:
            unfinished.unlink(missing_ok=True)

    def load(self) -> list[Report]:
        try:
            state = torch.load(self.path, map_location="cpu")
            flags, model, optimizer, reports = (state[key] for key in ("flags", "model", "optimizer", "reports"))
        except Exception as error:  # Damaged bytes can raise nearly anything.
            raise SystemExit(f"{self.path} is damaged, or is not from this script ({type(error).__name__})") from None
        for name, value in flags.items():
            if self.flags[name] != value:
                raise SystemExit(f"the checkpoint was trained with --{name.replace('_', '-')} {value}")
        if state.get("text_hash", self.text_hash) != self.text_hash:  # The first release saved no hash.
            raise SystemExit("the checkpoint was trained on another text: pass the same --text")
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        return reports


def train(args: argparse.Namespace, device: torch.device, rank: int, ranks: int) -> list[Report]:
    """Returns a report for each validation."""
    text, held_out = read_text(args)
    validation = [draw_batch(held_out, args, number, device) for number in range(VALIDATION_BATCHES)]
    torch.manual_seed(args.seed)
    model = LanguageModel(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    checkpoint = Checkpoint(args, torch.cat([text, held_out]), model, optimizer)
    reports = checkpoint.load() if args.resume else []
    forward = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    done = reports[-1]["step"] if reports else 0

    # Several ranks would not all stop at the same step.
    with Progress(disable=rank > 0) as progress, deferred_interrupt(ranks == 1) as interrupt:
        task = progress.add_task(f"training on {device.type}", total=args.steps, completed=done)
        losses, start = [], time.perf_counter()
        for step in range(done + 1, args.steps + 1):
            optimizer.param_groups[0]["lr"] = learning_rate(args, step)
            loss = forward(draw_batch(text, args, step * ranks + rank, device))
            (moe_gate.add_auxiliary_losses(model, loss) if args.balancing == "auxiliary" else loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if args.balancing in BIAS_RATES:
                moe_gate.update_selection_bias(model, BIAS_RATES[args.balancing])
            losses.append(loss.detach())
            progress.advance(task)
            if step % args.validate_every and step < args.steps and not interrupt.is_set():
                continue

            mean = torch.stack(losses).mean() / ranks
            if ranks > 1:
                dist.all_reduce(mean)
            report = {"step": step, "loss": mean.item()}  # It waits for the device.
            tokens = len(losses) * ranks * args.batch_size * args.context
            report |= {"tokens_per_second": tokens / (time.perf_counter() - start)} | validate(model, validation)
            # No loss so far has seen the last step's weights, and overfitting also raises the validation loss.
            latest = evaluate(model, [draw_batch(text, args, step, device)])
            is_sound = report["loss"] < DIVERGED_LOSS and latest < DIVERGED_LOSS
            if not (is_sound and math.isfinite(report["validation_loss"])):
                kept = f"the checkpoint of step {reports[-1]['step']} is kept" if reports else "nothing was saved"
                raise SystemExit(f"training diverged, and {kept}; try a lower --lr. At {LINE.format(**report)}")
            reports.append(report)
            if rank == 0:
                print(LINE.format(**report))
                checkpoint.save(reports)
            if interrupt.is_set():
                raise KeyboardInterrupt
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


def is_writable(file: Path) -> bool:
    """Makes its folder on the way."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        return not file.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)
    except OSError:
        return False


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser("Trains a small byte-level MoE language model.")
    flag = parser.add_argument
    flag("--balancing", choices=["none", "auxiliary", *BIAS_RATES], default="auxiliary", help="of the experts' load")
    flag("--attention", choices=["dense", *EXPERT_ATTENTION, "blocks"], default="dense", help="the kind in each layer")
    flag("--validate-every", type=positive, default=50, help="steps between validations and checkpoints")
    flag("--batch-size", type=positive, default=32, help="sequences on each rank")
    flag("--out", type=Path, default=Path("build/train"), help="the folder for the checkpoint and the plots")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--resume", action="store_true", help="go on from the checkpoint in that folder")
    either("--overwrite", action="store_true", help="start again, and replace that checkpoint")
    flag("--plots", action=argparse.BooleanOptionalAction, default=True, help="draw the loss and the expert load")
    flag("--json", type=Path, metavar="FILE", help="save the curves, the tokens per second and the loads")
    if parser.parse_args(argv).attention == "blocks":
        parser.set_defaults(context=8 * BLOCK_SIZE, batch_size=4)  # As many bytes, but with blocks to choose from.
    args = parser.parse_args(argv)

    check_flags(parser, args)
    checkpoint = args.out / "checkpoint.pt"
    if args.resume and not checkpoint.is_file():
        parser.error(f"--resume finds no checkpoint.pt in {args.out}")
    if checkpoint.exists() and not (args.resume or args.overwrite):
        parser.error(f"{checkpoint} exists: pass --resume to go on from it, --overwrite, or another --out")
    for name, path in ("--out", checkpoint), ("--json", args.json):
        if path and not is_writable(path):
            parser.error(f"{name}: {path} is not a file that can be written")
    if args.json and args.json.resolve() in [path.resolve() for path in (args.out, checkpoint, args.text) if path]:
        parser.error(f"--json {args.json} would replace the text or the checkpoint")
    if args.plots and not importlib.util.find_spec("matplotlib"):
        parser.error("the plots need matplotlib: install it, or pass --no-plots")
    return args


def run(args: argparse.Namespace) -> None:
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


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        run(args)
    except KeyboardInterrupt:
        saved = (args.out / "checkpoint.pt").exists()
        print("Interrupted." + " Pass --resume to go on from the checkpoint." * saved, file=sys.stderr)
        raise


if __name__ == "__main__":
    main()
