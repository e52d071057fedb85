"""How a grouped GEMM is cut into tiles.

Only the mean number of an expert's rows is known here. Any tiling serves any routing, and gives the same bits.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.structs import Int
from moe_gate.projection import Layout

TILE_OUTPUTS = 256
"""Of a tile that is not narrow."""


class Epilogue(IntEnum):
    STORE = 0
    ACTIVATE = 1
    GRADIENT = 2


class Tiling(NamedTuple):
    ctas: Int
    cluster: Int = 2
    blocks: Int = 4
    rows: Int = 128
    band: Int = 8
    streaming: Int = False
    stages: Int = 12
    stagings: Int = 2
    chunk: Int = 16
    draws: Int = False
    run: Int = 1


def for_weight_gradient(sms: int) -> Tiling:
    return Tiling(sms)


def for_linear(layout: Layout, epilogue: Epilogue, mean_rows: float, sms: int) -> Tiling:
    if layout.format:
        tiles = _fp8(mean_rows, sms) if layout.format == "fp8" else _four_bit(layout, mean_rows, sms)
        # With so few rows the up projection's tiles all take equally long, and drawing them gains nothing.
        draws = tiles.cluster == 1 and (mean_rows >= 2 or epilogue == Epilogue.STORE)
        return tiles._replace(draws=draws, run=_run(layout, mean_rows, sms))
    if mean_rows <= 24:
        leaves_half_idle = 2 * _busy_experts(layout, mean_rows) * ceil_div(layout.outputs, 128) <= sms
        blocks = 4 if epilogue == Epilogue.GRADIENT else 1 if epilogue == Epilogue.STORE and leaves_half_idle else 2
        return Tiling(sms, cluster=1, blocks=blocks, rows=32, streaming=True)
    if mean_rows <= 104:  # One pair of tiles holds most experts' rows.
        return Tiling(sms, rows=64, streaming=True)
    if mean_rows <= 128:
        return Tiling(sms, rows=96)
    # Operands this large are shared in L2 only by tiles that keep in step. With few stages, whichever leads waits for
    # memory, and the others catch up.
    return Tiling(sms, stages=3 if layout.inputs >= 4096 and mean_rows * layout.inputs >= 2**23 else 12)


def copies_tokens(up: Layout, rows: int) -> bool:
    """Whether the tokens are copied to their rows first, so that the up projection loads them by TMA.

    A tile gathers its tokens again for every 256 outputs, so the copy pays only if there are very many outputs.
    """
    return up.format is None and up.outputs >= 8192 and rows > max(128 * up.experts, 1024)


def overlaps(format: str | None, up: Tiling, down: Tiling) -> bool:
    """Whether a quantised down projection starts on each expert as soon as the up projection has finished that one.

    A pair of CTAs cannot draw its tiles, and so would gain nothing. fp8's kernel for 128 rows has no such wait.
    """
    return down.cluster == 1 and (format != "fp8" or max(up.rows, down.rows) < 128)


def _busy_experts(layout: Layout, mean_rows: float) -> int:
    return min(round(mean_rows * layout.experts), layout.experts)


def _run(layout: Layout, mean_rows: float, sms: int) -> int:
    """Finding a tile with few inputs takes as long as multiplying it, so a CTA takes several, if there are plenty."""
    inputs = 1024 if layout.format != "fp8" and mean_rows >= 2 else 512
    tiles = _busy_experts(layout, mean_rows) * ceil_div(layout.outputs, TILE_OUTPUTS)
    return max(min(inputs // layout.inputs, tiles // (4 * sms)), 1)


def _rows_needed(mean_rows: float, step: int) -> int:
    """The shorter a quantised tile is, the more stages fit. So it is no longer than nearly every expert needs."""
    return round_up(math.ceil(mean_rows + 2.5 * math.sqrt(mean_rows)), step)


def _fp8(mean_rows: float, sms: int) -> Tiling:
    if (rows := max(_rows_needed(mean_rows, 8), 32)) <= 88:
        # Where most experts are busy and memory is the limit, four stages measure 2 to 5% faster than more.
        return Tiling(sms, cluster=1, rows=rows, streaming=True, stages=4 if mean_rows >= 2 else 12)
    if mean_rows <= 84:
        return Tiling(sms, cluster=1, rows=96, streaming=True, stagings=1)
    if 108 < mean_rows <= 168:  # Most experts have too many rows for one tile, and few enough for one pair.
        return Tiling(sms, rows=88 if mean_rows <= 144 else 96, streaming=True, stagings=2 if mean_rows <= 144 else 1)
    return Tiling(sms, cluster=1, rows=128)


def _four_bit(layout: Layout, mean_rows: float, sms: int) -> Tiling:
    if mean_rows <= 40:  # The short form. With 48 rows, three stages leave little room for scales.
        rows = min(max(_rows_needed(mean_rows, 8), 16), 48)
        # A stage has 256 inputs. If two stages shared a line of L2, streaming would make them read it twice.
        return Tiling(sms, cluster=1, rows=rows, streaming=layout.inputs % 256 == 0, chunk=48 if rows < 48 else 32)
    rows = min(_rows_needed(mean_rows, 8 if mean_rows <= 64 else 16), 128)
    return Tiling(sms, cluster=1, rows=rows, stages=6, chunk=32) if rows <= 64 else Tiling(sms, cluster=1, rows=rows)
