"""Checks of the experts' arguments."""

import torch
from torch import Tensor

from moe_gate.formats import GROUP, format_of
from moe_gate.interop.torch_internals import assert_on_device
from moe_gate.low_rank import LowRank
from moe_gate.ops.checks import FLOATS, check_operand
from moe_gate.projection import Layout, Projection
from moe_gate.reference.experts import Activation
from moe_gate.routing import Routing
from moe_gate.settings import check_integer, check_type


def check_projection(names: tuple[str, str], projection: Projection, x: Tensor, *sizes: int | str) -> None:
    """`names` are the weight's and the bias's. Of the three `sizes`, a string names one that may be anything."""
    (name, bias_name), (weight, bias, scales, *_) = names, projection
    if scales is None:
        if isinstance(weight, Tensor) and format_of(weight.dtype):
            raise ValueError(f"{name} has dtype {weight.dtype}: pass quantised data as QuantizedWeight(data, scales)")
        check_operand(name, weight, (x.dtype,), x.device)
    else:
        check_operand(name, weight, (weight.dtype,), x.device)
        if weight.requires_grad or scales.requires_grad:
            raise ValueError(f"{name} is quantised and cannot be trained, but its data or its scales require gradients")
    shape = tuple(weight.shape) if scales is None else projection.layout[:3]
    fits = (got > 0 if isinstance(size, str) else got == size for got, size in zip(shape, sizes, strict=False))
    if len(shape) != 3 or not all(fits):
        raise ValueError(f"{name} has shape {list(shape)}, but must be [{', '.join(map(str, sizes))}]")
    if bias is not None:
        check_operand(bias_name, bias, (x.dtype,) if scales is None else (x.dtype, torch.float32), x.device, shape[:2])


def check_projections(
    up_name: str, up: Projection, down: Projection, x: Tensor, experts: int | str, activation: Activation
) -> tuple[Layout, Layout]:
    check_projection(("down_proj", "down_bias"), down, x, experts, x.shape[-1], "intermediate")
    experts, hidden, intermediate = down.layout[:3]
    check_projection((up_name, "up_bias"), up, x, experts, intermediate * (2 if activation.gated else 1), hidden)
    if up.scales is not None and intermediate % GROUP:
        raise ValueError(
            f"{up_name} is quantised, so the intermediate size {intermediate} must be a multiple of {GROUP}"
        )
    for name, each in ("up_lora", up), ("down_lora", down):
        if each.lora is not None:
            check_lora(name, each.lora, each.layout, x)
    return up.layout, down.layout


def check_lora(name: str, lora: LowRank, layout: Layout, x: Tensor) -> None:
    check_type(name, lora, LowRank, "a LowRank")
    experts, outputs, inputs = layout[:3]
    check_operand(f"{name}.a", lora.a, FLOATS, x.device, (experts, lora.rank, inputs))
    check_operand(f"{name}.b", lora.b, FLOATS, x.device, (experts, outputs, lora.rank))


def check_out(out: Tensor, x: Tensor, operands: tuple[Tensor | None, ...]) -> None:
    check_operand("out", out, (x.dtype,), x.device, x.shape)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (out, *operands)):
        raise ValueError("out cannot be given where gradients are needed: call under torch.no_grad(), or leave it out")


def count_rows(routing: Routing, max_kept: int | None) -> int | None:
    """How many rows to make, or None for one for each slot. A broken promise stops the device."""
    if max_kept is None:
        return None
    if not isinstance(max_kept, torch.SymInt):
        max_kept = check_integer("max_kept", max_kept, 0)
    if max_kept >= routing.indices.numel():
        return None
    if routing.kept is None:
        raise ValueError(f"max_kept={max_kept}, but routing.kept is None: all {routing.indices.numel()} slots are kept")
    within, message = routing.kept.sum() <= max_kept, "routing.kept is true for more slots than max_kept"
    if within.device.type in ("cuda", "meta") or torch.compiler.is_compiling():
        assert_on_device(within, message)
    elif not within:
        raise ValueError(message)
    return max_kept
