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

    memory: float = 0.954  # its effective rate, over its peak rate
    overlap: float = 6.12  # how well a wave hides its memory behind its GEMM, as `_overlapped` takes it
    lap: float = 806000  # bytes that queue in memory ahead of each lap of a pipeline
    l2: float = 1.85e7  # bytes, for the card
    tensor: float = 3.9e6  # multiply-adds, for an SM
    tma: float = 162000  # bytes into an SM, through the TMA engine
    peers: float = 37300  # bytes from an SM to its cluster
    tma_step: float = 0.118  # to issue a step's copies
    score: float = 4.61e-5  # an SM's time to turn a logit into a sigmoid's score
    softplus: float = 2.63  # how many times as long the root of a softplus takes
    persistent_l2: float = 1.51e7  # bytes, for the card, once every SM streams the whole weight
    persistent_cached: float = 8.38e6  # bytes of the tokens that its order of loads finds in L2
    persistent_start: float = 2.89
    persistent_select: float = 0.0127  # per expert of a tile
    persistent_score: float = 0.0121  # and more, where each logit is turned into a score
    persistent_rank: float = 0.0108  # for each pair of the entries that a row ranks, in its parts and between them
    persistent_half_step: float = 0.00284  # the fraction that stages of half a step add
    persistent_terms: float = 4.77  # to store the bfloat16 terms of a float32 weight
    split_start: float = 1.14
    split_wave: float = 0.459
    split_fill: float = 0.0163  # for each megabyte of the first lap, behind which the first stage queues
    split_crowding: float = 0.451  # for each megabyte into an SM, where large clusters fill their GPC
    split_distinct: float = 0.904  # for each megabyte that the fullest GPC loads, counting what its CTAs share once
    split_warp: float = 0.0393
    split_latency: float = 0.11  # for each lap of the pipeline
    split_terms: float = 0.251  # for a warpgroup to cut a step of a float32 weight into terms
    split_terms_latency: float = 0.225  # what that adds to a step
    split_slice: float = 0.000145  # to add each partial logit of a further slice
    peer: float = 0.0336  # for each further CTA of a cluster
    select_pass: float = 0.00391  # a warp's latency
    select_packed: float = 0.354  # more, when packed
    select_groups: float = 2.27  # more again, with groups
    select_long: float = 0.0108  # more latency, for each logit of a lane
    select_choice: float = 0.0366  # and for each chosen expert
    select_rank: float = 0.0026  # an SM's throughput, per chosen expert
    tiled_start: float = 2.86
    tiled_step: float = 0.0122
    tiled_wave: float = 0.0238
    tiled_distinct: float = 0.0463  # for each megabyte of the operand that neighbouring CTAs do not share
    tiled_cta: float = 0.00273
    tiled_write: float = 0.311  # for each megabyte of partial logits
    tiled_hidden_write: float = 0.18  # in place of that, under ping-pong
    tiled_turn: float = 0.771  # for each turn of a warpgroup
    tiled_late: float = 0.0318  # where the second kernel has no room to start early
    tiled_logit: float = 4.64e-5  # an SM's throughput, per logit that its warps select from
    tiled_choice: float = 0.00214  # and per chosen expert
    tiled_warp: float = 7.96e-6  # a warp's latency, per logit
    tiled_slice: float = 0.00029  # and per partial logit
    tiled_team: float = 0.000752  # a team's latency, per logit
    tiled_team_token: float = 0.201  # an SM's throughput, per team
    tiled_team_choice: float = 0.00281  # and per chosen expert
    decode_start: float = 1.92
    decode_wave: float = 0.32
    decode_round: float = 0.141  # each 512 hidden elements
    decode_multiply: float = 0.0849  # each 128 logits of a tile, in each round and term
    decode_terms: float = 0.0729  # to cut eight experts' float32 weights into terms, in each round
    decode_block: float = 0.0722  # to sum each 128 logits of a tile
    decode_stream: float = 0.827  # the fraction of the memory's time that nothing hides
    decode_l2: float = 0.0513  # for each megabyte that the CTAs read between them
    decode_weight: float = 0.0351  # and for each of the weight
    decode_cta: float = 0.0015
    decode_tma_terms: float = 0.227  # to cut a step of a float32 weight into terms
    decode_tma_crowding: float = 0.535  # the fraction that this adds, where two such tiles may land on one SM
    decode_tma_publish: float = 0.0089  # for each token of a tile
    decode_gemv: float = 0.279  # a single token's tile, however long
    decode_gemv_step: float = 0.0066  # an SM's time for each of its steps
    decode_collect: float = 0.000306  # per partial logit of a token
    decode_selector: float = 0.0126  # for each further token of a selector
    decode_team: float = 0.892  # in place of all that a lone warp takes to collect and select
    decode_team_collect: float = 9.9e-5  # per partial logit of a token
    decode_team_token: float = 0.00142  # for each team, which waits beside a CTA that multiplies
    unfused_start: float = 4.19
    unfused_tensor: float = 3.55e6  # cuBLAS's multiply-adds, for an SM
    unfused_ragged: float = 0.14  # the fraction that it adds where none of its widest tiles divides the experts
    unfused_stream: float = 0.0734  # how many times the memory's time it takes
    unfused_step: float = 0.043
    unfused_logit: float = 0.000313  # an SM's time to write a logit, read it again and select
    unfused_choice: float = 0.00255  # and for each chosen expert
    unfused_terms: float = 8.12  # to store the terms of a float32 weight, and to start the sum of their products
    unfused_products: float = 0.000591  # an SM's time for that sum, per logit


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
    step = _step(2 * STEP * (tiling.tokens + tiling.experts), tiling.tokens * tiling.experts, c)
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
        return start + _waves(stream, tiles, option.ctas, multiply, select, c)
    return start + _waves(stream, tiles, option.ctas, multiply, 0, c) + select  # Only the last tile's shows.


def _split(option: Split, problem: Problem, card: Card, c: Constants) -> float:
    experts, cluster = problem.rule.experts, option.per_tile_of_tokens(problem.rule.experts)
    tiles, steps = option.tiles(problem.tokens, experts), ceil_div(problem.steps, option.splits)
    step_bytes = split.lay_out(option, problem).stage_bytes
    # Two small CTAs share an SM, each at half the speed, where there are too many clusters for one to an SM.
    is_small = option.warps <= 8 and option.stages * step_bytes < HALF_SHARED_BYTES
    sharing = 2 if is_small and tiles > card.resident(cluster) else 1
    step = _step(step_bytes, option.tile_tokens * option.tile_experts * problem.terms, c)
    if problem.float32_weight:
        step = _overlapped(step, math_warps(option.tile_experts) / 4 * c.split_terms) + c.split_terms_latency / sharing
    step = _overlapped(sharing * step, min(tiles, sharing * card.resident()) * step_bytes / c.l2)
    clusters = ceil_div(min(tiles, sharing * card.resident(cluster)), cluster * _GPCS)
    distinct = 2 * STEP * option.splits * (experts * problem.weight_lines + clusters * option.tile_tokens)
    multiply = steps * _overlapped(step, distinct / 1e6 * c.split_distinct) + steps / option.stages * c.split_latency
    multiply += _laps(option, problem, card, c)
    if cluster >= 8 and cluster * ceil_div(tiles, _GPCS * cluster) >= 15:
        multiply += steps * step_bytes / 1e6 * c.split_crowding

    owned = min(problem.tokens, ceil_div(option.tile_tokens, cluster))
    rows = packed_rows(experts) if option.packed else 1
    exchange = (cluster - 1) * (c.peer + owned * 4 * option.tile_experts / c.peers)
    exchange += (option.splits - 1) * owned * experts * c.split_slice
    packing = option.packed * (c.select_packed + problem.rule.grouped * c.select_groups)
    select = ceil_div(owned, rows * option.warps) * (c.select_pass + packing + _row_latency(problem, rows, c))
    select += owned * (experts * _scoring(problem, c) * c.score + problem.rule.top_k * c.select_rank)
    after = c.split_wave + exchange + select
    waves = _waves(_stream(problem, card, c), tiles, sharing * card.resident(cluster), multiply, after, c)
    fill = min(tiles, sharing * card.resident(cluster)) * option.stages * step_bytes / 1e6 * c.split_fill
    return c.split_start + option.warps * c.split_warp + fill + waves


def _tiled(option: Tiled, problem: Problem, card: Card, c: Constants) -> float:
    rule, steps = problem.rule, ceil_div(problem.steps, option.splits)
    tiles, logits = option.tiles(problem.tokens, rule.experts), option.tile_tokens * option.tile_experts
    step_bytes = 2 * STEP * (option.tile_tokens + option.tile_experts)
    step = _step(step_bytes, logits, c) + c.tiled_step
    wave, write = (c.tiled_turn, c.tiled_hidden_write) if tiles > option.ctas else (c.tiled_wave, c.tiled_write)
    tile = steps * step + _laps(option, problem, card, c)
    multiply = _waves(_stream(problem, card, c), tiles, option.ctas, tile, wave, c)
    # Consecutive CTAs differ in one operand, along the shorter side of the grid.
    rows, across = ceil_div(problem.tokens, option.tile_tokens), option.per_tile_of_tokens(rule.experts)
    lines = rows * option.tile_tokens if rows <= across else across * option.tile_experts
    distinct = 2 * STEP * lines * _GPCS / option.ctas
    traffic = tiles * (steps * distinct * c.tiled_distinct + 4 * logits * write)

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
    elif option.by_tma:
        busy, latency = _tile_by_tma(option, problem, layout.stage_bytes, c)
        if resident > card.resident() and tiles > 0.8 * card.resident():
            latency *= 1 + c.decode_tma_crowding
    else:
        busy, latency = _tile_by_warps(option, problem, c)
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
    start = c.decode_start + (tiles + option.selectors) * c.decode_cta
    return start + traffic + multiply + waves + select


def _unfused(problem: Problem, card: Card, c: Constants) -> float:
    """cuBLAS's own choice of tiles is unknown, so this is a smooth estimate."""
    rule, tokens_per_sm = problem.rule, round_up(problem.tokens, 64) / card.resident()
    multiply = tokens_per_sm * rule.experts * problem.terms * problem.hidden / c.unfused_tensor
    is_ragged = not problem.float32_weight and all(rule.experts % width for width in (256, 320))
    multiply *= 1 + is_ragged * c.unfused_ragged
    multiply = _overlapped(multiply, c.unfused_stream * _stream(problem, card, c)) + problem.steps * c.unfused_step
    per_logit = c.unfused_logit + _scoring(problem, c) * c.score
    select = tokens_per_sm * (rule.experts * per_logit + rule.top_k * c.unfused_choice)
    terms = problem.float32_weight * (c.unfused_terms + tokens_per_sm * rule.experts * c.unfused_products)
    return c.unfused_start + multiply + terms + select + _row_latency(problem, 1, c)


def _scoring(problem: Problem, c: Constants) -> float:
    """The work for each logit, in sigmoids. Softmax gates seldom have a selection bias, so they rank by logits."""
    return {"softmax": 0, "sigmoid": 1, "sqrt_softplus": c.softplus}[problem.rule.score]


def _row_latency(problem: Problem, rows: int, c: Constants) -> float:
    """What a wide row and a large K add to one pass of a warp that holds so many rows."""
    return rows * problem.rule.experts / 32 * c.select_long + problem.rule.top_k * c.select_choice


def _tile_by_warps(option: Decode, problem: Problem, c: Constants) -> tuple[float, float]:
    """How long a tile of the decode kernel keeps its SM busy, and how long it waits."""
    steps, rounds = ceil_div(problem.steps, option.splits), decode.rounds(option, problem)
    blocks = option.tile_tokens * option.tile_experts / 128
    arithmetic = blocks * problem.terms * c.decode_multiply
    arithmetic += problem.float32_weight * option.tile_experts / 8 * c.decode_terms
    busy = rounds * arithmetic + blocks * c.decode_block
    return busy, steps / decode.WARPS * c.decode_round


def _tile_by_tma(option: Decode, problem: Problem, stage_bytes: int, c: Constants) -> tuple[float, float]:
    steps = ceil_div(problem.steps, option.splits)
    step = _step(stage_bytes, option.tile_tokens * option.tile_experts * problem.terms, c)
    latency = steps * problem.float32_weight * c.decode_tma_terms
    return steps * step + option.tile_tokens * c.decode_tma_publish, latency


def _waves(stream: float, tiles: int, resident: int, multiply: float, after: float, c: Constants) -> float:
    """Tiles run `resident` at a time, and share the memory's bandwidth with those of their wave."""
    full, rest = divmod(tiles, resident)
    per_tile = stream / tiles
    last = _overlapped(multiply, rest * per_tile, c.overlap) + after if rest else 0
    return full * (_overlapped(multiply, resident * per_tile, c.overlap) + after) + last


def _step(size: int, logits: int, c: Constants) -> float:
    return _longer(_longer(size / c.tma, STEP * logits / c.tensor), c.tma_step)


def _stream(problem: Problem, card: Card, c: Constants) -> float:
    tokens = 2 * problem.hidden * problem.tokens
    return (_weight_bytes(problem) + tokens * _uncached(problem)) / (c.memory * card.bandwidth)


def _uncached(problem: Problem) -> float:
    """The fraction of the tokens that come from memory. A batch larger than L2 pushes its own first rows out."""
    return max(0, 1 - (_L2_BYTES / (2 * problem.hidden * problem.tokens)) ** 2)


def _laps(option: Split | Tiled, problem: Problem, card: Card, c: Constants) -> float:
    """How long a tile's pipeline waits for such tokens."""
    return problem.steps / option.splits / option.stages * _uncached(problem) * c.lap / card.bandwidth


def _weight_bytes(problem: Problem) -> int:
    return 2 * problem.weight_lines * problem.hidden * problem.rule.experts


def _longer(a: float, b: float) -> float:
    """`max`, which also takes the arrays of constants that the fit passes."""
    return (a + b + abs(a - b)) / 2


def _overlapped(a: float, b: float, power: float = 6) -> float:
    """The longer of two things that run at once, and somewhat more when they are close. At power 1 it is their sum."""
    longer: float = (a**power + b**power) ** (1 / power)
    return longer
