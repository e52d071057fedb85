"""Launches the layer on the grouped GEMMs: the sort, both projections and `combine`.

Up to `MOST_OWN_SORT` slots, the projections sort for themselves. Given `offsets` in place of `indices`, the tokens are
rows that are already sorted, and so are the results.
"""

import itertools
from typing import Any, NamedTuple

from moe_gate.cuda.experts import gemm, tiling
from moe_gate.cuda.experts.gemm import Gemm, Sort
from moe_gate.cuda.experts.launches import Launches, routing_fields
from moe_gate.cuda.experts.linear import settings_of
from moe_gate.cuda.experts.operands import Operands, Saved, Settings, projections
from moe_gate.cuda.experts.tiling import Epilogue
from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.kernel import with_defaults
from moe_gate.cuda.permute import combine, dispatch
from moe_gate.cuda.permute.sort import SortArguments, count_ctas
from moe_gate.cuda.structs import DTYPE_CODES, pack


class _Scratch(NamedTuple):
    """The arrays that share one allocation: their sizes in bytes, or where they start."""

    prepared_tokens: int
    activated: int
    prepared_activated: int
    results: int
    positions: int
    offsets: int
    order: int
    counts: int
    progress: int


class GroupedLaunches(Launches):
    def __init__(self, operands: Operands, settings: Settings, sms: int) -> None:
        x, indices, expert_map, rows = operands.x, operands.indices, operands.expert_map, settings.rows
        up, down = projections(operands, settings)
        experts, hidden, intermediate = down.layout[:3]
        device, tokens, mapped = x.get_device(), x.numel() // hidden, 0 if expert_map is None else len(expert_map)
        slots, top_k = (0, 1) if indices is None else (indices.numel(), indices.shape[-1])
        up_gemm = Gemm(x.dtype, device, sms, rows, up.layout, Epilogue.ACTIVATE, mapped)
        down_gemm = Gemm(x.dtype, device, sms, rows, down.layout, Epilogue.STORE, mapped)
        sorts_itself, sort_ctas = 0 < slots <= gemm.MOST_OWN_SORT, count_ctas(slots, experts)

        prepared_tokens, prepared_rows = up_gemm.prepared_bytes(tokens), down_gemm.prepared_bytes(rows)
        prepares_result = bool(prepared_tokens and prepared_rows) and up.layout.format == down.layout.format
        overlaps = prepares_result and tiling.overlaps(up.layout.format, up_gemm.tiles(), down_gemm.tiles())
        sizes = _Scratch(
            prepared_tokens=prepared_tokens,
            activated=prepared_rows if prepares_result else 2 * rows * intermediate,
            prepared_activated=0 if prepares_result else prepared_rows,
            results=2 * rows * hidden if slots else 0,
            positions=4 * slots,
            offsets=4 * experts,
            order=4 * slots,
            counts=4 * sort_ctas * (experts + 1),
            progress=up_gemm.progress_bytes(),
        )
        *self._starts, end = itertools.accumulate((round_up(size, 256) for size in sizes), initial=0)
        super().__init__(x, sms, scratch_bytes=end)
        self._prepares_tokens, self._prepares_activated = bool(prepared_tokens), bool(sizes.prepared_activated)
        self._weighs_results, self._last_offset = not settings.weigh_inputs, 4 * (experts - 1)

        ids = {"slots": slots, **routing_fields(operands)}
        routing_dtype = 0 if operands.routing_weights is None else DTYPE_CODES[operands.routing_weights.dtype]
        self._sort = self._dispatch = self._combine = None
        if slots and not (mapped or settings.weigh_inputs) and tiling.copies_tokens(up.layout, rows):
            self._sort_sizes = {**ids, "experts": experts, "ctas": sort_ctas}
            copy = dispatch.KERNEL.launcher("dispatch", device)
            self._dispatch = with_defaults(copy, tokens=tokens, top_k=top_k, row_count=rows, width=hidden)
        elif slots and not sorts_itself:
            self._sort = with_defaults(dispatch.KERNEL.launcher("sort", device), **ids, experts=experts, ctas=sort_ctas)
        self._up = with_defaults(
            gemm.launcher("linear", up_gemm),
            **ids,
            **settings_of(up),
            sort=int(Sort.OWN if sorts_itself else Sort.GIVEN),
            top_k=top_k,
            activation=gemm.packed_activation(settings.activation),
            weigh_inputs=settings.weigh_inputs,
            routing_dtype=routing_dtype,
            prepares_result=prepares_result,
            follows_sort=self._sort is not None,
            only_activations_are_new=bool(prepared_tokens) and not self._sort,
        )
        down_sort = int(Sort.REPEAT if sorts_itself else Sort.GIVEN)
        self._down = with_defaults(
            gemm.launcher("linear", down_gemm),
            **ids,
            **settings_of(down),
            sort=down_sort,
            only_activations_are_new=True,
            awaited_tiles=ceil_div(up.layout.outputs, tiling.TILE_OUTPUTS) if overlaps else 0,
        )
        if slots:
            self._combine = with_defaults(
                combine.KERNEL.launcher("combine", device),
                tokens=tokens,
                top_k=top_k,
                width=hidden,
                dtype=DTYPE_CODES[x.dtype],
                weights_dtype=routing_dtype,
                only_rows_are_new=sorts_itself,
            )

    def launch(self, addresses: list[int], scratch: int, y: int, saved: Saved | None) -> None:
        at: Any = tuple.__new__(Operands, addresses)
        tokens, activated, rows, results, positions, offsets, order, counts, progress = map(
            scratch.__add__, self._starts
        )
        pre_activation = 0
        if saved is not None:
            pre_activation, positions, offsets, order = [each.data_ptr() for each in saved[:4]]
        if not self._combine:
            results, offsets, order = y, at.offsets, 0
        tokens = tokens if self._prepares_tokens else at.x
        if self._sort:
            self._sort(at.indices, at.kept, positions, offsets, counts, order=order, expert_map=at.expert_map)
        elif self._dispatch:  # The rows lie where the down projection will later write its results.
            sort = SortArguments(at.indices, at.kept, positions, offsets, counts, order=order, **self._sort_sizes)
            self._dispatch(pack(sort), at.x, results)
            tokens, order = results, 0
        self._up(
            activations=tokens,
            unprepared=at.x if self._prepares_tokens else 0,
            weights=at.up_proj,
            scales=at.up_scales,
            bias=at.up_bias,
            result=activated,
            pre_activation=pre_activation,
            routing_weights=at.routing_weights,
            ids=at.indices,
            kept=at.kept,
            expert_map=at.expert_map,
            positions=positions,
            offsets=offsets,
            order=order,
            progress=progress,
        )
        self._down(
            activations=rows if self._prepares_activated else activated,
            unprepared=activated if self._prepares_activated else 0,
            weights=at.down_proj,
            scales=at.down_scales,
            bias=at.down_bias,
            result=results,
            ids=at.indices,
            kept=at.kept,
            expert_map=at.expert_map,
            offsets=offsets,
            progress=progress,
        )
        if self._combine:
            weights = at.routing_weights if self._weighs_results else 0
            self._combine(results, weights, positions, offsets + self._last_offset, y)
