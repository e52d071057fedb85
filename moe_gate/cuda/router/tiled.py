"""The tiled kernel's schedule, and its shared memory: a ring's barriers, and then the split kernel's stages."""

from dataclasses import replace
from typing import NamedTuple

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


def may_serve(problem: Problem) -> bool:
    """A gate with one tile of experts is left to the split kernel, whose clusters are then small."""
    return problem.rule.experts > TILED_EXPERTS and not (problem.batch_invariant or problem.float32_weight)


def lay_out(option: Tiled) -> TiledSchedule:
    return TiledSchedule(option.tile_tokens, option.splits, option.stages, option.ctas, option.team, option.records)


def selectors_start_early(option: Tiled, problem: Problem) -> bool:
    """Whether the GEMM leaves each SM the registers for two CTAs of the second kernel."""
    is_one_wave = option.tiles(problem.tokens, problem.rule.experts) <= option.ctas
    return is_one_wave and option.tile_tokens <= _SMALL_TILE_TOKENS


def with_most_stages(option: Tiled, problem: Problem) -> Tiled:
    """The option with as many stages as fit, beside the CTAs that start early."""
    selector = split.header_bytes(problem.rule) + _SELECTOR_WARPS * split.scratch_bytes(problem.rule)
    room = SHARED_BYTES - _RING_BYTES - (2 * selector if selectors_start_early(option, problem) else 0)
    return replace(option, stages=room // (2 * STEP * (TILED_EXPERTS + option.tile_tokens)))
