"""Tunes a model from the Hugging Face Hub with LoRA on a text file, balances it, and plots the load before and after.

python examples/finetune_transformers.py TEXT [--model MODEL] [--quantize mxfp4] [--balance-coeff 0] [--rate 1e-3]
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from endings import deferred_interrupt, plain_errors
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import moe_gate
from moe_gate.hf import BalancingCallback, Mxfp4Config

Rows = list[dict[str, torch.Tensor]]

DIVERGED = 1.1  # times the first loss, on rows that were trained on. Overfitting raises only the held-out loss.


class StopWhenAsked(TrainerCallback):
    def __init__(self, asked: threading.Event) -> None:
        self.asked = asked

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.asked.is_set()


class ReportCost(TrainerCallback):
    """Prints the median time of a step and, on a GPU, the most memory that training took."""

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.on_gpu, self.seconds = args.device.type == "cuda", list[float]()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = self.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(self.now() - self.start)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        memory = f", peak memory {torch.cuda.max_memory_allocated() / 1e6:,.0f} MB" if self.on_gpu else ""
        print(f"step time {1e3 * statistics.median(self.seconds):,.1f} ms{memory}")

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, of which the last tenth is held out")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="name or folder")
    experts = parser.add_mutually_exclusive_group()
    experts.add_argument("--quantize", choices=["fp8", "mxfp4", "int4"], help="round the experts' frozen weights")
    experts.add_argument("--stock-experts", action="store_true", help="leave the experts to transformers and PEFT")
    parser.add_argument("--random-layers", type=int, help="for timing: load no weights, and draw this many layers")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--balance-coeff", type=float, default=0.02, help="of each layer's balance loss")
    parser.add_argument("--rate", type=float, default=0.0, help="of the selection bias, in a family that has one")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--out", type=Path, default=Path("build/finetune"), help="for the adapter and the plots")
    args = parser.parse_args(arguments)
    counts = args.steps, args.batch_size, args.rank, args.random_layers, args.length - 1
    if any(each is not None and each < 1 for each in counts):
        parser.error("--steps, --batch-size, --rank and --random-layers must be positive, and --length at least 2")
    return args


def read_rows(args: argparse.Namespace) -> tuple[Rows, Rows]:
    """Those to train on, and those held out."""
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {args.text}: {error}") from error
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    if len(ids) < 2 * args.length:
        raise SystemExit(f"{args.text} has {len(ids)} tokens, and two rows need {2 * args.length}: lower --length.")
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, args.length, args.length)]
    held_out = max(len(rows) // 10, 1)
    return rows[:-held_out], rows[-held_out:]


def load_model(args: argparse.Namespace) -> Any:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config = AutoConfig.from_pretrained(args.model)
    if args.random_layers:
        config.num_hidden_layers = args.random_layers
        vars(config).pop("quantization_config", None)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)
    # transformers would expand gpt-oss's experts, or run them on kernels that have no backward pass.
    is_mxfp4 = getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4"
    options = {"quantization_config": Mxfp4Config()} if is_mxfp4 and not args.stock_experts else {}
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)


def adapt(model: Any, args: argparse.Namespace) -> Any:
    """Patches the model, and gives adapters to its linear layers, its experts and its routers."""
    routers = moe_gate.patch(model, balance_coeff=args.balance_coeff).patched
    if not routers:
        raise SystemExit(f"{args.model} has nothing that moe_gate can patch.")
    moe_gate.patch(model, experts=not args.stock_experts)
    if args.quantize:
        moe_gate.quantize_experts(model, args.quantize)
    # The balance loss acts on the routers first.
    targets = [name for name, _ in model.named_parameters() if name.removesuffix(".weight") in routers]
    targets += ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
    adapter = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear", target_parameters=targets)
    return get_peft_model(model, adapter)


def measure(trainer: Trainer, when: str, folder: Path) -> None:
    with moe_gate.record(trainer.model) as recording:
        loss = trainer.evaluate()["eval_loss"]
    busiest = moe_gate.load_stats(recording.load).max_over_mean.mean()
    print(f"{when}: held-out loss {loss:.3f}, busiest expert over the mean {busiest:.2f}")
    moe_gate.plot_load(torch.stack(list(recording.load.values())), folder / f"load-{when}.png")


def train_and_save(trainer: Trainer, sample: Rows, out: Path) -> None:
    """An adapter that is in `out` stays until a new one is trained to the end, sound and completely written."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as scratch:
        measure(trainer, "before", Path(scratch))
        first = trainer.evaluate(sample)["eval_loss"]
        with deferred_interrupt() as interrupt:
            trainer.add_callback(StopWhenAsked(interrupt))
            trainer.train()
            last = trainer.evaluate(sample)["eval_loss"]
            if not last < DIVERGED * first:
                raise SystemExit(f"The loss diverged from {first:.3f} to {last:.3f}, so nothing was saved: lower --lr.")
            trainer.save_model(scratch)
            measure(trainer, "after", Path(scratch))
            if is_cut_short := trainer.state.global_step < trainer.state.max_steps:
                out /= f"interrupted-at-step-{trainer.state.global_step}"
                out.mkdir(exist_ok=True)
            for file in Path(scratch).iterdir():
                file.replace(out / file.name)
    print(f"The adapter, load-before.png and load-after.png are in {out}.")
    if is_cut_short:
        raise KeyboardInterrupt


@plain_errors(SafetensorError)
def main(arguments: Sequence[str] | None = None) -> None:
    args = parse_arguments(arguments)
    train_rows, held_out_rows = read_rows(args)
    set_seed(0)
    model = adapt(load_model(args), args)
    settings = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.lr,
        logging_steps=max(args.steps // 10, 1),
        save_strategy="no",
        label_names=["labels"],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=train_rows,
        eval_dataset=held_out_rows,
        callbacks=[BalancingCallback(args.rate), ReportCost()],
    )
    train_and_save(trainer, train_rows[: len(held_out_rows)], args.out)


if __name__ == "__main__":
    main()
