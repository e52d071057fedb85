"""What runs on the experts' rows, between `dispatch` and `combine`."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.reference.precision import working_dtype


def swiglu(gate_up: Tensor, offsets: Tensor) -> Tensor:
    """`silu(gate) * up` of each row's two halves, rounded once, and zero past the last offset."""
    kept = torch.arange(gate_up.shape[0], device=gate_up.device) < offsets[-1]
    gate, up = torch.where(kept.unsqueeze(-1), gate_up, 0).to(working_dtype(gate_up)).chunk(2, -1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`rows @ weight[e].T` for the rows of each expert `e`. It reads the offsets on the host."""
    result = rows.new_zeros(rows.shape[0], weight.shape[1])
    for span, matrix in zip(_spans(offsets), weight, strict=True):
        torch.mm(rows[span], matrix.T, out=result[span])
    return result


def outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    result = left.new_empty(offsets.shape[0], left.shape[1], right.shape[1])
    for span, matrix in zip(_spans(offsets), result, strict=True):
        torch.mm(left[span].T, right[span], out=matrix)
    return result


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(begin, end) for begin, end in itertools.pairwise([0, *offsets.tolist()])]
