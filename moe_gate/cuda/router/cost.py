"""How long an option should take behind a norm, in microseconds.

Each term stands for something that the card does. The constants are effective values, fitted together to timings on
an H100 and an H200, which differ only in their memory. tests/tools/fit_cost_model.py fits them.
"""

from typing import NamedTuple

from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.router import decode, split, tiled
from moe_gate.cuda.router.options import (
    HALF_SHARED_BYTES,
    STEP,
    Card,
    Decode,
    Option,
    Persistent,
    Problem,
    Split,
    Tiled,
    Unfused,
    math_warps,
    packed_rows,
)

_GPCS = 8  # groups of 16 or 18 SMs, which no cluster can span
_L2_BYTES = 20e6  # what stays of the norm's output, which both halves of the cache may hold


class Constants(NamedTuple):
    """Rates are per microsecond, and the rest are microseconds."""

    memory: float = 1.03  # the fraction of its peak rate
    l2: float = 1.83e7  # bytes, for the card
    tensor: float = 4.3e6  # multiply-adds, for an SM
    throttle: float = 0.018  # how steeply that rate falls with the size of the GEMM, as the card's clock does
    tma: float = 234000  # bytes into an SM, through the TMA engine
    loads: float = 1.82e7  # bytes into an SM, by its own loads
    peers: float = 16000  # bytes from an SM to its cluster
    tma_step: float = 0.1  # to issue a step's copies
    cached_tokens: float = 0.00206  # the fraction of their time that tokens take from L2
    score: float = 2e-5  # an SM's time to turn a logit into a sigmoid's score
    softplus: float = 3.0  # how many times as long the root of a softplus takes
    persistent_l2: float = 2e7  # bytes, for the card, once every SM streams the whole weight
    persistent_cached: float = 1.11e7  # bytes of the tokens that its order of loads finds in L2
    persistent_start: float = 3.23
    persistent_select: float = 0.0271  # per expert of a tile
    persistent_score: float = 0.00158  # and more, where each logit is turned into a score
    persistent_rank: float = 0.00846  # for each pair of the entries that a row ranks, in its parts and between them
    persistent_half_step: float = 0.0114  # the fraction that stages of half a step add
    persistent_terms: float = 8.77  # to store the bfloat16 terms of a float32 weight
    split_start: float = 0.921
    split_wave: float = 0.686
    split_stream: float = 0.00283  # the fraction of the weight's time in memory that comes before all else
    split_skew: float = 0.0259  # and the fraction that each further CTA of a cluster adds, as all wait for the slowest
    split_fill: float = 0.0211  # for each megabyte of the first lap, behind which the first stage queues
    split_crowding: float = 0.722  # for each megabyte into an SM, where large clusters fill their GPC
    split_distinct: float = 0.895  # for each megabyte that the fullest GPC loads, counting what its CTAs share once
    split_warp: float = 0.0362
    split_latency: float = 0.302  # for each lap of the pipeline
    split_terms: float = 0.243  # for a warpgroup to cut a step of a float32 weight into terms
    split_terms_latency: float = 0.165  # what that adds to a step
    peer: float = 0.016  # for each further CTA of a cluster
    select_pass: float = 0.0132  # a warp's latency
    select_packed: float = 0.282  # more, when packed
    select_groups: float = 2.76  # more again, with groups
    select_warp: float = 0.00105  # an SM's throughput, per pass of a warp
    select_logit: float = 3.26e-6  # and per logit
    select_long: float = 0.0177  # more latency, for each logit of a lane
    select_choice: float = 0.024  # and for each chosen expert
    select_rank: float = 0.00195  # an SM's throughput, per chosen expert
    tiled_start: float = 1.06
    tiled_step: float = 0.0481
    tiled_wave: float = 1.53
    tiled_distinct: float = 0.0429  # for each megabyte of the operand that neighbouring CTAs do not share
    tiled_l2: float = 0.000213  # for each megabyte that the CTAs read between them
    tiled_weight: float = 0.0111  # and for each of the weight
    tiled_cta: float = 0.0073
    tiled_write: float = 0.236  # for each megabyte of partial logits
    tiled_hidden_write: float = 0.199  # in place of that, under ping-pong
    tiled_turn: float = 0.431  # for each turn of a warpgroup
    tiled_late: float = 0.739  # where the second kernel has no room to start early
    tiled_logit: float = 0.000153  # an SM's throughput, per logit that its warps select from
    tiled_choice: float = 0.000697  # and per chosen expert
    tiled_warp: float = 0.000821  # a warp's latency, per logit
    tiled_slice: float = 0.000271  # and per partial logit
    tiled_team: float = 0.00112  # a team's latency, per logit
    tiled_team_token: float = 0.265  # an SM's throughput, per team
    tiled_team_choice: float = 0.000442  # and per chosen expert
    decode_start: float = 1.98
    decode_wave: float = 0.0139
    decode_round: float = 0.123  # each 512 hidden elements
    decode_multiply: float = 0.0812  # each 128 logits of a tile, in each round and term
    decode_terms: float = 0.0224  # to cut eight experts' float32 weights into terms, in each round
    decode_block: float = 0.0477  # to sum each 128 logits of a tile
    decode_stream: float = 0.683  # the fraction of the memory's time that nothing hides
    decode_l2: float = 0.0802  # for each megabyte that the CTAs read between them
    decode_weight: float = 0.0547  # and for each of the weight
    decode_cta: float = 0.00165
    decode_tma_start: float = 0.0105  # to fetch the descriptors
    decode_tma_latency: float = 0.00131  # for each lap of the pipeline
    decode_tma_terms: float = 0.189  # to cut a step of a float32 weight into terms
    decode_tma_publish: float = 0.00856  # for each token of a tile
    decode_gemv: float = 0.152  # a single token's tile, however long
    decode_gemv_step: float = 0.00633  # an SM's time for each of its steps
    decode_collect: float = 0.000293  # per partial logit of a token
    decode_selector: float = 0.0214  # for each further token of a selector
    decode_team: float = 0.788  # in place of all that a lone warp takes to collect and select
    decode_team_collect: float = 9.43e-5  # per partial logit of a token
    decode_team_token: float = 0.00431  # for each team, which waits beside a CTA that multiplies
    unfused_start: float = 4.55
    unfused_tensor: float = 3.69e6  # cuBLAS's multiply-adds, for an SM
    unfused_ragged: float = 0.027  # the fraction that it adds where its widest tiles do not divide the experts
    unfused_stream: float = 0.101  # how many times the memory's time it takes
    unfused_step: float = 0.054
    unfused_logit: float = 0.000369  # an SM's time to write a logit, read it again and select
    unfused_choice: float = 0.000543  # and for each chosen expert
    unfused_terms: float = 7.23  # to store the terms of a float32 weight, and to start the sum of their products
    unfused_products: float = 0.000388  # an SM's time for that sum, per logit


FITTED = Constants()


def microseconds(option: Option, problem: Problem, card: Card, c: Constants = FITTED) -> float:
    if isinstance(option, Persistent):
        return _persistent(option, problem, card, c)
    if isinstance(option, Unfused):
        return _unfused(problem, card, c)
    if isinstance(option, Tiled):
        return _tiled(option, problem, card, c)
    return _split(option, problem, card, c) if isinstance(option, Split) else _decode(option, problem, card, c)


def _persistent(option: Persistent, problem: Problem, card: Card, c: Constants) -> float:
    tiling, tiles = option.tiling, option.tiles(problem.tokens, problem.rule.experts)
    step = _step(2 * STEP * (tiling.tokens + tiling.experts), tiling.tokens * tiling.experts, problem, c)
    unshared = 2 * STEP * (tiling.tokens / tiling.parts + tiling.experts / tiling.across)
    step = _overlapped(step, min(tiles, option.ctas) * unshared / c.persistent_l2)
    multiply = problem.terms * problem.steps * step * (1 + (tiling.depth < STEP) * c.persistent_half_step)
    pairs = problem.rule.top_k**2 * (2 + (tiling.parts > 1) * tiling.parts**2 / 2)
    per_expert = c.persistent_select + _scoring(problem, c) * c.persistent_score
    select = tiling.experts * per_expert + pairs * c.persistent_rank
    start = c.persistent_start + problem.float32_weight * c.persistent_terms
    uncached = _longer(2 * problem.hidden * problem.tokens - c.persistent_cached, 0)
    stream = (_weight_bytes(problem) + uncached) / (c.memory * card.bandwidth)
    if problem.float32_weight:
        stream = _stream(problem, card, c)
    if tiling.cooperative:
        return start + _waves(stream, tiles, option.ctas, multiply, select)
    return start + _waves(stream, tiles, option.ctas, multiply, 0) + select  # Only the last tile's shows.


def _split(option: Split, problem: Problem, card: Card, c: Constants) -> float:
    experts, cluster = problem.rule.experts, option.per_tile_of_tokens(problem.rule.experts)
    tiles, steps = option.tiles(problem.tokens, experts), ceil_div(problem.steps, option.splits)
    step_bytes = split.lay_out(option, problem).stage_bytes
    # Two small CTAs share an SM, each at half the speed, where there are too many clusters for one to an SM.
    is_small = option.warps <= 8 and option.stages * step_bytes < HALF_SHARED_BYTES
    sharing = 2 if is_small and tiles > card.resident(cluster) else 1
    step = _step(step_bytes, option.tile_tokens * option.tile_experts * problem.terms, problem, c)
    if problem.float32_weight:
        step = _overlapped(step, math_warps(option.tile_experts) / 4 * c.split_terms) + c.split_terms_latency / sharing
    step = _overlapped(sharing * step, min(tiles, sharing * card.resident()) * step_bytes / c.l2)
    clusters = ceil_div(min(tiles, sharing * card.resident(cluster)), cluster * _GPCS)
    distinct = 2 * STEP * option.splits * (experts * problem.weight_lines + clusters * option.tile_tokens)
    multiply = steps * _overlapped(step, distinct / 1e6 * c.split_distinct) + steps / option.stages * c.split_latency
    if cluster >= 8 and cluster * ceil_div(tiles, _GPCS * cluster) >= 15:
        multiply += steps * step_bytes / 1e6 * c.split_crowding

    owned = min(problem.tokens, ceil_div(option.tile_tokens, cluster))
    rows = packed_rows(experts) if option.packed else 1
    exchange = (cluster - 1) * (c.peer + owned * 4 * option.tile_experts / c.peers)
    packing = option.packed * (c.select_packed + problem.rule.grouped * c.select_groups)
    select = ceil_div(owned, rows * option.warps) * (c.select_pass + packing + _row_latency(problem, rows, c))
    per_logit = c.select_logit + _scoring(problem, c) * c.score
    select += owned * (c.select_warp / rows + experts * per_logit + problem.rule.top_k * c.select_rank)
    after = c.split_wave + exchange + select
    waves = _waves(_stream(problem, card, c), tiles, sharing * card.resident(cluster), multiply, after)
    stream = (c.split_stream + (cluster - 1) * c.split_skew) * _weight_bytes(problem) / (c.memory * card.bandwidth)
    fill = min(tiles, sharing * card.resident(cluster)) * option.stages * step_bytes / 1e6 * c.split_fill
    return c.split_start + option.warps * c.split_warp + stream + fill + waves


def _tiled(option: Tiled, problem: Problem, card: Card, c: Constants) -> float:
    rule, steps = problem.rule, ceil_div(problem.steps, option.splits)
    tiles, logits = option.tiles(problem.tokens, rule.experts), option.tile_tokens * option.tile_experts
    step_bytes = 2 * STEP * (option.tile_tokens + option.tile_experts)
    step = _step(step_bytes, logits, problem, c) + c.tiled_step
    wave, write = (c.tiled_turn, c.tiled_hidden_write) if tiles > option.ctas else (c.tiled_wave, c.tiled_write)
    multiply = _waves(_stream(problem, card, c), tiles, option.ctas, steps * step, wave)
    # Consecutive CTAs differ in one operand, along the shorter side of the grid.
    rows, across = ceil_div(problem.tokens, option.tile_tokens), option.per_tile_of_tokens(rule.experts)
    lines = rows * option.tile_tokens if rows <= across else across * option.tile_experts
    distinct = 2 * STEP * lines * _GPCS / option.ctas
    traffic = tiles * (steps * (distinct * c.tiled_distinct + step_bytes * c.tiled_l2) + 4 * logits * write)
    traffic += _weight_bytes(problem) * c.tiled_weight

    if option.team:
        latency, per_token = rule.experts * c.tiled_team, c.tiled_team_token + rule.top_k * c.tiled_team_choice
    else:
        latency = rule.experts * (c.tiled_warp + option.splits * c.tiled_slice)
        per_token = rule.experts * (c.tiled_logit + _scoring(problem, c) * c.score) + rule.top_k * c.tiled_choice
    start = c.tiled_start + min(tiles, option.ctas) * c.tiled_cta
    start += 0 if tiled.selectors_start_early(option, problem) else c.tiled_late
    return start + multiply + traffic / 1e6 + latency + problem.tokens / option.ctas * per_token


def _decode(option: Decode, problem: Problem, card: Card, c: Constants) -> float:
    tokens, experts, steps = problem.tokens, problem.rule.experts, ceil_div(problem.steps, option.splits)
    tiles, layout = option.tiles(tokens, experts), decode.lay_out(option, problem)
    resident = card.resident() * (2 if decode.WARPS * layout.warp_bytes <= HALF_SHARED_BYTES else 1)

    if option.is_gemv:
        busy, latency = steps * c.decode_gemv_step, c.decode_gemv
    else:
        busy, latency = (_tile_by_tma if option.by_tma else _tile_by_warps)(option, problem, layout.stage_bytes, c)
    multiply = ceil_div(tiles, card.resident()) * busy + ceil_div(tiles, resident) * latency
    multiply = _overlapped(multiply, c.decode_stream * _stream(problem, card, c))
    waves = (ceil_div(tiles + option.selectors, resident) - 1) * c.decode_wave
    if option.team:
        select = c.decode_team + option.splits * experts * c.decode_team_collect + tokens * c.decode_team_token
    else:
        per_selector = tokens / option.selectors
        select = (1 + per_selector / 8) * option.splits * experts * c.decode_collect + per_selector * c.decode_selector
        select += ceil_div(tokens, 8 * option.selectors) * _row_latency(problem, 1, c)
    traffic = (tiles * steps * layout.stage_bytes * c.decode_l2 + _weight_bytes(problem) * c.decode_weight) / 1e6
    start = c.decode_start + option.by_tma * c.decode_tma_start + (tiles + option.selectors) * c.decode_cta
    return start + traffic + multiply + waves + select


def _unfused(problem: Problem, card: Card, c: Constants) -> float:
    """cuBLAS's own choice of tiles is unknown, so this is a smooth estimate."""
    rule, tokens_per_sm = problem.rule, round_up(problem.tokens, 64) / card.resident()
    multiply = tokens_per_sm * rule.experts * problem.terms * problem.hidden / c.unfused_tensor * _throttled(problem, c)
    multiply *= 1 + (rule.experts * problem.terms % 256 > 0) * c.unfused_ragged
    multiply = _overlapped(multiply, c.unfused_stream * _stream(problem, card, c)) + problem.steps * c.unfused_step
    per_logit = c.unfused_logit + _scoring(problem, c) * c.score
    select = tokens_per_sm * (rule.experts * per_logit + rule.top_k * c.unfused_choice)
    terms = problem.float32_weight * (c.unfused_terms + tokens_per_sm * rule.experts * c.unfused_products)
    return c.unfused_start + multiply + terms + select + _row_latency(problem, 1, c)


def _scoring(problem: Problem, c: Constants) -> float:
    """The work for each logit, in sigmoids. Only softmax gates seldom have a selection bias, and so rank by logits."""
    return {"softmax": 0, "sigmoid": 1, "sqrt_softplus": c.softplus}[problem.rule.score]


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
    step = _step(stage_bytes, option.tile_tokens * option.tile_experts * problem.terms, problem, c)
    latency = steps * problem.float32_weight * c.decode_tma_terms + steps / option.stages * c.decode_tma_latency
    return steps * step + option.tile_tokens * c.decode_tma_publish, latency


def _waves(stream: float, tiles: int, resident: int, multiply: float, after: float) -> float:
    """Tiles run `resident` at a time, and share the memory's bandwidth with those of their wave."""
    full, rest = divmod(tiles, resident)
    per_tile = stream / tiles
    last = _overlapped(multiply, rest * per_tile) + after if rest else 0
    return full * (_overlapped(multiply, resident * per_tile) + after) + last


def _step(size: int, logits: int, problem: Problem, c: Constants) -> float:
    return _longer(_longer(size / c.tma, STEP * logits / c.tensor * _throttled(problem, c)), c.tma_step)


def _throttled(problem: Problem, c: Constants) -> float:
    """How many times as long the tensor cores take as in a short GEMM."""
    factor: float = (1 + problem.tokens * problem.rule.experts * problem.terms * problem.hidden / 1e10) ** c.throttle
    return factor


def _stream(problem: Problem, card: Card, c: Constants) -> float:
    tokens = 2 * problem.hidden * problem.tokens
    cached = min(tokens, _L2_BYTES**2 / tokens)  # A larger batch pushes its own first rows out.
    return (_weight_bytes(problem) + tokens - cached * (1 - c.cached_tokens)) / (c.memory * card.bandwidth)


def _weight_bytes(problem: Problem) -> int:
    return 2 * problem.weight_lines * problem.hidden * problem.rule.experts


def _longer(a: float, b: float) -> float:
    """`max`, which also takes the arrays of constants that the fit passes."""
    return (a + b + abs(a - b)) / 2


def _overlapped(a: float, b: float) -> float:
    """The longer of two things that run at once, and somewhat more when they are close."""
    longer: float = (a**6 + b**6) ** (1 / 6)
    return longer
