"""The backward launches of `apply_experts` on Hopper. They read only the operands and what the forward pass saved."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.experts import gemm
from moe_gate.cuda.experts.layout import empty_gradient, is_transposed
from moe_gate.cuda.experts.linear import bias_gradient, gemm_like, multiply_backward
from moe_gate.cuda.experts.lora import Adapters
from moe_gate.cuda.experts.operands import (
    Factors,
    Operands,
    Saved,
    Settings,
    projections,
    token_fields,
    weighing_fields,
)
from moe_gate.cuda.experts.tiling import TILE_OUTPUTS, Epilogue
from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.permute import combine
from moe_gate.cuda.structs import address, aligned, contiguous
from moe_gate.projection import Layout


class Gradients(NamedTuple):
    """A value for each operand that can have a gradient: that gradient, or whether it is needed."""

    x: Any = None
    routing_weights: Any = None
    up_proj: Any = None
    down_proj: Any = None
    up_bias: Any = None
    down_bias: Any = None
    up_a: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None


def run(
    d_y: Tensor, operands: Operands, factors: Factors, saved: Saved, settings: Settings, needs: Gradients
) -> Gradients:
    """Only the gradients of `up_proj` and `up_a` read `operands.x`. A gradient that is not needed is None."""
    (up, down), (rows, width) = projections(operands, settings), saved.pre_activation.shape
    if not rows:
        return Gradients._make(
            None if each is None else each.zero_() for each in allocate(d_y, operands, factors, needs)
        )
    if (needs.up_proj and up.scales is not None) or (needs.down_proj and down.scales is not None):
        raise ValueError("a quantised weight cannot be trained, but its data requires gradients")
    experts, hidden, intermediate = down.layout[:3]
    d_y, weights, weigh_inputs = aligned(d_y), contiguous(operands.routing_weights), settings.weigh_inputs
    up_bias, down_bias = [None if each.bias is None else aligned(each.bias.to(d_y.dtype)) for each in (up, down)]
    is_sorted, slots = operands.offsets is not None, saved.order.numel()
    offsets = saved.offsets if operands.offsets is None else operands.offsets.contiguous()
    by_token, weighing = token_fields(operands, saved), weighing_fields(weights)
    x = aligned(operands.x) if needs.up_proj or needs.up_a else d_y
    gradients: dict[str, Tensor] = {}

    def new_rows(columns: int, wanted: bool) -> Any:
        return d_y.new_empty(rows, columns) if wanted else None

    def weight_gradient(name: str, by_row: Tensor, gathered: Tensor, transposed: bool) -> None:
        gradients[name] = empty_gradient(getattr(operands, name))
        gemm.launcher("weight_gradient", gemm_like(d_y, rows, Layout(experts, by_row.shape[1], hidden)))(
            activations=gathered.data_ptr(),
            weights=by_row.data_ptr(),
            result=gradients[name].data_ptr(),
            offsets=offsets.data_ptr(),
            transposed=transposed,
            **by_token,
        )

    adapters: Any = None
    if saved.narrow is not None:
        adapters = Adapters(factors, settings, d_y, offsets, by_token)
        narrow = adapters.split(aligned(saved.narrow))

    # All other gradients pass through the activation.
    needs_inner, step = sum(needs) > needs.down_bias + needs.down_b, {}
    if factors.down_a is not None:
        d_narrow, by_row = adapters.new_narrow("down"), narrow["down"] if needs.down_b else None
        if needs.down_b and weighing and not weigh_inputs:
            by_row = adapters.weigh("down", by_row, weighing)
        adapters.multiply("down_b", d_y, d_narrow if needs_inner else None, by_row)
        step = adapters.step("down_a", d_narrow)

    # One GEMM, whose epilogue gives all that depends on the activation.
    needs_up = needs.x or needs.up_proj or needs.up_a or needs.up_b
    d_pre = new_rows(width, needs_up or (needs.up_bias and not weigh_inputs))
    d_biased = new_rows(width, needs.up_bias and weigh_inputs)
    weighted = new_rows(intermediate, needs.down_proj or needs.down_a)
    d_weights = None
    if needs.routing_weights:
        d_weights = d_y.new_zeros(ceil_div(intermediate, TILE_OUTPUTS), *saved.positions.shape, dtype=torch.float32)
    if needs_inner:
        pre_activation = aligned(saved.pre_activation)
        multiply_backward(
            d_y,
            rows,
            offsets,
            down,
            Epilogue.GRADIENT,
            result=address(d_pre),
            slots=slots,
            activation=gemm.packed_activation(settings.activation),
            weigh_inputs=weigh_inputs,
            bias=address(up_bias),
            pre_activation=pre_activation.data_ptr(),
            down_bias=0 if weigh_inputs else address(down_bias),
            weighted=address(weighted),
            d_biased=address(d_biased),
            d_routing_weights=address(d_weights),
            **by_token,
            **weighing,
            **step,
        )

    # In the order that frees memory soonest.
    if needs.down_proj:
        weight_gradient("down_proj", weighted, d_y, transposed=not is_transposed(down.weight))
    if needs.down_a:
        adapters.multiply("down_a", weighted, None, d_narrow)
    del weighted
    step = {}
    if factors.up_a is not None and needs_up:
        d_narrow = adapters.new_narrow("up")
        product, by_row = d_narrow if needs.x or needs.up_a else None, narrow["up"] if needs.up_b else None
        adapters.multiply("up_b", d_pre, product, by_row)
        if needs.up_a:
            adapters.multiply("up_a", x, None, d_narrow)
        step = adapters.step("up_a", d_narrow)
    if needs.x:
        d_rows = new_rows(hidden, True)
        multiply_backward(d_pre, rows, offsets, up, result=d_rows.data_ptr(), **step)
        gradients["x"] = d_rows if is_sorted else combine.forward(d_rows, None, saved.positions, offsets)
        del d_rows
    if needs.up_proj:
        weight_gradient("up_proj", d_pre, x, transposed=is_transposed(up.weight))
    if needs.up_bias and up.bias is not None:
        gradients["up_bias"] = bias_gradient(d_biased if weigh_inputs else d_pre, offsets).to(up.bias.dtype)
    if needs.down_bias and down.bias is not None:
        fields = by_token if weigh_inputs else by_token | weighing
        gradients["down_bias"] = bias_gradient(d_y, offsets, rows, **fields).to(down.bias.dtype)
    if d_weights is not None and weights is not None:
        d_weights = d_weights.sum(0)
        gradients["routing_weights"] = d_weights if weights.dtype == torch.float32 else d_weights.to(weights.dtype)
    if adapters:
        gradients |= adapters.gradients()
    return Gradients(**gradients)


def allocate(d_y: Tensor, operands: Operands, factors: Factors, needs: Gradients) -> Gradients:
    """What `run` returns, unfilled."""

    def gradient(name: str) -> Tensor:
        if name in Factors._fields:
            return torch.empty_like(getattr(factors, name))
        like = d_y if name == "x" else getattr(operands, name)
        return empty_gradient(like) if name in ("up_proj", "down_proj") else like.new_empty(like.shape)

    return Gradients._make(
        gradient(name) if need else None for name, need in zip(Gradients._fields, needs, strict=True)
    )
