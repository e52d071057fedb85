"""The tiled kernel's schedule, and its shared memory: a ring's barriers, and then the split kernel's stages."""

from dataclasses import replace
from typing import NamedTuple

from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.router import split
from moe_gate.cuda.router.options import SHARED_BYTES, STEP, TILED_EXPERTS, Problem, Tiled
from moe_gate.cuda.structs import Int

ONE_WAVE_SIZES = range(32, 257, 8)
PING_PONG_SIZES = range(128, 201, 8)
"""The tokens of a tile where there are several waves, and a warpgroup holds a whole tile."""

_SMALL_TILE_TOKENS = 128
_SELECTOR_WARPS = 4
_RING_BYTES = 1024


class TiledSchedule(NamedTuple):
    tile_tokens: Int
    splits: Int
    stages: Int
    ctas: Int
    team: Int
    records: Int
    rows: Int
    full_rows: Int


def may_serve(problem: Problem) -> bool:
    """A gate with one tile of experts is left to the split kernel, whose clusters are then small."""
    return problem.rule.experts > TILED_EXPERTS and not (problem.batch_invariant or problem.float32_weight)


def lay_out(option: Tiled, problem: Problem) -> TiledSchedule:
    fields = option.tile_tokens, option.splits, option.stages, option.ctas, option.team, option.records
    return TiledSchedule(*fields, *cut_batch(option, problem))


def cut_batch(option: Tiled, problem: Problem) -> tuple[int, int]:
    """How many tiles of tokens there are, and how many of them have the option's size. The rest have 8 tokens less.

    Under ping-pong, the shorter tiles let the batch spread over the SMs that its last wave would leave idle.
    """
    tokens, size, across = problem.tokens, option.tile_tokens, option.per_tile_of_tokens(problem.rule.experts)
    rows, short = ceil_div(tokens, size), size - 8
    if rows * across <= option.ctas or short not in PING_PONG_SIZES:
        return rows, rows
    rows = max(rows, min(round_up(rows * across, option.ctas) // across, (tokens - 1) // short))
    return rows, max(1, ceil_div(tokens - rows * short, 8))


def _selectors_start_early(option: Tiled, problem: Problem) -> bool:
    """Whether the GEMM leaves each SM the registers for two CTAs of the second kernel."""
    is_one_wave = option.tiles(problem.tokens, problem.rule.experts) <= option.ctas
    return is_one_wave and option.tile_tokens <= _SMALL_TILE_TOKENS


def with_most_stages(option: Tiled, problem: Problem) -> Tiled:
    """The option with as many stages as fit, beside the CTAs that start early."""
    selector = split.header_bytes(problem.rule) + _SELECTOR_WARPS * split.scratch_bytes(problem.rule)
    room = SHARED_BYTES - _RING_BYTES - (2 * selector if _selectors_start_early(option, problem) else 0)
    return replace(option, stages=room // (2 * STEP * (TILED_EXPERTS + option.tile_tokens)))
