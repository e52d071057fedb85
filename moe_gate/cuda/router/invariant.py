"""Allocates and launches the GEMM that gives a row the same bits in any batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.cuda.card import HALVES
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.router.call import Call
from moe_gate.cuda.structs import DTYPE_CODES, Int, Pointer, aligned


class InvariantArguments(NamedTuple):
    left: Pointer
    right: Pointer
    product: Pointer
    rows: Int
    columns: Int
    depth: Int
    dtype: Int


KERNEL = Kernel("router/invariant.cuh", invariant=(InvariantArguments,))


def may_serve(call: Call) -> bool:
    return call.batch_invariant and call.x_dtype in HALVES and call.weight_dtype is not None


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` in float32, for matrices of one 16-bit dtype."""
    result = left.new_empty(len(left), len(right), dtype=torch.float32)
    if len(left):
        padding = -left.shape[1] % 8
        left, right = (aligned(F.pad(each, (0, padding)) if padding else each) for each in (left, right))
        arguments = InvariantArguments(
            left=left.data_ptr(),
            right=right.data_ptr(),
            product=result.data_ptr(),
            rows=len(left),
            columns=len(right),
            depth=left.shape[1],
            dtype=DTYPE_CODES[left.dtype],
        )
        KERNEL.launch("invariant", left.get_device(), arguments)
    return result
