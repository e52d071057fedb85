"""Allocates and launches the activation between the experts' two GEMMs, and its gradient."""

from typing import NamedTuple

from torch import Tensor

from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.structs import DTYPE_CODES, Int, Pointer, address, contiguous, last_offset


class SwigluArguments(NamedTuple):
    gate_up: Pointer
    d_hidden: Pointer
    end: Pointer
    result: Pointer
    rows: Int
    width: Int
    dtype: Int


KERNEL = Kernel("experts/swiglu.cuh", swiglu=(SwigluArguments,))


def swiglu(gate_up: Tensor, offsets: Tensor, d_hidden: Tensor | None = None) -> Tensor:
    """The activation of `[rows, 2 * width]`, or given the activation's gradient, that of `gate_up`."""
    rows, both = gate_up.shape
    result = gate_up.new_empty(rows, both // 2 if d_hidden is None else both)
    if rows:
        gate_up, d_hidden = gate_up.contiguous(), contiguous(d_hidden)
        arguments = SwigluArguments(
            gate_up=gate_up.data_ptr(),
            d_hidden=address(d_hidden),
            end=last_offset(offsets),
            result=result.data_ptr(),
            rows=rows,
            width=both // 2,
            dtype=DTYPE_CODES[gate_up.dtype],
        )
        KERNEL.launch("swiglu", gate_up.get_device(), arguments)
    return result
