"""The split kernel's shared memory, laid out here so that a schedule can be known to fit before anything is built.

header    the barriers and the experts' tables
buffers   during the mainloop, the stages: [weight_rows, 64] of the weight, then [tile_tokens, 64] of x
          after it, the tile's partial logits, and then each warp's scratch
"""

from collections.abc import Sequence
from typing import NamedTuple

from moe_gate.cuda.integers import round_up
from moe_gate.cuda.router.options import STEP, Problem, Split
from moe_gate.cuda.structs import Int
from moe_gate.rule import Rule

MAX_STAGES = 32


class SplitSchedule(NamedTuple):
    tile_tokens: Int
    tile_experts: Int
    splits: Int
    stages: Int
    warps: Int
    packed: Int
    weight_rows: Int
    stage_bytes: Int
    pitch: Int
    scratch_offset: Int
    shared_bytes: Int


def header_bytes(rule: Rule) -> int:
    """The compiler checks that this, and `scratch_bytes`, are enough."""
    return 2048 + 12 * round_up(rule.experts, 128)


def scratch_bytes(rule: Rule) -> int:
    return max(4 * round_up(rule.experts, 128) + 16, 32 * (round_up(2 * rule.top_k + 6, 32) + 2))


def token_sizes(tile_experts: int, problem: Problem) -> Sequence[int]:
    """The tiles of tokens that the kernel is given. A float32 weight's terms take some of its registers."""
    if problem.float32_weight:
        return range(16, 129, 16) if tile_experts < 256 else ()
    if tile_experts == 256:
        return range(32, 97, 16)
    return range(8, 201 if problem.rule.experts > 128 else 161, 8)  # Narrow gates are faster with smaller tiles.


def lay_out(option: Split, problem: Problem) -> SplitSchedule:
    rule = problem.rule
    pitch = option.tile_experts + 4  # Transposes the accumulator without bank conflicts.
    weight_rows, stage, overrun = _stage(option, problem)
    partial = 4 * pitch * round_up(option.tile_tokens, 16)
    buffers = max(option.stages * stage + overrun, partial + option.warps * scratch_bytes(rule))
    return SplitSchedule(
        **vars(option),
        weight_rows=weight_rows,
        stage_bytes=stage,
        pitch=pitch,
        scratch_offset=partial,
        shared_bytes=header_bytes(rule) + buffers,
    )


def most_stages(option: Split, problem: Problem, shared_bytes: int) -> int:
    """How many stages fit in `shared_bytes`."""
    _, stage, overrun = _stage(option, problem)
    return min((shared_bytes - header_bytes(problem.rule) - overrun) // stage, MAX_STAGES)


def _stage(option: Split, problem: Problem) -> tuple[int, int, int]:
    """A stage's rows of the weight, its bytes, and how far wgmma, which reads 64 rows at a time, may run past it."""
    line = 2 * STEP
    rows = min(option.tile_experts, round_up(problem.rule.experts, 8))
    stage, overrun = (rows * problem.weight_lines + option.tile_tokens) * line, (option.tile_experts - rows) * line
    return rows, stage, overrun
