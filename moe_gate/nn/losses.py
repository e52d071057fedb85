"""The balance loss over other spans than one rank's batch."""

import torch
import torch.distributed as dist
from torch import Tensor

from moe_gate import reference
from moe_gate.nn.accumulators import chosen_slots
from moe_gate.routing import Routing
from moe_gate.rule import SCORES


def global_balance_loss(routing: Routing, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """This rank's term of the balance loss over the tokens of a whole process group.

    The mean over ranks, of the value and of the gradient, is what one process would get from all the tokens,
    however unevenly they are spread. Every rank must call it: it all-reduces `[experts]` integers.

    Args:
        routing: Made with `stats=True`.
        group: By default all ranks, or this process alone if `torch.distributed` is not initialised.
    """
    if routing.counts is None or routing.shares is None:
        raise ValueError("global_balance_loss() needs a routing made with stats=True")
    counts = routing.counts.clone()
    ranks = sum_over_ranks(counts, group)
    slots = counts.sum().clamp_min(1).to(routing.shares.dtype)
    part = ranks * routing.counts.sum() / slots
    return routing.num_experts * part * (counts / slots * routing.shares).sum()


def sequence_balance_loss(routing: Routing, score: str) -> Tensor:
    """The balance loss of each sequence by itself, averaged over the sequences that have real tokens.

    Args:
        routing: Made with `return_logits=True` from `[batch, length, hidden]` tokens.
        score: The score function that it was made with.
    """
    if routing.logits is None:
        raise ValueError("sequence_balance_loss() needs a routing made with return_logits=True")
    if routing.logits.ndim < 3:
        tokens = list(routing.logits.shape[:-1])
        raise ValueError(f"the tokens have shape {tokens}, but a per-sequence loss needs [batch, length]")
    if score not in SCORES:
        raise ValueError(f"score={score!r} must be one of {SCORES}")

    chosen = chosen_slots(routing)  # [batch, length, K]
    real = chosen.any(-1, keepdim=True)
    lengths = real.sum(-2)  # [batch, 1]
    shares = (reference.log_scores(routing.logits, score).softmax(-1) * real).sum(-2) / lengths.clamp_min(1)
    counts = torch.zeros_like(shares, dtype=torch.int64)  # [batch, experts]
    counts = counts.scatter_add(-1, routing.indices.flatten(-2).long(), chosen.flatten(-2).long())
    fractions = counts.to(shares.dtype) / counts.sum(-1, keepdim=True).clamp_min(1)
    return routing.num_experts * (fractions * shares).sum() / (lengths > 0).sum().clamp_min(1)


def sum_over_ranks(values: Tensor, group: "dist.ProcessGroup | None") -> int:
    """All-reduces `values` in place if there are ranks, and returns their number."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 1
    dist.all_reduce(values, group=group)
    return dist.get_world_size(group)
