"""Problem -> config: which kernel routes a batch, and how its work is cut. Pure functions, with no GPU."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from moe_gate.rule import Rule

KINDS = ("select", "split", "decode", "persistent")
MAX_FUSED_EXPERTS = 1024
MAX_CLUSTER = 16
SMALL_CTAS_PER_SM = 8
"""Of the select and backward kernels."""

_STEP = 64  # hidden elements in a pipeline stage
_SHARED_BYTES = 227 * 1024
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

    kind = "persistent"  # type: ignore[misc]

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.ctas,)

    def records(self, tokens: int, _: int) -> int:
        return _round_up(_ceil_div(tokens, self.tiling.tokens), self.tiling.across) * self.tiling.parts


class Split(NamedTuple):
    """`SplitSchedule` in kernels/router/split.cuh."""

    tile_tokens: int
    tile_experts: int
    splits: int
    stages: int
    warps: int
    packed: bool

    kind = "split"

    @property
    def arguments(self):
        return self

    def cluster(self, experts: int) -> int:
        return self.splits * _ceil_div(experts, self.tile_experts)

    def ctas(self, tokens: int, experts: int) -> int:
        return _ceil_div(tokens, self.tile_tokens) * self.cluster(experts)

    records = ctas


class Decode(NamedTuple):
    tile_tokens: int
    tile_experts: int
    splits: int
    selectors: int

    kind = "decode"

    @property
    def arguments(self):
        return self

    def ctas(self, tokens: int, experts: int) -> int:
        return _ceil_div(tokens, self.tile_tokens) * _ceil_div(experts, self.tile_experts) * self.splits

    def records(self, tokens, experts):
        return self.selectors

    def workspace(self, tokens: int, experts: int) -> int:
        return tokens * self.splits * _round_up(experts, 8)


Option = Persistent | Split | Decode


def persistent_tiling(rule: Rule) -> Tiling | None:
    experts = rule.experts
    if experts <= 128:  # ping-pong: one warpgroup selects while the other multiplies
        return Tiling(64, _round_up(experts, 16), 1, 1)
    if experts <= 256:  # 64-token tiles would load the weight faster than an SM can take it in
        return Tiling(64, _round_up(experts, 16), 2, 1)
    if rule.grouped:
        return None
    parts = 2 if experts <= 512 else 4
    return Tiling(64, _round_up(_ceil_div(experts, parts), 16), 1, parts)


def bucket(tokens: int) -> int:
    """Rounds a token count up to four significant bits, so that few counts need a schedule of their own."""
    return _round_up(tokens, 1 << max(0, tokens.bit_length() - 4))


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, card: Card, prefer: str | None = None) -> Persistent | Split:
    options = list(candidates(problem, card))
    options = [option for option in options if kind(option) == prefer] or options
    return min(options, key=lambda option: cost(option, problem, card))


def kind(option):
    return option.kind


def candidates(problem: Problem, card: Card) -> Iterator[Option]:
    rule, tokens = problem.rule, problem.tokens
    experts, steps = rule.experts, _ceil_div(problem.hidden, _STEP)
    tiling = persistent_tiling(rule)
    if tiling and not (problem.batch_invariant or problem.replay) and (tiling.parts == 1 or steps > 6):
        yield Persistent(tiling, card.resident(tiling.across * tiling.parts))

    for tile_tokens, tile_experts, splits in itertools.product(range(16, 161, 16), (64, 128, 192), range(1, 9)):
        columns = _ceil_div(experts, tile_experts)
        cluster = splits * columns
        if tile_experts - 64 >= _ceil_div(experts, columns) or tile_tokens - 16 >= tokens:
            continue  # a smaller tile does the same work
        if splits > (1 if problem.batch_invariant else steps) or cluster > MAX_CLUSTER or not card.resident(cluster):
            continue
        packed = problem.batch_invariant or _ceil_div(tile_tokens, cluster) > 8
        option = fit(problem, Split(tile_tokens, tile_experts, splits, 0, 0, packed))
        if option:
            yield option

    if problem.hidden % 8 == 0 and not problem.batch_invariant:
        for tile, splits in itertools.product(((16, 8), (16, 16), (16, 32), (32, 32), (32, 48)), range(1, 9)):
            option = Decode(*tile, splits, 0)
            spare = card.resident(1) - option.ctas(tokens, experts)
            option = option._replace(selectors=max(_ceil_div(tokens, 8), min(spare, _ceil_div(tokens, 2))))
            if splits <= steps and option.workspace(tokens, experts) <= 2**18 and tile[1] < 2 * max(8, experts):
                yield option


def fit(problem: Problem, option: Split, budget: int = _SHARED_BYTES) -> Split | None:
    """Fills in the stages and warpgroups, or returns None if shared memory cannot hold the option."""
    experts, cluster = problem.rule.experts, option.cluster(problem.rule.experts)
    owned = _ceil_div(option.tile_tokens, cluster)
    rows_per_warp = (4 if experts <= 256 else 2 if experts <= 512 else 1) if option.packed else 1
    warps = max(option.tile_experts // 16 + 1, min(16, _ceil_div(owned, rows_per_warp)))

    columns = _round_up(experts, 128)
    budget -= 2048 + 12 * columns
    scratch = max(4 * columns + 16, 4 * 8 * (_round_up(2 * problem.rule.top_k + 6, 32) + 2))
    epilogue = 4 * (option.tile_tokens + (cluster - 1) * owned) * (option.tile_experts + 4)
    weight_rows = min(option.tile_experts, _round_up(experts, 8))
    room = (budget // 128 - (option.tile_experts - weight_rows)) // (weight_rows + option.tile_tokens)
    stages = min(_ceil_div(_ceil_div(problem.hidden, _STEP), option.splits), room, _MAX_STAGES)
    if epilogue + warps * scratch > budget or room < 2:
        return None
    return option._replace(stages=stages, warps=warps)


def cost(option: Option, problem: Problem, card: Card) -> float:
    experts, tokens, steps = problem.rule.experts, problem.tokens, _ceil_div(problem.hidden, _STEP)
    stream = 2 * problem.hidden * (tokens + experts) / 3.0e6
    if isinstance(option, Persistent):
        t = option.tiling
        waves = _ceil_div(option.records(tokens, experts), option.ctas)
        step = max((t.tokens + t.experts) * 128 / 115e3, t.tokens * t.experts / 52e3)
        return 4 + max(stream, waves * (steps * step + (4 if t.cooperative else 0)))
    rows, present = min(option.tile_experts, experts), min(tokens, option.tile_tokens)
    if isinstance(option, Decode):
        waves = _ceil_div(option.ctas(tokens, experts) + option.selectors, card.resident(1))
        load = waves * (rows + present) * 2 * problem.hidden / option.splits / 90e3
        return 2.3 + max(load, stream / 2) + 0.05 * option.splits + tokens * 1e-3
    cluster = option.cluster(experts)
    waves = _ceil_div(option.ctas(tokens, experts), card.resident(cluster))
    step = max((option.tile_tokens + rows) * 128 / 100e3, option.tile_tokens * option.tile_experts / 48e3, 0.145)
    after = present * rows * 4 / 40e3 * (1 - 1 / cluster) + _ceil_div(present, cluster) * experts * 1.5e-4
    after += 0.8 + 0.5 * (cluster > 1)
    return 2 + after + max(stream, waves * (_ceil_div(steps, option.splits) * step + after + 1) - after - 1)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, b: int) -> int:
    return _ceil_div(a, b) * b
