"""Allocates and launches each token's weighted sum of its rows, and its gradients."""

from typing import NamedTuple

from torch import Tensor

from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.structs import DTYPE_CODES, Int, Pointer, address, contiguous, last_offset


class CombineArguments(NamedTuple):
    rows: Pointer
    weights: Pointer
    positions: Pointer
    end: Pointer
    y: Pointer
    tokens: Int
    top_k: Int
    width: Int
    dtype: Int
    weights_dtype: Int
    only_rows_are_new: Int = 0


class CombineBackwardArguments(NamedTuple):
    d_y: Pointer
    rows: Pointer
    weights: Pointer
    positions: Pointer
    end: Pointer
    d_rows: Pointer
    d_weights: Pointer
    tokens: Int
    top_k: Int
    width: Int
    row_count: Int
    dtype: Int
    weights_dtype: Int


KERNEL = Kernel("permute/combine.cuh", combine=(CombineArguments,), combine_backward=(CombineBackwardArguments,))


def forward(rows: Tensor, weights: Tensor | None, positions: Tensor, offsets: Tensor) -> Tensor:
    """Each token's sum of its rows, times their `weights` if there are any."""
    *batch, top_k = positions.shape
    slots, width = positions.numel(), rows.shape[1]
    y = rows.new_empty(*batch, width)
    if slots:
        rows, weights, positions = rows.contiguous(), contiguous(weights), positions.contiguous()
        KERNEL.launcher("combine", rows.get_device())(
            rows=rows.data_ptr(),
            weights=address(weights),
            positions=positions.data_ptr(),
            end=last_offset(offsets),
            y=y.data_ptr(),
            tokens=slots // top_k,
            top_k=top_k,
            width=width,
            dtype=DTYPE_CODES[rows.dtype],
            weights_dtype=0 if weights is None else DTYPE_CODES[weights.dtype],
            only_rows_are_new=False,
        )
    return y


def backward(d_y: Tensor, rows: Tensor, weights: Tensor, positions: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the rows and of the weights."""
    top_k, slots, (row_count, width) = positions.shape[-1], positions.numel(), rows.shape
    d_rows, d_weights = rows.new_empty(row_count, width), weights.new_empty(weights.shape)
    if slots:
        d_y, rows, weights, positions = (tensor.contiguous() for tensor in (d_y, rows, weights, positions))
        arguments = CombineBackwardArguments(
            d_y=d_y.data_ptr(),
            rows=rows.data_ptr(),
            weights=weights.data_ptr(),
            positions=positions.data_ptr(),
            end=last_offset(offsets),
            d_rows=d_rows.data_ptr(),
            d_weights=d_weights.data_ptr(),
            tokens=slots // top_k,
            top_k=top_k,
            width=width,
            row_count=row_count,
            dtype=DTYPE_CODES[rows.dtype],
            weights_dtype=DTYPE_CODES[weights.dtype],
        )
        KERNEL.launch("combine_backward", rows.get_device(), arguments)
    return d_rows, d_weights
