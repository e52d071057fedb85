"""The decode kernel's shared memory, laid out here so that a schedule can be known to fit before anything is built.

Each warp has its own stages. A stage is a line of 128 bytes for each expert, or two in float32, and one for each token.
The warp's float32 sums then take their place. A tile that comes by TMA has the split kernel's stages, after their ring.
The tile of one token is read into registers, and its sums take less than one stage.
"""

from typing import NamedTuple

from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.router.options import STEP, TMA_TILE_EXPERTS, Decode, Problem
from moe_gate.cuda.router.split import MAX_STAGES as _MAX_TMA_STAGES
from moe_gate.cuda.structs import Int

WARPS = 8

_MAX_STAGES = 8
_MAX_GEMV_STEPS = 8192 // STEP  # kGemvPieces * kGemvStride in decode_gemv.cuh
_RING_BYTES = 1024


class DecodeSchedule(NamedTuple):
    tile_tokens: Int
    tile_experts: Int
    splits: Int
    stages: Int
    selectors: Int
    team: Int
    token_lines: Int
    stage_bytes: Int
    warp_bytes: Int


def tiles(problem: Problem) -> list[tuple[int, int]]:
    """The kernel's shapes, as tokens by experts, in ascending order."""
    one_token = [] if problem.float32_weight else [(1, 4)]
    by_tma = [(tokens, TMA_TILE_EXPERTS) for tokens in (32, 64, 96, 128) if problem.rule.experts > 128]
    return [*one_token, (16, 8), (16, 16), (16, 32), (32, 32), *by_tma]


def lay_out(option: Decode, problem: Problem) -> DecodeSchedule:
    tokens = min(option.tile_tokens, problem.tokens)
    stage = 2 * STEP * (option.tile_experts * problem.weight_lines + (option.tile_tokens if option.by_tma else tokens))
    if option.by_tma:
        warp = (_RING_BYTES + option.stages * stage) // WARPS
    else:
        warp = max(option.stages * stage, 4 * option.tile_tokens * option.tile_experts)
    # The option may have been chosen for a few more tokens, and a team without a token would wait for ever.
    fields = vars(option) | ({"selectors": problem.tokens} if option.team else {})
    return DecodeSchedule(**fields, token_lines=tokens, stage_bytes=stage, warp_bytes=warp)


def rounds(option: Decode, problem: Problem) -> int:
    """The steps that each warp takes."""
    return ceil_div(ceil_div(problem.steps, option.splits), WARPS)


def most_stages(option: Decode, problem: Problem, shared_bytes: int) -> int:
    """How many stages fit in `shared_bytes`, and are of use. Without TMA, 0 unless the whole slice fits."""
    if option.is_gemv:
        return int(ceil_div(problem.steps, option.splits) <= _MAX_GEMV_STEPS)
    stage = lay_out(option, problem).stage_bytes
    if option.by_tma:
        return min((shared_bytes - _RING_BYTES) // stage, ceil_div(problem.steps, option.splits), _MAX_TMA_STAGES)
    needed = rounds(option, problem)
    return needed if needed <= min(shared_bytes // (WARPS * stage), _MAX_STAGES) else 0
