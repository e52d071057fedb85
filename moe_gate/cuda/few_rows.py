"""Allocates and launches the kernels of `kernels/permute/few_rows.cuh`."""

import torch
from torch import Tensor

from moe_gate.cuda.binding import DTYPE_CODES
from moe_gate.cuda.permute import launch

# On average. The kernel makes a pass over an expert's weights for every 8 rows, so at 8 `grouped_mm` is the faster.
ROWS_PER_EXPERT = 4


def linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`rows @ weight[e].T` for the rows of each expert `e`."""
    (count, inputs), (experts, outputs, _) = rows.shape, weight.shape
    result, (weight, transposed) = rows.new_empty(count, outputs), readable(weight)
    rows, offsets = _aligned(rows), offsets.contiguous()
    launch(
        "few_rows", rows, rows.data_ptr(), weight.data_ptr(), offsets.data_ptr(), result.data_ptr(),
        count, experts, inputs, outputs, transposed, DTYPE_CODES[rows.dtype],
    )  # fmt: skip
    return result


def outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    (count, outputs), inputs, experts = left.shape, right.shape[1], offsets.shape[0]
    result = left.new_empty(experts, outputs, inputs)
    left, right, offsets = _aligned(left), _aligned(right), offsets.contiguous()
    launch(
        "few_rows_outer", left, right.data_ptr(), left.data_ptr(), offsets.data_ptr(), result.data_ptr(),
        count, experts, inputs, outputs, False, DTYPE_CODES[left.dtype],
    )  # fmt: skip
    return result


def readable(weight: Tensor) -> tuple[Tensor, bool]:
    """The weight, or a copy if the kernels cannot read it in place, and whether each expert's lies transposed."""
    if weight.is_contiguous() or not weight.mT.is_contiguous():
        return _aligned(weight), False
    return weight.clone() if weight.data_ptr() % 16 else weight, True


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()
