"""Tokens per second of `generate` and of a training step, before and after `patch`.

The model has the shape of ibm-granite/granite-3.1-1b-a400m-instruct and random weights, so nothing is downloaded.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.granitemoe.modeling_granitemoe import load_balancing_loss_func

import moe_gate

GRANITE = {
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "max_position_embeddings": 131072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1.5e6},
    "tie_word_embeddings": True,
    "router_aux_loss_coef": 0.001,
    "pad_token_id": 0,
    "eos_token_id": None,  # So that every call generates all its tokens.
}
PATCHES = {"patch(model)": False, "patch(model, experts=True)": True}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = partial(parser.add_argument, type=positive)
    add("--layers", default=24, help="of the model")
    add("--hidden", default=1024, help="a multiple of 32; an expert's intermediate size is half of it")
    add("--vocabulary", default=49155, help="of the model")
    add("--batches", default=[1, 32], nargs="+", help="the batch sizes of generate")
    add("--prompt", default=32, help="tokens in each prompt, whose pass is part of the time")
    add("--new-tokens", default=16, help="generated for each prompt")
    add("--train-batch", default=4, help="sequences in a training step")
    add("--train-length", default=2048, help="tokens in each of them")
    add("--rounds", default=5, help="timed calls of each variant, after one to warm up")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run")
    args = parser.parse_args(argv)
    if args.hidden % 32:
        parser.error(f"--hidden {args.hidden} must be a multiple of 32")
    return args


def build_models(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Stock and both patches on one set of parameters, so that all three route the same tokens alike."""
    config = transformers.GraniteMoeConfig(
        num_hidden_layers=args.layers,
        hidden_size=args.hidden,
        intermediate_size=args.hidden // 2,
        vocab_size=args.vocabulary,
        **GRANITE,
    )
    with device:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    models = {"stock": stock}
    for name, experts in PATCHES.items():
        models[name] = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
        report = moe_gate.patch(models[name], experts, backend="cutlass" if device.type == "cuda" else "auto")
        if report.skipped:
            raise SystemExit(f"{name} left part of the model as it was:\n{report}")
    return models


def generate(model: Any, prompts: Tensor, new_tokens: int) -> None:
    model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new_tokens, do_sample=False)


def train(model: Any, ids: Tensor, optimizer: torch.optim.Optimizer) -> None:
    config = model.config
    logits: list[Tensor] = []

    def keep_logits(router: Any, inputs: Any, outputs: Sequence[Tensor]) -> None:
        logits.extend(each for each in outputs if each.shape[-1] == config.num_local_experts)

    # This is what `output_router_logits` does, but transformers 5.17 lacks it for Granite.
    hooks = [layer.block_sparse_moe.router.register_forward_hook(keep_logits) for layer in model.model.layers]
    loss = model(ids, labels=ids, use_cache=False).loss
    for hook in hooks:
        hook.remove()
    balance = load_balancing_loss_func(tuple(logits), config.num_local_experts, config.num_experts_per_tok)
    (loss + config.router_aux_loss_coef * balance).backward()
    optimizer.step()
    optimizer.zero_grad()


def median_seconds(work: Callable[[Any], None], models: Sequence[Any], rounds: int) -> list[float]:
    """The models take turns, and a different one starts each round, so that drift favours none."""
    device = models[0].device
    seconds: list[list[float]] = [[] for _ in models]
    for number in range(rounds + 1):
        for turn in range(len(models)):
            which = (number + turn) % len(models)
            synchronize(device)
            start = time.perf_counter()
            work(models[which])
            synchronize(device)
            seconds[which].append(time.perf_counter() - start)
    return [statistics.median(each[1:]) for each in seconds]


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    device = torch.device(args.device)
    torch.manual_seed(0)
    models = build_models(args, device)
    stock = models["stock"]

    def report(label: str, tokens: int, work: Callable[[Any], None]) -> None:
        base, *patched = (tokens / each for each in median_seconds(work, list(models.values()), args.rounds))
        cells = [label, f"{base:,.1f}", *(f"{rate:,.1f} ({rate / base:.2f}x)" for rate in patched)]
        print(f"| {' | '.join(cells)} |", flush=True)

    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{stock.num_parameters():,} parameters in bfloat16; stock experts: {stock.config._experts_implementation}")
    print(f"\n| tokens per second | {' | '.join(models)} |\n|---|---|---|---|")

    for model in models.values():
        model.eval()
    for batch in args.batches:
        prompts = torch.randint(args.vocabulary, (batch, args.prompt), device=device)
        work = partial(generate, prompts=prompts, new_tokens=args.new_tokens)
        report(f"generate, batch {batch}", batch * args.new_tokens, work)

    for model in models.values():
        model.train()
    ids = torch.randint(args.vocabulary, (args.train_batch, args.train_length), device=device)
    # A small step, so that the experts' load stays the same from turn to turn.
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-6, fused=True)
    work = partial(train, ids=ids, optimizer=optimizer)
    report(f"training step, {args.train_batch} x {args.train_length:,}", ids.numel(), work)


if __name__ == "__main__":
    main()
