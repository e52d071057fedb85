"""Problem -> config: which kernel routes a batch, and how its work is cut. Pure functions, with no GPU."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.router import decode, split, team, tiled
from moe_gate.cuda.router.cost import microseconds
from moe_gate.cuda.router.options import (
    HALF_SHARED_BYTES,
    MAX_CLUSTER,
    SHARED_BYTES,
    STEP,
    TILED_EXPERTS,
    Card,
    Decode,
    Option,
    Persistent,
    Problem,
    Residency,
    Split,
    Tiled,
    Tiling,
    Unfused,
    math_warps,
    packed_rows,
)
from moe_gate.rule import Rule

KINDS = ("select", "decode", "split", "tiled", "persistent")
MAX_FUSED_EXPERTS = 1024
MAX_BLACKWELL_EXPERTS = 256
LARGE_BATCH = 2**16
"""From this many tokens on, the split and persistent kernels no longer compete. The cost model is fitted no further."""
SMALL_CTAS_PER_SM = 8
"""How many CTAs of the select kernel, or of the backward kernel, an SM gets."""

_MAX_WORKSPACE = 2**19


def persistent_tiling(rule: Rule) -> Tiling | None:
    """It depends on the rule alone, so a gate needs one CUTLASS build."""
    experts = rule.experts
    if experts <= 128:  # Ping-pong: one warpgroup selects while the other multiplies.
        return Tiling(64, round_up(experts, 16), 1, 1)
    if experts <= 256:  # Tiles of 64 tokens would want the weight faster than an SM can take it in.
        return Tiling(128, round_up(experts, 16), 2, 1)
    if rule.grouped:
        return None
    parts = 2 if experts <= 512 else 4
    width = round_up(ceil_div(experts, parts), 16)
    # The node's lists, each with the other parts' best K, its messages and its tables. The stages get what they leave.
    entries = ((parts - 1) * rule.top_k + 1) // 4 * 4 + round_up(rule.top_k + 10, 4) + 2
    node = 512 * (entries + 2 * parts + 1) + (8 * parts + 4) * width
    stage = 2 * STEP * (128 + width)
    if node + 3 * stage + 18 * 1024 > SHARED_BYTES:
        return None
    if node + 4 * stage <= SHARED_BYTES:
        return Tiling(128, width, 1, parts)
    # The tensor cores hold two stages at a time, and would wait for the one that is left. Smaller ones free more.
    return Tiling(128, width, 1, parts, depth=STEP // 2, stages=(SHARED_BYTES - node - 2048) // (stage // 2))


def may_choose_unfused(problem: Problem) -> bool:
    """cuBLAS seldom gains on narrower gates, which are spared the select kernel's build."""
    return problem.rule.experts > (64 if problem.float32_weight else 256) and not problem.batch_invariant


def select_ctas_per_sm(rule: Rule) -> int:
    """Each CTA fills its own tables, which for a wide gate costs more than further CTAs gain."""
    return SMALL_CTAS_PER_SM if rule.experts <= 128 else SMALL_CTAS_PER_SM // 2


def blackwell_tiling(rule: Rule, selection_bias: bool) -> Tiling:
    """A thread takes a whole row if it has the registers: for the logits, for any keys, and for the short list."""
    width = round_up(rule.experts, 16)
    if width <= 128 and rule.top_k <= 8 and not (selection_bias or rule.grouped):
        return Tiling(128, width, 1, 1, lanes=1)
    return Tiling(64, width, 2 if width > 128 else 1, 1)


def bucket(tokens: int) -> int:
    """Rounds a token count up to five significant bits, so that few counts need a schedule of their own.

    A large count keeps six, so that 132 tiles of 8, 16, ... 256 tokens are not rounded up to a second wave.
    """
    return round_up(tokens, 1 << max(0, tokens.bit_length() - (6 if tokens > 1024 else 5)))


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, card: Card, prefer: str | None = None) -> Option:
    """The option that should be fastest, among those of the kind `prefer` if there are any."""
    options = list(candidates(problem, card))
    if not options:
        raise ValueError(
            f"The router needs larger clusters for {problem.rule.experts} experts than this stream's green context "
            "allows. Give the context at least 8 SMs, and split it without ignoring their co-scheduling."
        )
    kinds = {prefer}
    if prefer is None and problem.tokens >= LARGE_BATCH:
        # The persistent kernel cannot replay, and the split kernel reads a float32 weight a third less.
        splits = problem.replay or (problem.float32_weight and problem.rule.experts <= 128)
        kinds = {"split" if splits else "persistent", "tiled", "select"}
    options = [option for option in options if option.kind in kinds] or options
    return min(options, key=lambda option: microseconds(option, problem, card))


def candidates(problem: Problem, card: Card) -> Iterator[Option]:
    # Only the split kernel is batch invariant: unsplit and packed, it sums in one order whatever its tile.
    yield from _splits(problem, card)
    if problem.batch_invariant:
        return
    if problem.hidden % 8 == 0:
        yield from _decodes(problem, card)
    if tiled.may_serve(problem):
        yield from _tileds(problem, card)
    if may_choose_unfused(problem):
        yield Unfused()
    tiling = persistent_tiling(problem.rule)
    # Parts keep in step through a mainloop that is longer than their pipeline, of six steps at most.
    if tiling and not problem.replay and (tiling.parts == 1 or problem.steps > 6):
        ctas = card.resident(tiling.across * tiling.parts)
        if ctas:
            yield Persistent(tiling, ctas)


def _decodes(problem: Problem, card: Card) -> Iterator[Decode]:
    tokens, experts = problem.tokens, problem.rule.experts
    for tile, splits in itertools.product(decode.tiles(problem), range(1, min(8, problem.steps) + 1)):
        bare = Decode(*tile, splits, stages=0, selectors=0)
        is_half_full = bare.tile_experts < 2 * max(8, experts) and bare.tile_tokens < 2 * max(16, tokens)
        if is_half_full and (tokens == 1 or not bare.is_gemv) and bare.workspace(tokens, experts) <= _MAX_WORKSPACE:
            idle = card.resident() - bare.tiles(tokens, experts)
            selectors = max(ceil_div(tokens, 8), min(idle, ceil_div(tokens, 2)))
            depths = {decode.most_stages(bare, problem, room) for room in (HALF_SHARED_BYTES, SHARED_BYTES)}
            for stages in sorted(depths - {0}):
                yield Decode(*tile, splits, stages, selectors)
                if tokens <= 2 * card.resident() and team.may_serve(problem.rule):
                    yield Decode(*tile, splits, stages, tokens, team=True)


def _tileds(problem: Problem, card: Card) -> Iterator[Tiled]:
    """Only a batch that takes one wave of tiles is cut along the hidden dimension."""
    sms, tokens, experts = card.resident(), problem.tokens, problem.rule.experts
    teams = (False, True) if tokens <= 5 * sms and team.may_serve(problem.rule) else (False,)
    cuts = range(1, min(8, problem.steps) + 1)
    for splits, tile_tokens, as_team in itertools.product(cuts, _useful(tiled.ONE_WAVE_SIZES, tokens), teams):
        option = Tiled(tile_tokens, TILED_EXPERTS, splits, 0, sms, as_team)
        if (0 if splits == 1 else sms / 2) < option.tiles(tokens, experts) <= sms:
            yield tiled.with_most_stages(option, problem)
    for tile_tokens in _useful(tiled.PING_PONG_SIZES, tokens):
        option = Tiled(tile_tokens, TILED_EXPERTS, 1, 0, sms)
        if option.tiles(tokens, experts) > sms:
            yield tiled.with_most_stages(option, problem)


def _useful(sizes: Iterable[int], tokens: int) -> list[int]:
    """Of the sizes of a tile that cut the batch into as many tiles, only the smallest is of use."""
    return sorted({ceil_div(tokens, size): size for size in sorted(sizes, reverse=True)}.values())


def _splits(problem: Problem, card: Card) -> Iterator[Split]:
    experts, most_splits = problem.rule.experts, 1 if problem.batch_invariant else min(8, problem.steps)
    for tile_experts, splits in itertools.product((64, 128, 192, 256), range(1, most_splits + 1)):
        columns = ceil_div(experts, tile_experts)
        cluster = columns * splits
        if tile_experts - 64 >= ceil_div(experts, columns) or cluster > MAX_CLUSTER or not card.resident(cluster):
            continue
        for tile_tokens in _useful(split.token_sizes(tile_experts, problem), problem.tokens):
            if splits == 1 or ceil_div(problem.tokens, tile_tokens) * cluster <= card.resident(cluster):
                yield from _fitted(problem, tile_tokens, tile_experts, splits, cluster)


def _fitted(problem: Problem, tile_tokens: int, tile_experts: int, splits: int, cluster: int) -> Iterator[Split]:
    """The ways to give a tile its warps and shared memory."""
    rule, owned = problem.rule, ceil_div(tile_tokens, cluster)
    for packed in (True,) if problem.batch_invariant or owned > 16 else (True, False):
        warps = max(math_warps(tile_experts) + 1, min(16, ceil_div(owned, packed_rows(rule.experts) if packed else 1)))
        bare = Split(tile_tokens, tile_experts, splits, 0, warps, packed)
        for shared_bytes in (SHARED_BYTES, HALF_SHARED_BYTES) if warps <= 8 else (SHARED_BYTES,):
            room = split.most_stages(bare, problem, shared_bytes)
            if room >= 4 - problem.float32_weight and split.lay_out(bare, problem).shared_bytes <= shared_bytes:
                yield Split(
                    tile_tokens, tile_experts, splits, min(ceil_div(problem.steps, splits), room), warps, packed
                )


def struct_of(option: Persistent | Split | Tiled | Decode, problem: Problem) -> tuple[int, ...]:
    """The option as its kernel takes it."""
    if isinstance(option, Tiled):
        return tiled.lay_out(option, problem)
    if isinstance(option, Split):
        return split.lay_out(option, problem)
    return decode.lay_out(option, problem) if isinstance(option, Decode) else Residency(option.ctas)
