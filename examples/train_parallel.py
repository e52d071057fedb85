"""Trains the model of train_moe.py across GPUs, with expert parallelism times FSDP2. Run it again to resume.

torchrun --nproc-per-node 8 examples/train_parallel.py --expert-ranks 4
"""

import argparse
import functools
import hashlib
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from endings import plain_errors
from language_model import (
    BIAS_RATES,
    DIVERGED_LOSS,
    LanguageModel,
    check_flags,
    draw_batch,
    evaluate,
    learning_rate,
    make_parser,
    positive,
    read_text,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, noop_context_fn

import moe_gate

MAX_NORM = 1.0
# A resumed run must agree with its checkpoint on these, and on the text.
FIXED_FLAGS = ("layers", "width", "experts", "top_k", "context", "seed")


def build(args: argparse.Namespace, device: torch.device) -> LanguageModel:
    """No rank ever holds the whole model, and the weights depend on the seed alone."""
    ranks = dist.get_world_size()
    world = dist.init_device_mesh(device.type, (ranks,))
    # An "ep" group divides the experts among its ranks. A "dp" group's ranks have the same experts, and shard them.
    shape = ranks // args.expert_ranks, args.expert_ranks
    mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=("dp", "ep"))
    policy = MixedPrecisionPolicy(param_dtype=getattr(torch, args.dtype), reduce_dtype=torch.float32)
    with torch.device("meta"):
        model: Any = LanguageModel(args, expert_group=mesh["ep"], autocast=False)

    contexts = moe_gate.selective_checkpoint_contexts if args.selective else noop_context_fn
    # A block is drawn before it is sharded, because PyTorch's own layers draw other values on each mesh.
    torch.manual_seed(args.seed)
    for block in model.blocks:
        block.to_empty(device=device).apply(reset)
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
        fully_shard(block.moe.experts, mesh=mesh["dp"], mp_policy=policy)
        fully_shard(block, mesh=world, mp_policy=policy)
    for module in model.embedding, model.head:
        module.to_empty(device=device).apply(reset)
    model.to_empty(device=device, recurse=False).reset_parameters()
    fully_shard(model, mesh=world, mp_policy=policy)
    return model


def reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def save(out: Path, flags: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    """The checkpoint before it stays until this one is complete."""
    model_state, optimizer_state = get_state_dict(model, optimizer)
    folder = out / f"step-{step}"
    try:
        dcp.save({"flags": flags, "model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
    except dcp.CheckpointException as error:  # Every rank gets it, whichever of them failed.
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
        cause, _ = next(iter(error.failures.values()))
        raise SystemExit(f"cannot save {folder}: {cause}. Is the disk full? Any earlier checkpoint is kept.") from None
    if dist.get_rank() == 0:
        for older in set(checkpoints(out).values()) - {folder}:
            shutil.rmtree(older)


def checkpoints(out: Path) -> dict[int, Path]:
    """By step, complete or not."""
    return {int(step): folder for folder in out.glob("step-*") if (step := folder.name[5:]).isdecimal()}


def resume(out: Path, flags: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Loads the latest complete checkpoint, whatever mesh saved it, and returns its step."""
    complete = {step: folder for step, folder in checkpoints(out).items() if (folder / ".metadata").exists()}
    if not complete:
        return 0
    step, folder = max(complete.items())
    dcp.load({"flags": (saved := dict(flags))}, checkpoint_id=folder)
    for name, value in saved.items():
        if flags[name] != value:
            raise SystemExit(f"{folder} was trained with --{name.replace('_', '-')} {value}")
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    if dist.get_rank() == 0:
        print(f"Resuming from {folder}", flush=True)
    return step


def checked_mean(loss: torch.Tensor, norm: torch.Tensor, step: int) -> float:
    """The mean of the ranks' losses. All of them stop if it or the gradients' norm has diverged."""
    dist.all_reduce(loss)
    mean = loss.item() / dist.get_world_size()
    if not (mean < DIVERGED_LOSS and norm.isfinite()):
        raise SystemExit(f"training diverged at step {step}, with a loss of {mean:.3f}: try a lower --lr")
    return mean


def train(args: argparse.Namespace, device: torch.device) -> dict[int, float]:
    """Returns the loss of each step that it took."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    text, _ = read_text(args)
    flags = {name: getattr(args, name) for name in FIXED_FLAGS}
    flags["text"] = f"whose hash begins {hashlib.sha256(text.numpy().tobytes()).hexdigest()[:16]}"
    model: Any = build(args, device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = {}
    for step in range(resume(args.out, flags, model, optimizer) + 1, args.steps + 1):
        optimizer.param_groups[0]["lr"] = learning_rate(args, step)
        loss = torch.zeros((), device=device)
        # A step's batch is the same on any number of ranks.
        batches = draw_batch(text, args, step, device).chunk(ranks)[rank].chunk(args.micro_batches)
        for batch in batches:
            part = model(batch) / args.micro_batches
            part.backward()
            loss += part.detach()
        norm = moe_gate.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        load = moe_gate.update_selection_bias(model, BIAS_RATES[args.balancing])

        losses[step] = checked_mean(loss, norm, step)
        if step % args.save_every == 0 or step == args.steps:
            checked_mean(evaluate(model, [batches[0]]), norm, step)  # Before the new weights replace good ones.
            model.reshard()  # No backward pass follows to do it.
            save(args.out, flags, model, optimizer, step)
        if rank == 0:
            busiest = moe_gate.load_stats(load).max_over_mean.mean()
            print(f"step {step:5}: loss {losses[step]:.4f}, norm {norm:.3f}, max load {busiest:.2f}x mean", flush=True)
    return losses


def parse(argv: Sequence[str] | None, ranks: int) -> argparse.Namespace:
    parser = make_parser("Trains a small byte-level MoE language model across GPUs. Start it with torchrun.")
    parser.set_defaults(attention="dense", balancing="loss-free")
    flag = parser.add_argument
    flag("--expert-ranks", type=positive, help="ranks that divide the experts among them, if not as many as can")
    flag("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="to compute in; weights stay float32")
    flag("--selective", action="store_true", help="keep the dense GEMMs' and the exchange's results, for more memory")
    flag("--save-every", type=positive, default=50, help="steps between checkpoints")
    flag("--batch-size", type=positive, default=32, help="sequences in a step, over all ranks")
    flag("--micro-batches", type=positive, default=2, help="backward passes in a step")
    flag("--out", type=Path, default=Path("build/train-parallel"), help="for checkpoints; every rank must see it")
    args = parser.parse_args(argv)

    check_flags(parser, args)
    if not ranks:
        parser.error("start it with torchrun, such as: torchrun --nproc-per-node 2 examples/train_parallel.py")
    args.expert_ranks = args.expert_ranks or math.gcd(ranks, args.experts)
    if ranks % args.expert_ranks or args.experts % args.expert_ranks:
        parser.error(f"--expert-ranks {args.expert_ranks} must divide the {ranks} ranks and --experts {args.experts}")
    if args.batch_size % (ranks * args.micro_batches):
        parser.error(f"--batch-size {args.batch_size} must be a multiple of {ranks} ranks times --micro-batches")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out {args.out} cannot be made: {error.strerror}")
    return args


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv, int(os.environ.get("WORLD_SIZE", "0")))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
