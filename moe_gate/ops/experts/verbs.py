"""`swiglu_experts`: what runs between `dispatch` and `combine`."""

import torch
from torch import Tensor

from moe_gate.cuda.experts import obstacle
from moe_gate.ops.autocast import autocast
from moe_gate.ops.backend import on_kernels
from moe_gate.ops.checks import check_operand, check_rows
from moe_gate.ops.experts import operators
from moe_gate.ops.experts.grouped import grouped_linear
from moe_gate.reference import experts as reference


def swiglu_experts(
    rows: Tensor, offsets: Tensor, gate_up_proj: Tensor, down_proj: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Runs each expert's `down(silu(gate(row)) * up(row))` on its rows. Autocast casts the operands.

    Rows past the last offset are not read. There the result and the gradient of `rows` hold any bits, which
    `combine` and `dispatch` ignore.

    Args:
        rows: `[rows, hidden]`, sorted by expert.
        offsets: `[experts]`, int32: where each expert's rows end.
        gate_up_proj: `[experts, 2 * intermediate, hidden]`: the gate's weight, and below it the up projection's.
        down_proj: `[experts, hidden, intermediate]`.
        backend: For the activation, and for the products of a few rows, as in `dispatch`.
    """
    rows, gate_up_proj, down_proj = autocast(rows), autocast(gate_up_proj), autocast(down_proj)
    device = _check(rows, offsets, gate_up_proj, down_proj)
    swiglu = operators.swiglu if on_kernels(backend, obstacle, rows.dtype, device) else reference.swiglu
    hidden = swiglu(grouped_linear(rows, gate_up_proj, offsets, backend), offsets)
    return grouped_linear(hidden, down_proj, offsets, backend)


def _check(rows: Tensor, offsets: Tensor, gate_up_proj: Tensor, down_proj: Tensor) -> torch.device:
    device = check_rows("rows", rows)
    check_operand("offsets", offsets, (torch.int32,), device)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets has shape {list(offsets.shape)}, but must be [experts]")
    check_projections(offsets.shape[0], rows, gate_up_proj, down_proj)
    return device


def check_projections(experts: int, x: Tensor, gate_up_proj: Tensor, down_proj: Tensor) -> None:
    check_operand("gate_up_proj", gate_up_proj, (x.dtype,), x.device)
    check_operand("down_proj", down_proj, (x.dtype,), x.device)
    hidden, down = x.shape[-1], down_proj.shape
    if len(down) != 3 or down[:2] != (experts, hidden) or down[2] == 0:
        raise ValueError(f"down_proj has shape {list(down)}, but must be [{experts}, {hidden}, intermediate]")
    if gate_up_proj.shape != (experts, 2 * down[2], hidden):
        raise ValueError(
            f"gate_up_proj has shape {list(gate_up_proj.shape)}, but must be {[experts, 2 * down[2], hidden]}"
        )
