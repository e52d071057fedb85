"""One linear layer of the experts, as the operators and the kernels take it."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate import formats
from moe_gate.low_rank import LowRank
from moe_gate.quantized import QuantizedWeight, stated_halves

Weight = Tensor | QuantizedWeight


class Layout(NamedTuple):
    """What the choice of kernels needs to know of a projection."""

    experts: int
    outputs: int
    inputs: int
    format: str | None = None
    """None if the weights are not quantised."""
    scales_dtype: torch.dtype | None = None


class Projection(NamedTuple):
    weight: Tensor
    """`[experts, outputs, inputs]`, or the data of a `QuantizedWeight`."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    halves: bool = False
    lora: LowRank | None = None

    @property
    def layout(self) -> Layout:
        return layout_of(self.weight, self.scales)


def layout_of(weight: Tensor, scales: Tensor | None) -> Layout:
    if scales is None:
        return Layout(*weight.shape)
    return Layout(*formats.weight_shape(weight), formats.format_of(weight.dtype), scales.dtype)


def as_projection(
    weight: Weight, bias: Tensor | None = None, stacks_halves: bool | None = False, lora: LowRank | None = None
) -> Projection:
    """`stacks_halves` says whether the outputs are the gate's and then the up matrix's. None is for unknown."""
    if not isinstance(weight, QuantizedWeight):
        return Projection(weight, bias, None, False, lora)
    halves = stacks_halves if weight.halves is None else weight.halves
    return Projection(weight.data, bias, weight.scales, stated_halves(weight) if halves is None else halves, lora)
