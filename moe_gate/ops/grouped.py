"""Each expert's linear layer on its own rows: our kernel for a few, `grouped_mm` for many, or else a loop."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate.cuda.call import HALVES
from moe_gate.cuda.few_rows import ROWS_PER_EXPERT
from moe_gate.cuda.permute import MAX_EXPERTS
from moe_gate.ops import permute_library as kernels

_MOST_GROUPS = 1023  # of grouped_mm's CUDA kernel


def grouped_linear(rows: Tensor, weight: Tensor, offsets: Tensor, backend: str = "torch") -> Tensor:
    """`rows @ weight[e].T` for the rows of each expert `e`, with `weight` as `[experts, out, in]`.

    Rows past the last offset are not read. **There the result and the gradient of `rows` hold any bits.**
    """
    if rows.dtype == weight.dtype and are_few(rows.shape[0], weight, backend):
        return kernels.few_rows_linear(rows, weight, offsets)
    rows = rows.contiguous()
    if grouped_mm_serves(rows, weight):
        result = F.grouped_mm(rows, weight.mT, offs=offsets.contiguous())
        if result.requires_grad and not is_compiling():  # Its backward refuses a broadcast gradient, such as a sum's.
            result.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
        return result
    return _looped_linear(rows, weight, offsets)


def are_few(rows: int, weight: Tensor, backend: str) -> bool:
    """Whether this many rows go to the kernel for a few. A compiled graph is not specialised to find out."""
    if backend == "torch" or not weight.is_cuda or type(weight) not in (Tensor, torch.nn.Parameter):
        return False
    experts = weight.shape[0]
    few = (rows > 0) & (rows <= ROWS_PER_EXPERT * experts) & (experts <= MAX_EXPERTS)
    if is_compiling():
        few = torch.fx.experimental.symbolic_shapes.statically_known_true(few)
    else:
        few = few and weight.storage_offset() % 8 == 0
    if not (few and weight.dtype in HALVES and _rows_start_on_16_bytes(weight)):
        return False
    return kernels.on_kernels(backend, weight.dtype, weight.device)


def grouped_mm_serves(rows: Tensor, weight: Tensor) -> bool:
    if rows.shape[0] == 0 or weight.shape[0] > _MOST_GROUPS or not (rows.is_cuda or rows.is_cpu):
        return False
    if is_compiling():
        if rows.dtype != torch.bfloat16:  # Its shape function knows no other.
            return False
    elif rows.dtype == torch.float64 or rows.storage_offset() % 8 or weight.storage_offset() % 8:
        return False
    return _rows_start_on_16_bytes(weight)


def _rows_start_on_16_bytes(weight: Tensor) -> bool:
    """Those of the operands, the result and their gradients, given that the arrays do."""
    step = 16 // weight.element_size()
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    return dense and weight.shape[1] % step == 0 and weight.shape[2] % step == 0


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(begin, end) for begin, end in itertools.pairwise([0, *offsets.tolist()])]


# Operators, because a compiler cannot trace a loop whose bounds are data. Each is the other's gradient.
@torch.library.custom_op("moe_gate::looped_linear", mutates_args=())
def _looped_linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    result = rows.new_zeros(rows.shape[0], weight.shape[1])
    for span, matrix in zip(_spans(offsets), weight, strict=True):
        torch.mm(rows[span], matrix.T, out=result[span])
    return result


@torch.library.custom_op("moe_gate::looped_outer", mutates_args=())
def _looped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    result = left.new_empty(offsets.shape[0], left.shape[1], right.shape[1])
    for span, matrix in zip(_spans(offsets), result, strict=True):
        torch.mm(left[span].T, right[span], out=matrix)
    return result


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _linear_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, offsets = ctx.saved_tensors
    d_rows = _looped_linear(grad, weight.mT, offsets) if ctx.needs_input_grad[0] else None
    return d_rows, _looped_outer(grad, rows, offsets) if ctx.needs_input_grad[1] else None, None


def _outer_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offsets = ctx.saved_tensors
    return _looped_linear(right, grad, offsets), _looped_linear(left, grad.mT, offsets), None


_looped_linear.register_fake(lambda rows, weight, _: rows.new_empty(rows.shape[0], weight.shape[1]))
_looped_outer.register_fake(lambda left, right, ends: left.new_empty(ends.shape[0], left.shape[1], right.shape[1]))
_looped_linear.register_autograd(_linear_gradient, setup_context=_save)
_looped_outer.register_autograd(_outer_gradient, setup_context=_save)
