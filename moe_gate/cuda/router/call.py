"""The static facts of a routing call, and the tensors that it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.router.options import Problem
from moe_gate.presets import Preset
from moe_gate.rule import HISTOGRAM_BINS, Rule

_Extra = Tensor | None
# logits, counts, shares, balance loss, z-loss, picked, histogram
Extras = tuple[_Extra, _Extra, _Extra, _Extra, _Extra, _Extra, _Extra]
# weights, indices, and those
Outputs = tuple[Tensor, Tensor, _Extra, _Extra, _Extra, _Extra, _Extra, _Extra, _Extra]


class Call(NamedTuple):
    rule: Rule
    x_dtype: torch.dtype
    weight_dtype: torch.dtype | None
    """None when `x` holds logits."""
    width: int
    """The last dimension of `x`."""
    device: torch.device
    bias: bool = False
    selection_bias: bool = False
    index_dtype: torch.dtype = torch.int64
    batch_invariant: bool = False
    logits: bool = False
    stats: bool = False
    picked: bool = False
    """Return the chosen experts' logits, which is all that a renormalised rule's gradient needs."""
    weights_dtype: torch.dtype = torch.float32
    logits_dtype: torch.dtype = torch.float32
    histogram: bool = False
    """Return quantile balancing's histogram. Such calls have builds of their own, and cannot replay."""

    @property
    def float32_weight(self) -> bool:
        """Whether the tensor cores get the weight as three bfloat16 terms."""
        return self.x_dtype == torch.bfloat16 and self.weight_dtype == torch.float32

    @classmethod
    def of_preset(
        cls, gate: Preset, dtype: torch.dtype, device: torch.device, weight_dtype: torch.dtype | None = None
    ) -> "Call":
        return cls(gate.rule, dtype, weight_dtype or dtype, gate.hidden_size, device, gate.bias, gate.selection_bias)

    def problem(self, tokens: int, replay: bool = False) -> Problem:
        return Problem(self.rule, tokens, self.width, self.batch_invariant, replay, self.float32_weight)


def operand_dtype(x: torch.dtype, weight: torch.dtype | None) -> torch.dtype:
    """The dtype that holds both operands exactly. Given logits count as float32: neither has a fused GEMM."""
    return torch.promote_types(x, torch.float32 if weight is None else weight)


def allocate_extras(call: Call, ids: Tensor) -> Extras:
    experts, new, wide = call.rule.experts, ids.new_empty, torch.float32
    logits = new((*ids.shape[:-1], experts), dtype=call.logits_dtype) if call.logits else None
    picked = new(ids.shape, dtype=wide) if call.picked else None
    histogram = ids.new_zeros((experts, HISTOGRAM_BINS), dtype=torch.int32) if call.histogram else None
    if not call.stats:
        return logits, None, None, None, None, picked, histogram
    counts, shares = new(experts, dtype=torch.int64), new(experts, dtype=wide)
    return logits, counts, shares, new((), dtype=wide), new((), dtype=wide), picked, histogram
