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


def for_weight_gradient(sms: int) -> Tiling:
    return Tiling(sms)


def for_linear(layout: Layout, epilogue: Epilogue, mean_rows: float, sms: int) -> Tiling:
    if layout.format:
        return _fp8(layout, epilogue, mean_rows, sms) if layout.format == "fp8" else _four_bit(layout, mean_rows, sms)
    if mean_rows <= 24:
        busy_experts = min(round(mean_rows * layout.experts), layout.experts)
        leaves_half_idle = 2 * busy_experts * ceil_div(layout.outputs, 128) <= sms
        blocks = 4 if epilogue == Epilogue.GRADIENT else 1 if epilogue == Epilogue.STORE and leaves_half_idle else 2
        return Tiling(sms, cluster=1, blocks=blocks, rows=32, streaming=True)
    if mean_rows <= 104:  # One pair of tiles holds most experts' rows.
        return Tiling(sms, rows=64, streaming=True)
    if mean_rows <= 128:
        return Tiling(sms, rows=96)
    # Operands this large are shared in L2 only by tiles that keep in step. With few stages, whichever leads waits for
    # memory, and the others catch up.
    return Tiling(sms, stages=3 if layout.inputs >= 4096 and mean_rows * layout.inputs >= 2**23 else 12)


def overlaps(down: Layout, tiles: Tiling) -> bool:
    """Whether a quantised down projection starts on each expert as soon as the up projection has finished that one.

    Each tile then has a wait of its own, which costs more than it saves in the shortest tiles.
    """
    return tiles.cluster == 1 and down.inputs >= (256 if down.format == "fp8" else 512)


def _rows_needed(mean_rows: float, step: int) -> int:
    """The shorter a quantised tile is, the more stages fit. So it is no longer than nearly every expert needs."""
    return max(round_up(math.ceil(mean_rows + 2.5 * math.sqrt(mean_rows)), step), 32)


def _fp8(layout: Layout, epilogue: Epilogue, mean_rows: float, sms: int) -> Tiling:
    if (rows := _rows_needed(mean_rows, 8)) <= 88:
        # Where most experts are busy and memory is the limit, four stages measure 2 to 5% faster than more.
        tiles = Tiling(sms, cluster=1, rows=rows, streaming=True, stages=4 if mean_rows >= 2 else 12)
        return tiles._replace(draws=mean_rows >= 2 or epilogue == Epilogue.STORE)
    if mean_rows <= 160:  # One pair of tiles holds most experts' rows.
        return Tiling(sms, rows=88, streaming=True)
    # Tiles of 128 rows are faster, but waste some 100 of each expert's.
    return Tiling(sms, rows=128 if mean_rows >= 768 and layout.inputs > 512 else 96, stagings=1)


def _four_bit(layout: Layout, mean_rows: float, sms: int) -> Tiling:
    """Steps share lines of L2, so the weights never stream: lines that left first would be read twice."""
    # A narrow tile reads a line that two outputs share only once. Without such lines it needs most experts busy.
    if mean_rows <= 12 and layout.inputs > 512 and (layout.inputs % 256 or mean_rows >= 1):
        return Tiling(sms, cluster=1, blocks=2, rows=24, stages=3, chunk=96, draws=True)
    if mean_rows <= 12:
        return Tiling(sms, cluster=1, rows=32, stages=4, draws=True)
    rows = min(_rows_needed(mean_rows, 8 if mean_rows <= 64 else 16), 128)
    if rows <= 64:
        return Tiling(sms, cluster=1, rows=rows, stages=6, chunk=64 if rows <= 48 else 32, draws=True)
    return Tiling(sms, cluster=1, rows=rows, draws=True)
