"""Allocates and launches the split of float32 into three bfloat16 terms, and the sum of their products."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.card import HALVES
from moe_gate.cuda.integers import round_up
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.router.call import Call
from moe_gate.cuda.router.options import TERMS
from moe_gate.cuda.structs import DTYPE_CODES, Int, Int64, Pointer, address, contiguous


class TermsArguments(NamedTuple):
    matrix: Pointer
    stride: Int64
    terms: Pointer
    rows: Int
    columns: Int
    pitch: Int
    marked: Int


class SumArguments(NamedTuple):
    x: Pointer
    x_stride: Int64
    weight: Pointer
    weight_stride: Int64
    mask: Pointer
    products: Pointer
    logits: Pointer
    tokens: Int
    hidden: Int
    experts: Int
    x_dtype: Int


KERNEL = Kernel("router/terms.cuh", terms=(TermsArguments,), sum_terms=(SumArguments,))


def may_serve(call: Call) -> bool:
    """Whether cuBLAS may need terms for such a call. For two float16 operands, that rests on a flag of PyTorch's."""
    return call.x_dtype in HALVES and call.weight_dtype is not None and {call.x_dtype, call.weight_dtype} != {HALVES[0]}


def split(matrix: Tensor, marked: bool) -> Tensor:
    """Float32 `[rows, columns]` as bfloat16 `[rows, 3, columns]`, the largest term first. Rows start on 16 bytes.

    Bits below 2**-133 fit no term. If `marked`, they leave a NaN for `sum_products` to find.
    """
    (rows, columns), matrix = matrix.shape, matrix.contiguous()
    terms = matrix.new_empty(rows, TERMS, pitch := round_up(columns, 8), dtype=torch.bfloat16)
    if rows:
        arguments = TermsArguments(
            matrix=matrix.data_ptr(),
            stride=columns,
            terms=terms.data_ptr(),
            rows=rows,
            columns=columns,
            pitch=pitch,
            marked=marked,
        )
        KERNEL.launch("terms", matrix.get_device(), arguments)
    return terms[..., :columns]


def sum_products(products: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    """The logits, from x's contiguous `[tokens, experts * 3]` products with the terms of the float32 weight."""
    (tokens, hidden), experts = x.shape, len(weight)
    logits = products.new_empty(tokens, experts)
    if tokens:
        x, weight, mask = x.contiguous(), weight.contiguous(), contiguous(mask)
        arguments = SumArguments(
            x=x.data_ptr(),
            x_stride=hidden,
            weight=weight.data_ptr(),
            weight_stride=hidden,
            mask=address(mask),
            products=products.data_ptr(),
            logits=logits.data_ptr(),
            tokens=tokens,
            hidden=hidden,
            experts=experts,
            x_dtype=DTYPE_CODES[x.dtype],
        )
        KERNEL.launch("sum_terms", x.get_device(), arguments)
    return logits
