"""Each expert's linear layer on PyTorch's GEMMs: one `grouped_mm` where that serves, and else a loop."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate.interop.torch_internals import assume_constant_result
from moe_gate.operators import is_capturing
from moe_gate.ops.experts.operators import looped_linear, looped_quantized_linear
from moe_gate.projection import Layout, Projection
from moe_gate.reference.experts import add_bias, zero_tail

_MOST_GROUPS = 1023  # of grouped_mm's CUDA kernel


def torch_linear(rows: Tensor, offsets: Tensor, projection: Projection, zeroes_tail: bool) -> Tensor:
    """Without `zeroes_tail`, the result and the gradient of `rows` may hold any bits past the last offset."""
    weight, bias, scales, halves, _ = projection
    rows = rows.contiguous()
    if scales is not None:
        result = looped_quantized_linear(rows, offsets, weight, scales, halves, False)
    elif not _grouped_mm_serves(rows, weight):
        result = looped_linear(rows, offsets, weight)
    else:
        rows = zero_tail(rows, offsets) if zeroes_tail and rows.requires_grad else rows
        result = F.grouped_mm(rows, weight.mT, offs=offsets.contiguous())
        if result.requires_grad and not is_compiling():  # Its backward refuses a broadcast gradient, such as a sum's.
            result.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
        result = zero_tail(result, offsets) if zeroes_tail and bias is None else result
    return add_bias(result, bias, offsets)


@assume_constant_result
def has_native_grouped_mm(dtype: torch.dtype, device: torch.device) -> bool:
    """If not, `grouped_mm` is a loop that reads the offsets on the host."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def grouped_mm_takes(layout: Layout, dtype: torch.dtype) -> bool:
    """The rows of the operands, of the result and of their gradients must all start on 16 bytes."""
    step = 16 // dtype.itemsize
    return not layout.format and layout.experts <= _MOST_GROUPS and layout.outputs % step == layout.inputs % step == 0


def _grouped_mm_serves(rows: Tensor, weight: Tensor) -> bool:
    if rows.shape[0] == 0 or not (rows.is_cuda or rows.is_cpu):
        return False
    waits = rows.is_cuda and not has_native_grouped_mm(rows.dtype, rows.device)
    if is_compiling():  # Its shape function knows only bfloat16, and a compiled graph may be captured later.
        if rows.dtype != torch.bfloat16 or waits:
            return False
    elif (
        rows.dtype == torch.float64
        or rows.storage_offset() % 8
        or weight.storage_offset() % 8
        or (waits and is_capturing(rows))
    ):
        return False
    return (weight.is_contiguous() or weight.mT.is_contiguous()) and grouped_mm_takes(
        Layout(*weight.shape), weight.dtype
    )
