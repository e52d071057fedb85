"""The experts' steps on sorted rows. Rows past the last offset may hold any bits, as may their gradients."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate import formats
from moe_gate.operators import is_capturing
from moe_gate.reference.experts.activation import NAMED
from moe_gate.reference.precision import working_dtype


def swiglu(gate_up: Tensor, offsets: Tensor) -> Tensor:
    """`silu(gate) * up` of each row's two halves, rounded once, and zero past the last offset."""
    return NAMED["swiglu"](zero_tail(gate_up, offsets))


def zero_tail(rows: Tensor, offsets: Tensor) -> Tensor:
    """The rows, with zeros past the last offset. Their gradient is zero there too."""
    return torch.where(torch.arange(rows.shape[0], device=rows.device).unsqueeze(-1) < offsets[-1], rows, 0)


def add_bias(rows: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row plus its expert's bias, and zero past the last offset."""
    if bias is None:
        return rows
    owners, kept = _owners(rows, offsets)
    # Widened, so that its gradient is summed in float32 however many rows an expert has.
    return torch.where(kept, rows + F.embedding(owners, bias.to(working_dtype(bias))).to(rows.dtype), 0)


def linear(rows: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight[e].T` for the rows of each expert `e`. It reads the offsets on the host.

    A CUDA graph cannot do that. There each row gets a copy of its matrix, as in transformers' `batched_mm`.
    """
    if is_capturing(rows):
        owners, kept = _owners(rows, offsets)
        return torch.where(kept, torch.bmm(weight[owners], rows.unsqueeze(-1)).squeeze(-1), 0)
    result = rows.new_zeros(rows.shape[0], weight.shape[1])
    for span, matrix in zip(_spans(offsets), weight, strict=True):
        torch.mm(rows[span], matrix.T, out=result[span])
    return result


def quantized_linear(
    rows: Tensor, offsets: Tensor, data: Tensor, scales: Tensor, halves: bool, backward: bool
) -> Tensor:
    """`rows @ weight[e].T`, or with `backward`, `rows @ weight[e]`. It expands one expert at a time.

    fp8 rounds the rows in the forward pass, and there multiplies by code times scale, which is not rounded.
    """
    rounds = data.dtype == torch.float8_e4m3fn and not backward
    dtype, (_, outputs, inputs) = working_dtype(rows) if rounds else rows.dtype, formats.weight_shape(data)
    wide = working_dtype(rows) if rows.is_cpu else dtype  # A CPU's bfloat16 GEMM may take subnormals for zeros.

    def multiply(rows: Tensor, expert: int) -> Tensor:
        matrix = formats.dequantize(data[expert], scales[expert], halves, dtype)
        with torch.autocast(rows.device.type, enabled=False):
            rows = formats.round_activations(rows) if rounds else rows
            return rows.to(wide) @ (matrix if backward else matrix.T).to(wide)

    result = rows.new_zeros(rows.shape[0], inputs if backward else outputs)
    if is_capturing(rows):  # The host cannot read the offsets, so every expert takes every row.
        owners, kept = _owners(rows, offsets)
        for expert in range(len(data)):
            result = torch.where(kept & (owners == expert).unsqueeze(-1), multiply(rows, expert).to(rows.dtype), result)
        return result
    for expert, span in enumerate(_spans(offsets)):
        if span.start < span.stop:
            result[span] = multiply(rows[span], expert)
    return result


def weight_gradient(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    if is_capturing(left):
        owners, kept = _owners(left, offsets)
        own = (owners == torch.arange(len(offsets), device=left.device).unsqueeze(-1)).unsqueeze(-1) & kept
        return torch.bmm(torch.where(own, left, 0).mT, torch.where(own, right, 0))
    result = left.new_empty(offsets.shape[0], left.shape[1], right.shape[1])
    for span, matrix in zip(_spans(offsets), result, strict=True):
        torch.mm(left[span].T, right[span], out=matrix)
    return result


def _owners(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's expert, and as a column, whether it has one. If not, it gets the last."""
    owners = torch.searchsorted(offsets.contiguous(), torch.arange(rows.shape[0], device=rows.device), right=True)
    return owners.clamp(max=offsets.shape[0] - 1), (owners < offsets.shape[0]).unsqueeze(-1)


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(begin, end) for begin, end in itertools.pairwise([0, *offsets.tolist()])]
