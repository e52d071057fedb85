"""What the fused layer of experts takes, and what it saves for the backward pass."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.experts.linear import readable_projection
from moe_gate.cuda.integers import round_up
from moe_gate.cuda.structs import DTYPE_CODES, aligned, contiguous
from moe_gate.projection import Projection

RANK_STEP = 16


class Operands(NamedTuple):
    """Those that can have a gradient come first."""

    x: Tensor
    routing_weights: Tensor | None
    up_proj: Tensor
    down_proj: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    up_scales: Tensor | None
    down_scales: Tensor | None
    indices: Tensor | None
    kept: Tensor | None
    expert_map: Tensor | None
    offsets: Tensor | None


class Factors(NamedTuple):
    """Of the adapters, in any strides."""

    up_a: Tensor | None = None
    up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None


class Settings(NamedTuple):
    rows: int
    """Room for the kept slots at least."""
    activation: str
    weigh_inputs: bool
    up_halves: bool
    down_halves: bool
    up_scale: float = 1.0
    down_scale: float = 1.0


class Saved(NamedTuple):
    """What the backward pass reads besides the operands. The sort's results are empty if the rows came sorted."""

    pre_activation: Tensor
    positions: Tensor
    offsets: Tensor
    order: Tensor
    narrow: Tensor | None
    """Each row times an adapter's `a`: first all of the up projection's, and then all of the down projection's."""


def allocate_saved(operands: Operands, factors: Factors, settings: Settings, save: bool) -> Saved:
    x, indices, (experts, width, *_) = operands.x, operands.indices, operands.up_proj.shape
    rows, ranks = settings.rows if save else 0, narrow_width(factors)
    slots, experts = (indices.shape, experts) if save and indices is not None else ((0,), 0)
    positions = x.new_empty(*slots, dtype=torch.int32)
    offsets, order = positions.new_empty(experts), positions.new_empty(positions.numel())
    return Saved(x.new_empty(rows, width), positions, offsets, order, x.new_empty(rows * ranks) if ranks else None)


def padded_rank(rank: int) -> int:
    return round_up(rank, RANK_STEP)


def narrow_width(factors: Factors) -> int:
    up, _, down, _ = factors
    return (0 if up is None else padded_rank(up.shape[1])) + (0 if down is None else padded_rank(down.shape[1]))


def token_fields(operands: Operands, saved: Saved) -> dict[str, int]:
    """The kernels' arguments that lead from a row to its token. There are none if the rows came sorted."""
    return {"order": saved.order.data_ptr(), "top_k": saved.positions.shape[-1]} if operands.offsets is None else {}


def weighing_fields(weights: Tensor | None) -> dict[str, int]:
    """The kernels' arguments for contiguous routing weights."""
    return (
        {} if weights is None else {"routing_weights": weights.data_ptr(), "routing_dtype": DTYPE_CODES[weights.dtype]}
    )


def projections(operands: Operands, settings: Settings) -> tuple[Projection, Projection]:
    return (
        Projection(operands.up_proj, operands.up_bias, operands.up_scales, settings.up_halves),
        Projection(operands.down_proj, operands.down_bias, operands.down_scales, settings.down_halves),
    )


def readable_operands(operands: Operands, settings: Settings) -> Operands:
    """With copies of the tensors that the kernels cannot read in place."""
    up, down = map(readable_projection, projections(operands, settings))
    return Operands(
        x=aligned(operands.x),
        routing_weights=contiguous(operands.routing_weights),
        up_proj=up.weight,
        down_proj=down.weight,
        up_bias=up.bias,
        down_bias=down.bias,
        up_scales=up.scales,
        down_scales=down.scales,
        indices=contiguous(operands.indices),
        kept=contiguous(operands.kept),
        expert_map=contiguous(operands.expert_map),
        offsets=contiguous(operands.offsets),
    )


def is_readable(operands: Operands, settings: Settings) -> bool:
    return all(map(operator.is_, readable_operands(operands, settings), operands))
