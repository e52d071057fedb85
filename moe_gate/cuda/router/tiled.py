"""The tiled kernel's schedule, and its shared memory: a ring's barriers, and then the split kernel's stages."""

from typing import NamedTuple

from moe_gate.cuda.router import split
from moe_gate.cuda.router.options import SHARED_BYTES, STEP, TILED_EXPERTS, Problem, Tiled
from moe_gate.cuda.structs import Int

TOKEN_SIZES = range(32, 257, 8)
SMALL_TILE_TOKENS = 128
"""Up to this size, two of the second kernel's CTAs fit beside the GEMM's, and start early."""
SELECTOR_WARPS = 4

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


def most_stages(tile_tokens: int, problem: Problem) -> int:
    """How many stages fit, beside the CTAs that start early."""
    selector = split.header_bytes(problem.rule) + SELECTOR_WARPS * split.scratch_bytes(problem.rule)
    room = SHARED_BYTES - _RING_BYTES - (2 * selector if tile_tokens <= SMALL_TILE_TOKENS else 0)
    return room // (2 * STEP * (TILED_EXPERTS + tile_tokens))
