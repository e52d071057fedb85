"""The static facts of a routing call, and the tensors that it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.rule import Rule

HALVES = (torch.bfloat16, torch.float16)

# logits, counts, shares, balance loss, z-loss, picked
Extras = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
# weights, indices, and those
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


def allocate_extras(call: Call, weights: Tensor) -> Extras:
    experts = call.rule.experts
    logits = weights.new_empty(*weights.shape[:-1], experts) if call.logits else None
    picked = torch.empty_like(weights) if call.picked else None
    if not call.stats:
        return logits, None, None, None, None, picked
    counts, shares = weights.new_empty(experts, dtype=torch.int64), weights.new_empty(experts)
    return logits, counts, shares, weights.new_empty(()), weights.new_empty(()), picked
