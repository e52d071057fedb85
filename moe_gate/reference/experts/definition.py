"""The experts' steps on sorted rows. Rows past the last offset may hold any bits, as may their gradients."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.reference.experts.activation import NAMED
from moe_gate.reference.precision import working_dtype


def swiglu(gate_up: Tensor, offsets: Tensor) -> Tensor:
    """`silu(gate) * up` of each row's two halves, rounded once, and zero past the last offset."""
    kept = torch.arange(gate_up.shape[0], device=gate_up.device) < offsets[-1]
    return NAMED["swiglu"](torch.where(kept.unsqueeze(-1), gate_up, 0))


def add_bias(rows: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row plus its expert's bias, and zero past the last offset."""
    if bias is None:
        return rows
    owners, kept = _owners(rows, offsets)
    # Widened, so that its gradient is summed in float32 however many rows an expert has.
    return torch.where(kept, rows + F.embedding(owners, bias.to(working_dtype(bias))).to(bias.dtype), 0)


def linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`rows @ weight[e].T` for the rows of each expert `e`. It reads the offsets on the host.

    A CUDA graph cannot do that. There each row gets a copy of its matrix, as in transformers' `batched_mm`.
    """
    if is_capturing(rows):
        return torch.bmm(weight[_owners(rows, offsets)[0]], rows.unsqueeze(-1)).squeeze(-1)
    result = rows.new_zeros(rows.shape[0], weight.shape[1])
    for span, matrix in zip(_spans(offsets), weight, strict=True):
        torch.mm(rows[span], matrix.T, out=result[span])
    return result


def outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    if is_capturing(left):
        owners, kept = _owners(left, offsets)
        own = (owners == torch.arange(len(offsets), device=left.device).unsqueeze(-1)).unsqueeze(-1) & kept
        return torch.bmm(torch.where(own, left, 0).mT, torch.where(own, right, 0))
    result = left.new_empty(offsets.shape[0], left.shape[1], right.shape[1])
    for span, matrix in zip(_spans(offsets), result, strict=True):
        torch.mm(left[span].T, right[span], out=matrix)
    return result


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _owners(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's expert, and as a column, whether it has one. If not, it gets the last."""
    owners = torch.searchsorted(offsets.contiguous(), torch.arange(rows.shape[0], device=rows.device), right=True)
    return owners.clamp(max=offsets.shape[0] - 1), (owners < offsets.shape[0]).unsqueeze(-1)


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(begin, end) for begin, end in itertools.pairwise([0, *offsets.tolist()])]
