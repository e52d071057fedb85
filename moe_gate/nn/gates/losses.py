"""The balance loss over other spans than one rank's batch."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from moe_gate import reference
from moe_gate.interop.torch_internals import outside_dispatch_modes
from moe_gate.nn.checks import check_group
from moe_gate.nn.documents import first_tokens
from moe_gate.nn.gates.accumulators import chosen_slots
from moe_gate.nn.gates.by_hand import unless_used
from moe_gate.ops.permute.verbs import check_slots
from moe_gate.routing import Routing
from moe_gate.rule import SCORES
from moe_gate.settings import check_choice


def global_balance_loss(routing: Routing, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """This rank's term of the balance loss over the tokens of a whole process group.

    The mean over ranks, of the value and of the gradient, is what one process would get from all the tokens,
    however unevenly they are spread. Every rank must call it: it all-reduces `[experts]` integers.

    Args:
        routing: Made with `stats=True`.
        group: By default all ranks, or this process alone if `torch.distributed` is not initialised.
    """
    check_slots(routing)
    check_group("group", group)
    if routing.counts is None or routing.shares is None:
        raise ValueError("global_balance_loss() needs a routing made with stats=True")
    # A selective checkpoint that saved this all-reduce would skip it later, and with it the write to `counts`.
    with nullcontext() if torch.compiler.is_compiling() else outside_dispatch_modes():
        counts = routing.counts.clone()
        ranks = sum_over_ranks(counts, group)
    slots = counts.sum().clamp_min(1).to(routing.shares.dtype)
    part = ranks * routing.counts.sum() / slots
    return unless_used(routing.shares, routing.num_experts * part * (counts / slots * routing.shares).sum())


def sequence_balance_loss(routing: Routing, score: str, documents: Tensor | None = None) -> Tensor:
    """The balance loss of each sequence by itself, averaged over the sequences that have real tokens.

    Args:
        routing: Made with `return_logits=True` from `[batch, length, hidden]` tokens.
        score: The score function that it was made with.
        documents: `[batch, length]` integers, for packed rows. Each run of real tokens with equal values is a
            sequence.
    """
    check_slots(routing)
    if routing.logits is None:
        raise ValueError("sequence_balance_loss() needs a routing made with return_logits=True")
    if routing.logits.ndim < 3:
        tokens = list(routing.logits.shape[:-1])
        raise ValueError(f"the tokens have shape {tokens}, but a per-sequence loss needs [batch, length]")
    check_choice("score", score, SCORES)

    chosen, experts = chosen_slots(routing), routing.num_experts  # [batch, length, K]
    real = chosen.any(-1)
    # Each token's sequence within its row. Room for one to a token spares the host a wait for their number.
    if documents is None:
        sequence, room = torch.zeros_like(real, dtype=torch.int64), 1
    else:
        sequence, room = first_tokens(documents, real), real.shape[-1]
    lengths = sequence.new_zeros(*real.shape[:-1], room).scatter_add(-1, sequence, real.long())
    places = (sequence.unsqueeze(-1) * experts + routing.indices).flatten(-2)
    counts = sequence.new_zeros(*real.shape[:-1], room * experts).scatter_add(-1, places, chosen.flatten(-2).long())
    counts = counts.unflatten(-1, (room, experts))

    shares = reference.log_scores(routing.logits, score).softmax(-1) * real.unsqueeze(-1)  # [batch, length, experts]
    fractions = counts.to(shares.dtype) / (counts.sum(-1) * lengths).clamp_min(1).unsqueeze(-1)  # Per real token.
    if documents is not None:
        fractions = fractions.gather(-2, sequence.unsqueeze(-1).expand_as(shares))
    return unless_used(routing.logits, experts * (fractions * shares).sum() / (lengths > 0).sum().clamp_min(1))


def sum_over_ranks(values: Tensor, group: "dist.ProcessGroup | None") -> int:
    """All-reduces `values` in place if there are ranks, and returns their number."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 1
    dist.all_reduce(values, group=group)
    return dist.get_world_size(group)
