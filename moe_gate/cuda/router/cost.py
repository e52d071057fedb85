"""How long an option should take behind a norm, in microseconds.

Each term stands for something that the card does. The constants are effective values, fitted together from timings on
an H100 by tests/tools/fit_cost_model.py.
"""

from typing import NamedTuple

from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.router import decode, split
from moe_gate.cuda.router.options import (
    HALF_SHARED_BYTES,
    STEP,
    Card,
    Decode,
    Option,
    Persistent,
    Problem,
    Split,
    Unfused,
    packed_rows,
)

_GPCS = 8  # groups of 16 or 18 SMs, which no cluster can span
_L2_BYTES = 20e6  # what stays of the norm's output, which both halves of the cache may hold


class Constants(NamedTuple):
    """Rates are per microsecond, and the rest are microseconds."""

    memory: float = 2.95e6  # bytes, for the card
    l2: float = 2.03e7  # bytes, for the card
    tensor: float = 4.51e6  # multiply-adds, for an SM
    tma: float = 330000  # bytes into an SM, through the TMA engine
    loads: float = 1.77e7  # bytes into an SM, by its own loads
    peers: float = 22300  # bytes from an SM to its cluster
    tma_step: float = 0.108  # to issue a step's copies
    cached_tokens: float = 0.00223  # the fraction of their time that tokens take from L2
    persistent_l2: float = 1.54e7  # bytes, for the card, once every SM streams the whole weight
    persistent_cached: float = 2.28e7  # bytes of the tokens that its order of loads finds in L2
    persistent_start: float = 3.85
    persistent_select: float = 0.0357  # per expert of a tile
    persistent_rank: float = 0.0021  # for each pair of the entries that a row ranks, in its parts and between them
    persistent_half_step: float = 0.428  # the fraction that stages of half a step add
    persistent_terms: float = 6.74  # to store the bfloat16 terms of a float32 weight
    split_start: float = 1.28
    split_wave: float = 0.0896
    split_stream: float = 0.00339  # the fraction of the weight's time in memory that comes before all else
    split_skew: float = 0.0105  # and the fraction that each further CTA of a cluster adds, as all wait for the slowest
    split_fill: float = 0.0358  # for each megabyte of the first lap, behind which the first stage queues
    split_crowding: float = 1.54  # for each megabyte into an SM, where large clusters fill their GPC
    split_distinct: float = 0.744  # for each megabyte that the fullest GPC loads, counting what its CTAs share once
    split_warp: float = 0.0397
    split_latency: float = 0.318  # for each lap of the pipeline
    split_terms: float = 0.25  # for a warpgroup to cut a step of a float32 weight into terms
    split_terms_latency: float = 0.201  # what that adds to a step
    cluster: float = 0.0804  # to wait until every CTA has finished with its stages
    peer: float = 0.0667
    select_pass: float = 0.00964  # a warp's latency
    select_packed: float = 0.483  # more, when packed
    select_groups: float = 1.78  # more again, with groups
    select_warp: float = 0.00159  # an SM's throughput, per pass of a warp
    select_logit: float = 4.77e-5  # and per logit
    select_long: float = 0.00264  # more latency, for each logit of a lane
    select_choice: float = 0.0163  # and for each chosen expert
    select_rank: float = 0.00131  # an SM's throughput, per chosen expert
    decode_start: float = 1.9
    decode_wave: float = 0.182
    decode_round: float = 0.129  # each 512 hidden elements
    decode_multiply: float = 0.0934  # each 128 logits of a tile, in each round and term
    decode_terms: float = 0.0372  # to cut eight experts' float32 weights into terms, in each round
    decode_block: float = 0.0772  # to sum each 128 logits of a tile
    decode_stream: float = 0.816  # the fraction of the memory's time that nothing hides
    decode_l2: float = 0.0522  # for each megabyte that the CTAs read between them
    decode_weight: float = 0.153  # and for each of the weight
    decode_cta: float = 0.000779
    decode_tma_start: float = 0.298  # to fetch the descriptors
    decode_tma_latency: float = 0.00086  # for each lap of the pipeline
    decode_tma_terms: float = 0.24  # to cut a step of a float32 weight into terms
    decode_tma_publish: float = 0.0115  # for each token of a tile
    decode_collect: float = 0.000262  # per partial logit of a token
    decode_selector: float = 0.0233  # for each further token of a selector
    unfused_start: float = 4.96
    unfused_tensor: float = 3.62e6  # cuBLAS's multiply-adds, for an SM
    unfused_stream: float = 0.112  # how many times the memory's time it takes
    unfused_step: float = 0.0525
    unfused_logit: float = 0.000303  # an SM's time to write a logit, read it again and select
    unfused_choice: float = 0.000167  # and for each chosen expert


FITTED = Constants()


def microseconds(option: Option, problem: Problem, card: Card, c: Constants = FITTED) -> float:
    if isinstance(option, Persistent):
        return _persistent(option, problem, c)
    if isinstance(option, Unfused):
        return _unfused(problem, card, c)
    return _split(option, problem, card, c) if isinstance(option, Split) else _decode(option, problem, card, c)


def _persistent(option: Persistent, problem: Problem, c: Constants) -> float:
    tiling, tiles = option.tiling, option.tiles(problem.tokens, problem.rule.experts)
    step = _step(2 * STEP * (tiling.tokens + tiling.experts), tiling.tokens * tiling.experts, c)
    unshared = 2 * STEP * (tiling.tokens / tiling.parts + tiling.experts / tiling.across)
    step = _overlapped(step, min(tiles, option.ctas) * unshared / c.persistent_l2)
    multiply = problem.terms * problem.steps * step * (1 + (tiling.depth < STEP) * c.persistent_half_step)
    pairs = problem.rule.top_k**2 * (2 + (tiling.parts > 1) * tiling.parts**2 / 2)
    select = tiling.experts * c.persistent_select + pairs * c.persistent_rank
    start = c.persistent_start + problem.float32_weight * c.persistent_terms
    uncached = _longer(2 * problem.hidden * problem.tokens - c.persistent_cached, 0)
    stream = _stream(problem, c) if problem.float32_weight else (_weight_bytes(problem) + uncached) / c.memory
    if tiling.cooperative:
        return start + _waves(stream, tiles, option.ctas, multiply, select)
    return start + _waves(stream, tiles, option.ctas, multiply, 0) + select  # Only the last tile's shows.


def _split(option: Split, problem: Problem, card: Card, c: Constants) -> float:
    experts, cluster = problem.rule.experts, option.per_tile_of_tokens(problem.rule.experts)
    tiles, steps = option.tiles(problem.tokens, experts), ceil_div(problem.steps, option.splits)
    step_bytes = (layout := split.lay_out(option, problem)).stage_bytes
    # Two small CTAs share an SM, each at half the speed, where there are too many clusters for one to an SM.
    is_small = option.warps <= 8 and option.stages * step_bytes < HALF_SHARED_BYTES
    sharing = 2 if is_small and tiles > card.resident(cluster) else 1
    step = _step(step_bytes, option.tile_tokens * option.tile_experts * problem.terms, c)
    if problem.float32_weight:
        step = _overlapped(step, option.tile_experts // 64 * c.split_terms) + c.split_terms_latency / sharing
    step = _overlapped(sharing * step, min(tiles, sharing * card.resident()) * step_bytes / c.l2)
    clusters = ceil_div(min(tiles, sharing * card.resident(cluster)), cluster * _GPCS)
    distinct = 2 * STEP * option.splits * (experts * problem.weight_lines + clusters * option.tile_tokens)
    multiply = steps * _overlapped(step, distinct / 1e6 * c.split_distinct) + steps / option.stages * c.split_latency
    if cluster >= 8 and cluster * ceil_div(tiles, _GPCS * cluster) >= 15:
        multiply += steps * step_bytes / 1e6 * c.split_crowding

    owned = min(problem.tokens, ceil_div(option.tile_tokens, cluster))
    rows = packed_rows(experts) if option.packed else 1
    exchange = (cluster > 1 and not layout.inbox_is_spare) * c.cluster
    exchange += (cluster - 1) * (c.peer + owned * 4 * option.tile_experts / c.peers)
    packing = option.packed * (c.select_packed + problem.rule.grouped * c.select_groups)
    select = ceil_div(owned, rows * option.warps) * (c.select_pass + packing + _row_latency(problem, rows, c))
    select += owned * (c.select_warp / rows + experts * c.select_logit + problem.rule.top_k * c.select_rank)
    after = c.split_wave + exchange + select
    waves = _waves(_stream(problem, c), tiles, sharing * card.resident(cluster), multiply, after)
    stream = (c.split_stream + (cluster - 1) * c.split_skew) * _weight_bytes(problem) / c.memory
    fill = min(tiles, sharing * card.resident(cluster)) * option.stages * step_bytes / 1e6 * c.split_fill
    return c.split_start + option.warps * c.split_warp + stream + fill + waves


def _decode(option: Decode, problem: Problem, card: Card, c: Constants) -> float:
    tokens, experts, steps = problem.tokens, problem.rule.experts, ceil_div(problem.steps, option.splits)
    tiles, layout = option.tiles(tokens, experts), decode.lay_out(option, problem)
    resident = card.resident() * (2 if decode.WARPS * layout.warp_bytes <= HALF_SHARED_BYTES else 1)

    busy, latency = (_tile_by_tma if option.by_tma else _tile_by_warps)(option, problem, layout.stage_bytes, c)
    multiply = ceil_div(tiles, card.resident()) * busy + ceil_div(tiles, resident) * latency
    multiply = _overlapped(multiply, c.decode_stream * _stream(problem, c))
    waves = (ceil_div(tiles + option.selectors, resident) - 1) * c.decode_wave
    per_selector = tokens / option.selectors
    collect = (1 + per_selector / 8) * option.splits * experts * c.decode_collect + per_selector * c.decode_selector
    traffic = (tiles * steps * layout.stage_bytes * c.decode_l2 + _weight_bytes(problem) * c.decode_weight) / 1e6
    start = c.decode_start + option.by_tma * c.decode_tma_start + (tiles + option.selectors) * c.decode_cta
    return (
        start
        + traffic
        + multiply
        + waves
        + collect
        + ceil_div(tokens, 8 * option.selectors) * _row_latency(problem, 1, c)
    )


def _unfused(problem: Problem, card: Card, c: Constants) -> float:
    """cuBLAS's own choice of tiles is unknown, so this is a smooth estimate."""
    rule, tokens_per_sm = problem.rule, round_up(problem.tokens, 64) / card.resident()
    multiply = tokens_per_sm * rule.experts * problem.hidden / c.unfused_tensor
    multiply = _overlapped(multiply, c.unfused_stream * _stream(problem, c)) + problem.steps * c.unfused_step
    select = tokens_per_sm * (rule.experts * c.unfused_logit + rule.top_k * c.unfused_choice)
    return c.unfused_start + multiply + select + _row_latency(problem, 1, c)


def _row_latency(problem: Problem, rows: int, c: Constants) -> float:
    """What a wide row and a large K add to one pass of a warp that holds so many rows."""
    return rows * problem.rule.experts / 32 * c.select_long + problem.rule.top_k * c.select_choice


def _tile_by_warps(option: Decode, problem: Problem, stage_bytes: int, c: Constants) -> tuple[float, float]:
    """How long a tile of the decode kernel keeps its SM busy, and how long it waits."""
    steps, rounds = ceil_div(problem.steps, option.splits), decode.rounds(option, problem)
    blocks = option.tile_tokens * option.tile_experts / 128
    arithmetic = blocks * problem.terms * c.decode_multiply
    arithmetic += problem.float32_weight * option.tile_experts / 8 * c.decode_terms
    busy = steps * stage_bytes / c.loads + rounds * arithmetic + blocks * c.decode_block
    return busy, steps / decode.WARPS * c.decode_round


def _tile_by_tma(option: Decode, problem: Problem, stage_bytes: int, c: Constants) -> tuple[float, float]:
    steps = ceil_div(problem.steps, option.splits)
    step = _step(stage_bytes, option.tile_tokens * option.tile_experts * problem.terms, c)
    latency = steps * problem.float32_weight * c.decode_tma_terms + steps / option.stages * c.decode_tma_latency
    return steps * step + option.tile_tokens * c.decode_tma_publish, latency


def _waves(stream: float, tiles: int, resident: int, multiply: float, after: float) -> float:
    """Tiles run `resident` at a time, and share the memory's bandwidth with those of their wave."""
    full, rest = divmod(tiles, resident)
    per_tile = stream / tiles
    last = _overlapped(multiply, rest * per_tile) + after if rest else 0
    return full * (_overlapped(multiply, resident * per_tile) + after) + last


def _step(size: int, logits: int, c: Constants) -> float:
    return _longer(_longer(size / c.tma, STEP * logits / c.tensor), c.tma_step)


def _stream(problem: Problem, c: Constants) -> float:
    tokens = 2 * problem.hidden * problem.tokens
    cached = min(tokens, _L2_BYTES**2 / tokens)  # A larger batch pushes its own first rows out.
    return (_weight_bytes(problem) + tokens - cached * (1 - c.cached_tokens)) / c.memory


def _weight_bytes(problem: Problem) -> int:
    return 2 * problem.weight_lines * problem.hidden * problem.rule.experts


def _longer(a: float, b: float) -> float:
    """`max`, which also takes the arrays of constants that the fit passes."""
    return (a + b + abs(a - b)) / 2


def _overlapped(a: float, b: float) -> float:
    """The longer of two things that run at once, and somewhat more when they are close."""
    longer: float = (a**6 + b**6) ** (1 / 6)
    return longer
