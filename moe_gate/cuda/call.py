"""The static facts of a routing call, and the tensors that it returns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.rule import Rule

HALVES = (torch.bfloat16, torch.float16)

# weights, indices, logits, counts, shares, balance loss, z-loss, picked
Outputs = tuple[
    Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]


class Call(NamedTuple):
    rule: Rule
    x_dtype: torch.dtype
    weight_dtype: torch.dtype | None
    """None when `x` holds logits."""
    width: int
    """The last dimension of `x`."""
    device: torch.device
    bias: bool
    selection_bias: bool
    index_dtype: torch.dtype
    batch_invariant: bool
    logits: bool
    stats: bool
    picked: bool = False
    """Return the chosen experts' logits, which is all that a renormalised rule's gradient needs."""


def operand_dtype(x: torch.dtype, weight: torch.dtype | None) -> torch.dtype:
    """The dtype that holds both operands exactly. Given logits count as float32: neither has a fused GEMM."""
    return torch.promote_types(x, torch.float32 if weight is None else weight)


def allocate(call: Call, batch: Sequence[int]) -> Outputs:
    experts, device, float32 = call.rule.experts, call.device, torch.float32
    slots = (*batch, call.rule.top_k)
    weights = torch.empty(slots, dtype=float32, device=device)
    indices = torch.empty(slots, dtype=call.index_dtype, device=device)
    logits = torch.empty((*batch, experts), dtype=float32, device=device) if call.logits else None
    picked = torch.empty_like(weights) if call.picked else None
    if not call.stats:
        return weights, indices, logits, None, None, None, None, picked
    counts = torch.empty(experts, dtype=torch.int64, device=device)
    shares, balance, z = weights.new_empty(experts), weights.new_empty(()), weights.new_empty(())
    return weights, indices, logits, counts, shares, balance, z, picked
