"""Problem -> config: which kernel routes a batch, and how its work is cut. Pure functions, with no GPU."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from moe_gate.rule import Rule

KINDS = ("select", "split", "scatter", "persistent")
MAX_FUSED_EXPERTS = 1024
MAX_CLUSTER = 16
SMALL_CTAS_PER_SM = 8
"""Of the select and backward kernels."""

_STEP = 64  # hidden elements in a pipeline stage
_SHARED_BYTES = 227 * 1024
_COUNTERS = 64
_MAX_STAGES = 32


class Card(NamedTuple):
    clusters: tuple[int, ...]
    """How many clusters of 1, 2, ... 16 CTAs are resident at once, a CTA to an SM."""

    def resident(self, cluster: int) -> int:
        return self.clusters[cluster - 1] * cluster


class Problem(NamedTuple):
    rule: Rule
    tokens: int
    hidden: int
    batch_invariant: bool = False
    replay: bool = False


class Tiling(NamedTuple):
    """The persistent kernel's CTA tile, and its cluster of `across` tiles of tokens by `parts` of the experts."""

    tokens: int
    experts: int
    across: int
    parts: int

    @property
    def cooperative(self) -> bool:
        return self.tokens == 128


class Persistent(NamedTuple):
    tiling: Tiling
    ctas: int

    def records(self, tokens: int, _: int) -> int:
        return _round_up(_ceil_div(tokens, self.tiling.tokens), self.tiling.across) * self.tiling.parts


class Split(NamedTuple):
    """`SplitSchedule` in kernels/router/split.cuh."""

    tile_tokens: int
    tile_experts: int
    splits: int
    scattered: bool
    stages: int
    warpgroups: int
    packed: bool

    def cluster(self, experts: int) -> int:
        return self.splits * (1 if self.scattered else _ceil_div(experts, self.tile_experts))

    def ctas(self, tokens: int, experts: int) -> int:
        return _ceil_div(tokens, self.tile_tokens) * _ceil_div(experts, self.tile_experts) * self.splits

    def records(self, tokens: int, experts: int) -> int:
        return _ceil_div(tokens, self.tile_tokens) * self.cluster(experts)

    def workspace(self, tokens: int, experts: int) -> int:
        return tokens * _pitch(experts) + _COUNTERS if self.scattered else 0


def persistent_tiling(rule: Rule) -> Tiling | None:
    experts = rule.experts
    if experts <= 128:  # ping-pong: one warpgroup selects while the other multiplies
        return Tiling(64, _round_up(experts, 16), 1, 1)
    if experts <= 256:  # 64-token tiles would load the weight faster than an SM can take it in
        return Tiling(128, _round_up(experts, 16), 2, 1)
    if rule.grouped:
        return None
    parts = 2 if experts <= 512 else 4
    return Tiling(128, _round_up(_ceil_div(experts, parts), 16), 1, parts)


def choose(problem: Problem, card: Card, prefer: str | None = None) -> Persistent | Split:
    options = list(candidates(problem, card))
    options = [option for option in options if kind(option) == prefer] or options
    return min(options, key=lambda option: cost(option, problem, card))


def kind(option: Persistent | Split) -> str:
    return "persistent" if isinstance(option, Persistent) else "scatter" if option.scattered else "split"


def candidates(problem: Problem, card: Card) -> Iterator[Persistent | Split]:
    rule, tokens = problem.rule, problem.tokens
    experts, steps = rule.experts, _ceil_div(problem.hidden, _STEP)
    tiling = persistent_tiling(rule)
    if tiling and not (problem.batch_invariant or problem.replay) and (tiling.parts == 1 or steps > 6):
        yield Persistent(tiling, card.resident(tiling.across * tiling.parts))

    for tile_tokens, tile_experts, splits, scattered in itertools.product(
        (8, 16, 32, 64, 128), (64, 128, 192, 256), (1, 2, 3, 4, 6, 7, 8, 16), (False, True)
    ):
        columns = _ceil_div(experts, tile_experts)
        cluster = splits * (1 if scattered else columns)
        if tile_experts - 64 >= _ceil_div(experts, columns) or tile_tokens >= 2 * max(tokens, 8):
            continue  # a smaller tile does the same work
        if splits > (1 if problem.batch_invariant else steps) or cluster > MAX_CLUSTER or not card.resident(cluster):
            continue
        if scattered and (columns == 1 or _ceil_div(tokens, tile_tokens) * splits > _COUNTERS):
            continue
        owned = _ceil_div(min(tokens, tile_tokens), cluster)
        packed = problem.batch_invariant or owned > 8
        option = fit(problem, Split(tile_tokens, tile_experts, splits, scattered, 0, 0, packed))
        if option:
            yield option


def fit(problem: Problem, option: Split, budget: int = _SHARED_BYTES) -> Split | None:
    """Fills in the stages and warpgroups, or returns None if shared memory cannot hold the option."""
    experts, cluster = problem.rule.experts, option.cluster(problem.rule.experts)
    owned = _ceil_div(min(problem.tokens, option.tile_tokens), cluster)
    rows_per_warp = 32 // _lanes(experts) if option.packed else 1
    warpgroups = max(option.tile_experts // 64, min(4, _ceil_div(owned, 4 * rows_per_warp)))

    budget -= 2048 + 12 * _round_up(experts, 32)
    summed = 0 if option.scattered or cluster == 1 else _ceil_div(option.tile_tokens, cluster)
    scratch = max(4 * _pitch(experts), rows_per_warp * 8 * (_round_up(2 * problem.rule.top_k + 6, 32) + 2))
    epilogue = 4 * (option.tile_tokens * (option.tile_experts + 4) + summed * _pitch(experts))
    weight_rows = min(option.tile_experts, _round_up(experts, 8))
    room = (budget // 128 - (option.tile_experts - weight_rows)) // (weight_rows + option.tile_tokens)
    stages = min(_ceil_div(_ceil_div(problem.hidden, _STEP), option.splits), room, _MAX_STAGES)
    if epilogue + (4 * warpgroups + 1) * scratch > budget or room < 2:
        return None
    return option._replace(stages=stages, warpgroups=warpgroups)


def cost(option: Persistent | Split, problem: Problem, card: Card) -> float:
    experts, tokens, steps = problem.rule.experts, problem.tokens, _ceil_div(problem.hidden, _STEP)
    stream = 2 * problem.hidden * (tokens + experts) / 3.0e6
    if isinstance(option, Persistent):
        t = option.tiling
        waves = _ceil_div(option.records(tokens, experts), option.ctas)
        step = max((t.tokens + t.experts) * 128 / 115e3, t.tokens * t.experts / 52e3)
        return 4 + max(stream, waves * (steps * step + (2.5 if t.cooperative else 0)))
    cluster = option.cluster(experts)
    waves = _ceil_div(option.ctas(tokens, experts), card.resident(cluster))
    rows = min(option.tile_experts, experts)
    present = min(tokens, option.tile_tokens)
    step = max((option.tile_tokens + rows) * 128 / 115e3, option.tile_tokens * option.tile_experts / 52e3, 0.05)
    after = present * rows * 4 / 30e3 * (cluster > 1) + _ceil_div(present, cluster) * experts * 2e-4
    after += 0.5 + 0.4 * (cluster > 1) + 1.0 * option.scattered
    return 1.5 + after + max(stream, waves * (_ceil_div(steps, option.splits) * step + after + 1) - after - 1)


def _lanes(experts: int) -> int:
    return 8 if experts <= 192 else 16 if experts <= 384 else 32


def _pitch(experts: int) -> int:
    return _round_up(experts, 32) + 8


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, b: int) -> int:
    return _ceil_div(a, b) * b
