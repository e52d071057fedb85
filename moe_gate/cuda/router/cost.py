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

    memory: float = 0.973  # its effective rate, over its peak rate
    lap: float = 1.08e6  # bytes that queue in memory ahead of each lap of a pipeline
    l2: float = 2.18e7  # bytes, for the card
    tensor: float = 4.12e6  # multiply-adds, for an SM
    tma: float = 186000  # bytes into an SM, through the TMA engine
    peers: float = 44200  # bytes from an SM to its cluster
    tma_step: float = 0.105  # to issue a step's copies
    score: float = 2.56e-5  # an SM's time to turn a logit into a sigmoid's score
    softplus: float = 5.52  # how many times as long the root of a softplus takes
    persistent_l2: float = 1.58e7  # bytes, for the card, once every SM streams the whole weight
    persistent_cached: float = 8.03e6  # bytes of the tokens that its order of loads finds in L2
    persistent_start: float = 3.8
    persistent_cluster_step: float = 0.0826  # for each step of a cluster, whose CTAs wait for each other
    persistent_select: float = 0.0112  # per expert of a tile
    persistent_score: float = 0.00888  # and more, where each logit is turned into a score
    persistent_choice: float = 0.0304  # for each chosen expert
    persistent_rank: float = 0.00587  # for each pair of the entries that a row ranks, in its parts and between them
    persistent_half_step: float = 0.00374  # the fraction that stages of half a step add
    persistent_terms: float = 0.234  # to store the bfloat16 terms of a float32 weight
    split_start: float = 0.658
    split_wave: float = 0.781
    split_fill: float = 0.025  # for each megabyte of the first lap, behind which the first stage queues
    split_crowding: float = 0.747  # for each megabyte into an SM, where large clusters fill their GPC
    split_distinct: float = 0.766  # for each megabyte that the fullest GPC loads, counting what its CTAs share once
    split_warp: float = 0.0539
    split_latency: float = 0.233  # for each lap of the pipeline
    split_terms: float = 0.265  # for a warpgroup to cut a step of a float32 weight into terms
    split_terms_latency: float = 0.186  # what that adds to a step
    split_slice: float = 0.000157  # to add each partial logit of a further slice
    peer: float = 0.0367  # for each further CTA of a cluster
    select_pass: float = 0.00272  # a warp's latency
    select_packed: float = 0.493  # more, when packed
    select_groups: float = 3.17  # more again, with groups
    select_long: float = 0.0142  # more latency, for each logit of a lane
    select_choice: float = 0.0282  # and for each chosen expert
    select_rank: float = 0.00206  # an SM's throughput, per chosen expert
    tiled_start: float = 2.7
    tiled_step: float = 0.0211
    tiled_distinct: float = 0.00536  # for each megabyte that a GPC loads, counting what its CTAs share once
    tiled_cta: float = 0.00296
    tiled_write: float = 0.385  # for each megabyte of partial logits, unless ping-pong hides it
    tiled_spill: float = 0.75  # how many times the memory's time it takes, for the logits that outgrow all of L2
    tiled_turn: float = 1.65  # for each turn of a warpgroup
    tiled_turn_step: float = 0.025  # and more for each of its steps
    tiled_logit: float = 0.0001  # an SM's throughput, per logit that its warps select from
    tiled_choice: float = 0.00129  # and per chosen expert
    tiled_warp: float = 0.00077  # a warp's latency, per logit
    tiled_slice: float = 0.000234  # and per partial logit
    tiled_team: float = 0.000964  # a team's latency, per logit
    tiled_team_slice: float = 6.92e-5  # and per partial logit
    tiled_team_token: float = 0.144  # an SM's throughput, per team
    tiled_team_choice: float = 0.00307  # and per chosen expert
    decode_start: float = 1.89
    decode_wave: float = 0.25
    decode_round: float = 0.154  # each 512 hidden elements
    decode_multiply: float = 0.0693  # each 128 logits of a tile, in each round and term
    decode_terms: float = 0.0845  # to cut eight experts' float32 weights into terms, in each round
    decode_block: float = 0.0764  # to sum each 128 logits of a tile
    decode_stream: float = 0.862  # the fraction of the memory's time that nothing hides
    decode_l2: float = 0.0547  # for each megabyte that the CTAs read between them
    decode_weight: float = 0.0263  # and for each of the weight
    decode_cta: float = 0.000799
    decode_tma_terms: float = 0.24  # to cut a step of a float32 weight into terms
    decode_tma_crowding: float = 0.538  # the fraction that this adds, where two such tiles may land on one SM
    decode_tma_fill: float = 0.00932  # for each megabyte of the first lap
    decode_tma_publish: float = 0.00987  # for each token of a tile
    decode_gemv: float = 0.365  # a single token's tile, however long
    decode_gemv_step: float = 0.00628  # an SM's time for each of its steps
    decode_collect: float = 0.000369  # per partial logit of a token
    decode_selector: float = 0.0223  # for each further token of a selector
    decode_team: float = 0.865  # in place of all that a lone warp takes to collect and select
    decode_team_collect: float = 0.000162  # per partial logit of a token
    decode_team_token: float = 0.00341  # for each team, which waits beside a CTA that multiplies
    unfused_start: float = 3.85
    unfused_tensor: float = 3.04e6  # cuBLAS's multiply-adds, for an SM
    unfused_stream: float = 0.0749  # how many times the memory's time it takes
    unfused_step: float = 0.0457
    unfused_logit: float = 0.000233  # an SM's time to write a logit, read it again and select
    unfused_terms: float = 7.55  # to store the terms of a float32 weight, and to start the sum of their products
    unfused_products: float = 0.000302  # an SM's time for that sum, per logit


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
    step += tiling.cooperative * c.persistent_cluster_step
    multiply = problem.terms * problem.steps * step * (1 + (tiling.depth < STEP) * c.persistent_half_step)
    pairs = problem.rule.top_k**2 * (2 + (tiling.parts > 1) * tiling.parts**2 / 2)
    per_expert = c.persistent_select + _scoring(problem, c) * c.persistent_score
    select = tiling.experts * per_expert + problem.rule.top_k * c.persistent_choice + pairs * c.persistent_rank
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
    step = _step(step_bytes, option.tile_tokens * option.tile_experts * problem.terms, c)
    if problem.float32_weight:
        step = _overlapped(step, math_warps(option.tile_experts) / 4 * c.split_terms) + c.split_terms_latency / sharing
    step = _overlapped(sharing * step, min(tiles, sharing * card.resident()) * step_bytes / c.l2)
    clusters = ceil_div(min(tiles, sharing * card.resident(cluster)), cluster * _GPCS)
    distinct = 2 * STEP * option.splits * (experts * problem.weight_lines + clusters * option.tile_tokens)
    multiply = steps * _overlapped(step, distinct / 1e6 * c.split_distinct) + steps / option.stages * c.split_latency
    stream, resident = _stream(problem, card, c), sharing * card.resident(cluster)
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
    waves = _waves(stream, tiles, resident, multiply, after)
    fill = min(tiles, resident) * option.stages * step_bytes / 1e6 * c.split_fill
    return c.split_start + option.warps * c.split_warp + fill + waves


def _tiled(option: Tiled, problem: Problem, card: Card, c: Constants) -> float:
    rule, steps = problem.rule, ceil_div(problem.steps, option.splits)
    tiles, logits = option.tiles(problem.tokens, rule.experts), _mean_tokens(option, problem) * option.tile_experts
    step_bytes = 2 * STEP * (option.tile_tokens + option.tile_experts)
    step = _step(step_bytes, logits, c) + c.tiled_step
    wave, write = (c.tiled_turn + steps * c.tiled_turn_step, 0) if tiles > option.ctas else (0, c.tiled_write)
    stream = _stream(problem, card, c)
    tile = steps * step + _laps(option, problem, card, c)
    multiply = _waves(stream, tiles, option.ctas, tile, wave)
    distinct = 2 * STEP * _distinct_lines(option, problem)
    traffic = tiles * (steps * distinct * c.tiled_distinct + 4 * logits * write)

    if option.team:
        latency = rule.experts * (c.tiled_team + option.splits * c.tiled_team_slice)
        per_token = c.tiled_team_token + rule.top_k * c.tiled_team_choice
    else:
        latency = rule.experts * (c.tiled_warp + option.splits * c.tiled_slice)
        per_token = rule.experts * (c.tiled_logit + _scoring(problem, c) * c.score) + rule.top_k * c.tiled_choice
    start = c.tiled_start + min(tiles, option.ctas) * c.tiled_cta
    spill = max(0, 4 * option.workspace(problem.tokens, rule.experts) - 2 * _L2_BYTES) * c.tiled_spill / card.bandwidth
    return start + multiply + spill + traffic / 1e6 + latency + problem.tokens / option.ctas * per_token


def _mean_tokens(option: Tiled, problem: Problem) -> float:
    """The mean size of the busiest SM's tiles."""
    across = option.per_tile_of_tokens(problem.rule.experts)
    waves, full_waves = (ceil_div(rows * across, option.ctas) for rows in tiled.cut_batch(option, problem))
    return option.tile_tokens - 8 * (1 - full_waves / waves)


def _distinct_lines(option: Tiled, problem: Problem) -> float:
    """A CTA's share of the lines that its GPC loads in a step, given the order of tiles in tiled_gemm.cuh."""
    rows, columns = ceil_div(problem.tokens, option.tile_tokens), ceil_div(problem.rule.experts, option.tile_experts)
    sides = (rows, option.tile_tokens), (columns, option.tile_experts)
    (inner, inner_size), (outer, outer_size) = sides if rows <= columns * option.splits else sides[::-1]
    ctas = min(rows * columns * option.splits, option.ctas) / _GPCS
    return inner_size / max(1, min(outer, ctas / inner)) + outer_size / max(1, min(inner, ctas))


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
        latency += min(tiles, resident) * min(steps, option.stages) * layout.stage_bytes / 1e6 * c.decode_tma_fill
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
    multiply = _overlapped(multiply, c.unfused_stream * _stream(problem, card, c)) + problem.steps * c.unfused_step
    per_logit = c.unfused_logit + _scoring(problem, c) * c.score
    select = tokens_per_sm * (rule.experts * per_logit + rule.top_k * c.tiled_choice)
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


def _waves(stream: float, tiles: int, resident: int, multiply: float, after: float) -> float:
    """Tiles run `resident` at a time, and share the memory's bandwidth with those of their wave."""
    full, rest = divmod(tiles, resident)
    per_tile = stream / tiles
    last = _longer(multiply, rest * per_tile) + after if rest else 0
    return full * (_longer(multiply, resident * per_tile) + after) + last


def _step(size: int, logits: float, c: Constants) -> float:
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


def _overlapped(a: float, b: float) -> float:
    """The longer of two things that run at once, and somewhat more when they are close."""
    longer: float = (a**6 + b**6) ** (1 / 6)
    return longer
