"""How long an option should take, in microseconds.

Each term stands for something that the card does. The constants are effective values, fitted together to timings of
every promising option on an H100, for eleven shapes and fifteen token counts. On those, the option with the lowest
estimate is 2% slower than the best in the geometric mean.
"""

from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.router.options import (
    HALF_SHARED_BYTES,
    STEP,
    Card,
    Decode,
    Option,
    Persistent,
    Problem,
    Split,
    packed_rows,
)

# Rates, per microsecond.
_MEMORY = 3.0e6  # bytes, for the card
_L2 = 17.7e6  # bytes, for the card
_TENSOR = 3.75e6  # multiply-adds, for an SM
_TMA = 182e3  # bytes into an SM, through the TMA engine
_LOADS = 108e3  # bytes into an SM, by its own loads
_PEERS = 32.2e3  # bytes from an SM to its cluster

# Times.
_TMA_STEP = 0.12  # to issue a step's two copies
_PERSISTENT_START = 3.7
_PERSISTENT_SELECT = 0.035  # per expert of a tile
_SPLIT_START = 3
_SPLIT_WAVE = 1.2
_EARLY_START = 0.33  # saved by a CTA small enough to set up beside the previous kernel's
_CLUSTER = 0.084
_PEER = 0.088
_SELECT_PASS = 0.12  # a warp's latency
_SELECT_PACKED = 0.29  # more, when packed
_SELECT_WARP = 2.89e-3  # an SM's throughput, per pass of a warp
_SELECT_LOGIT = 0.298e-3  # and per logit
_DECODE_START = 2.6
_DECODE_ROUND = 0.055  # each 512 hidden elements
_DECODE_BLOCK = 0.091  # each 128 logits of a tile
_DECODE_STREAM = 0.61  # the share of the memory's time that prefetching does not hide
_DECODE_CTA = 3.47e-3
_DECODE_COLLECT = 0.378e-3  # per partial logit of a token


def microseconds(option: Option, problem: Problem, card: Card) -> float:
    if isinstance(option, Persistent):
        return _persistent(option, problem)
    return _split(option, problem, card) if isinstance(option, Split) else _decode(option, problem, card)


def _persistent(option: Persistent, problem: Problem) -> float:
    tiling, tiles = option.tiling, option.tiles(problem.tokens, problem.rule.experts)
    multiply = problem.terms * problem.steps * _step(tiling.tokens, tiling.experts, tiling.experts)
    select = tiling.experts * _PERSISTENT_SELECT
    if tiling.cooperative:
        return _PERSISTENT_START + _waves(problem, tiles, option.ctas, multiply, select)
    return _PERSISTENT_START + _waves(problem, tiles, option.ctas, multiply, 0) + select  # Only the last tile's shows.


def _split(option: Split, problem: Problem, card: Card) -> float:
    experts, cluster = problem.rule.experts, option.per_tile_of_tokens(problem.rule.experts)
    tiles, weight_rows = option.tiles(problem.tokens, experts), min(option.tile_experts, experts)
    step_bytes = 2 * STEP * (option.tile_tokens + weight_rows * problem.weight_lines)
    step = _step(option.tile_tokens, option.tile_experts * problem.terms, weight_rows * problem.weight_lines)
    multiply = ceil_div(problem.steps, option.splits) * _overlapped(
        step, min(tiles, card.resident()) * step_bytes / _L2
    )

    owned, rows = (
        min(problem.tokens, ceil_div(option.tile_tokens, cluster)),
        packed_rows(experts) if option.packed else 1,
    )
    exchange = (cluster > 1) * _CLUSTER + (cluster - 1) * (_PEER + owned * 4 * option.tile_experts / _PEERS)
    select = ceil_div(owned, rows * option.warps) * (_SELECT_PASS + option.packed * _SELECT_PACKED)
    select += owned * (_SELECT_WARP / rows + experts * _SELECT_LOGIT)
    early = option.warps <= 8 and option.stages * step_bytes < HALF_SHARED_BYTES
    waves = _waves(problem, tiles, card.resident(cluster), multiply, _SPLIT_WAVE + exchange + select)
    return _SPLIT_START - _SPLIT_WAVE - early * _EARLY_START + waves


def _decode(option: Decode, problem: Problem, card: Card) -> float:
    tokens, experts, steps = problem.tokens, problem.rule.experts, ceil_div(problem.steps, option.splits)
    ctas = option.tiles(tokens, experts) + option.selectors
    load = 2 * STEP * steps * (min(tokens, option.tile_tokens) + min(experts, option.tile_experts)) / _LOADS
    load += ceil_div(ceil_div(steps, 8), option.stages) * 0.2 + ceil_div(steps, 8) * _DECODE_ROUND + option.tile_tokens * option.tile_experts / 128 * _DECODE_BLOCK
    multiply = _overlapped(ceil_div(ctas, card.resident()) * load, _DECODE_STREAM * _stream(problem))
    return _DECODE_START + ctas * _DECODE_CTA + multiply + option.splits * experts * _DECODE_COLLECT


def _waves(problem: Problem, tiles: int, resident: int, multiply: float, after: float) -> float:
    """Tiles run `resident` at a time, and share the memory's bandwidth with those of their wave."""
    full, rest = divmod(tiles, resident)
    per_tile = _stream(problem) / tiles
    last = _overlapped(multiply, rest * per_tile) + after if rest else 0
    return full * (_overlapped(multiply, resident * per_tile) + after) + last


def _step(tokens: int, experts: int, weight_rows: int) -> float:
    return max(2 * STEP * (tokens + weight_rows) / _TMA, STEP * tokens * experts / _TENSOR, _TMA_STEP)


def _stream(problem: Problem) -> float:
    return 2 * problem.hidden * (problem.tokens + problem.rule.experts) / _MEMORY


def _overlapped(a: float, b: float) -> float:
    """The longer of two things that run at once, and somewhat more when they are close."""
    return float((a**6 + b**6) ** (1 / 6))
