"""Dispatch, SwiGLU experts and combine on a few tokens, where the host's time rivals the GPU's.

All that lies between the steps shares one allocation, `steps`, and is passed on as bare addresses.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.experts import few_rows, swiglu
from moe_gate.cuda.experts.layout import readable
from moe_gate.cuda.permute import combine, dispatch, sort
from moe_gate.cuda.structs import DTYPE_CODES, address, contiguous, pack

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


class _Steps(NamedTuple):
    """Where each array starts."""

    rows: int
    gate_up: int
    activation: int
    results: int
    positions: int
    offsets: int
    counts: int
    end: int

    def at(self, memory: Tensor) -> "_Steps":
        return _Steps(*map(memory.data_ptr().__add__, self))


class _Projection(NamedTuple):
    weights: int
    inputs: int
    outputs: int
    transposed: bool

    def reversed(self) -> "_Projection":
        return _Projection(self.weights, self.outputs, self.inputs, not self.transposed)


def forward(
    x: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the steps that led to it, which the backward pass reads."""
    y, memory = allocate(x, weights, gate_up_proj, down_proj)
    x, weights, indices, kept = x.contiguous(), weights.contiguous(), indices.contiguous(), contiguous(kept)
    layer = _Layer(weights, gate_up_proj, down_proj, memory)
    steps = layer.steps
    layer.dispatch(x, indices, kept)
    layer.product(layer.gate_up, steps.rows, steps.gate_up)
    layer.swiglu(0, steps.activation)
    layer.product(layer.down, steps.activation, steps.results)
    layer.combine(steps.results, weights, y)
    return y, memory


def backward(
    d_y: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, memory: Tensor, *needs: bool
) -> Gradients:
    """Of x, the weights and the two projections. `needs` are for x and the projections: the unneeded are empty."""
    d_y, weights, d_memory = d_y.contiguous(), weights.contiguous(), torch.empty_like(memory)
    layer = _Layer(weights, gate_up_proj, down_proj, memory)
    d_x, d_weights, d_gate_up, d_down = gradients = allocate_gradients(d_y, weights, *layer.tensors, memory, *needs)
    steps, d, (need_x, need_gate_up, need_down) = layer.steps, layer.layout.at(d_memory), needs
    layer.combine_backward(d_y, weights, d.results, d_weights)
    layer.product(layer.down.reversed(), d.results, d.activation)
    if need_down:
        layer.outer(layer.down, steps.activation, d.results, d_down)
    layer.swiglu(d.activation, d.gate_up)
    if need_gate_up:
        layer.outer(layer.gate_up, steps.rows, d.gate_up, d_gate_up)
    if need_x:
        layer.product(layer.gate_up.reversed(), d.gate_up, d.rows)
        layer.combine(d.rows, None, d_x)
    return gradients


def allocate(x: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    size = _layout(int(weights.numel()), *map(int, down_proj.shape)).end
    return x.new_empty(x.shape), x.new_empty(size, dtype=torch.uint8)


def allocate_gradients(
    d_y: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, _: Tensor, *needs: bool
) -> Gradients:
    need_x, need_gate_up, need_down = needs
    return (
        d_y.new_empty(d_y.shape if need_x else 0),
        weights.new_empty(weights.shape),
        torch.empty_like(gate_up_proj) if need_gate_up else d_y.new_empty(0),
        torch.empty_like(down_proj) if need_down else d_y.new_empty(0),
    )


@functools.lru_cache(maxsize=1024)
def _layout(slots: int, experts: int, hidden: int, intermediate: int) -> _Steps:
    halves = [2 * slots * width for width in (hidden, 2 * intermediate, intermediate, hidden)]
    ints = [4 * count for count in (slots, experts, sort.count_ctas(slots, experts) * (experts + 1))]
    return _Steps(*itertools.accumulate([0, *halves, *ints]))


class _Layer:
    """The launches of one call."""

    def __init__(self, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor, memory: Tensor) -> None:
        self.experts, self.hidden, self.intermediate = down_proj.shape
        self.slots, self.top_k = weights.numel(), weights.shape[-1]
        self.device, self.dtype = memory.get_device(), DTYPE_CODES[down_proj.dtype]
        (up, up_transposed), (down, down_transposed) = readable(gate_up_proj), readable(down_proj)
        self.tensors = up, down
        self.gate_up = _Projection(up.data_ptr(), self.hidden, 2 * self.intermediate, up_transposed)
        self.down = _Projection(down.data_ptr(), self.intermediate, self.hidden, down_transposed)
        self.layout = _layout(self.slots, self.experts, self.hidden, self.intermediate)
        self.steps = self.layout.at(memory)
        self.last_offset = self.steps.offsets + 4 * (self.experts - 1)

    def dispatch(self, x: Tensor, indices: Tensor, kept: Tensor | None) -> None:
        steps = self.steps
        by_expert = sort.SortArguments(
            ids=indices.data_ptr(), kept=address(kept), positions=steps.positions, offsets=steps.offsets,
            counts=steps.counts, slots=self.slots, experts=self.experts, int64_ids=indices.dtype == torch.int64,
            ctas=sort.count_ctas(self.slots, self.experts),
        )  # fmt: skip
        arguments = dispatch.DispatchArguments(
            sort=pack(by_expert), x=x.data_ptr(), rows=steps.rows, tokens=self.slots // self.top_k, top_k=self.top_k,
            row_count=self.slots, width=self.hidden,
        )  # fmt: skip
        dispatch.KERNEL.launch("dispatch", self.device, arguments)

    def product(self, projection: _Projection, rows: int, result: int) -> None:
        self._on_rows("few_rows", projection, rows, projection.weights, result)

    def outer(self, projection: _Projection, rows: int, d_result: int, gradient: Tensor) -> None:
        """The gradient is laid out as the weights are."""
        if projection.transposed:
            projection, rows, d_result = projection.reversed(), d_result, rows
        self._on_rows("few_rows_outer", projection, rows, d_result, gradient.data_ptr())

    def swiglu(self, d_activation: int, result: int) -> None:
        arguments = swiglu.SwigluArguments(
            gate_up=self.steps.gate_up, d_hidden=d_activation, end=self.last_offset, result=result, rows=self.slots,
            width=self.intermediate, dtype=self.dtype,
        )  # fmt: skip
        swiglu.KERNEL.launch("swiglu", self.device, arguments)

    def combine(self, rows: int, weights: Tensor | None, y: Tensor) -> None:
        arguments = combine.CombineArguments(
            rows=rows, weights=address(weights), positions=self.steps.positions, end=self.last_offset, y=y.data_ptr(),
            tokens=self.slots // self.top_k, top_k=self.top_k, width=self.hidden, dtype=self.dtype,
            weights_dtype=0 if weights is None else DTYPE_CODES[weights.dtype],
        )  # fmt: skip
        combine.KERNEL.launch("combine", self.device, arguments)

    def combine_backward(self, d_y: Tensor, weights: Tensor, d_rows: int, d_weights: Tensor) -> None:
        arguments = combine.CombineBackwardArguments(
            d_y=d_y.data_ptr(), rows=self.steps.results, weights=weights.data_ptr(), positions=self.steps.positions,
            end=self.last_offset, d_rows=d_rows, d_weights=d_weights.data_ptr(), tokens=self.slots // self.top_k,
            top_k=self.top_k, width=self.hidden, dtype=self.dtype, weights_dtype=DTYPE_CODES[weights.dtype],
            row_count=self.slots,
        )  # fmt: skip
        combine.KERNEL.launch("combine_backward", self.device, arguments)

    def _on_rows(self, function: str, projection: _Projection, rows: int, other: int, result: int) -> None:
        arguments = few_rows.FewRowsArguments(
            rows=rows, other=other, offsets=self.steps.offsets, result=result, row_count=self.slots,
            experts=self.experts, inputs=projection.inputs, outputs=projection.outputs,
            transposed=projection.transposed, dtype=self.dtype,
        )  # fmt: skip
        few_rows.KERNEL.launch(function, self.device, arguments)
