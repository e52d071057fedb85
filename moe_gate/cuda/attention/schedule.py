"""Attention's problem -> config: the tile, the packing of heads, the split of the keys and the scheduler."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from moe_gate.cuda.integers import ceil_div

# In the order of `Schedule` in kernels/attention/problem.cuh.
SCHEDULERS = ("single", "static", "longest_first", "ragged")
MAX_SPLITS = 32

_TILE_OVERHEAD = 4  # What a tile costs to start, write and merge, in blocks of keys.
_TILES_PER_SM = 3  # With fewer, the backward kernel's longest tiles finish well after the rest.


class ForwardTiling(NamedTuple):
    warpgroups: int
    """Each takes 64 queries."""
    block_keys: int
    stages: int
    query_stages: int


class BackwardTiling(NamedTuple):
    block_keys: int
    block_queries: int
    key_stages: int
    out_stages: int
    """Of the result's gradient."""


class Tiling(NamedTuple):
    head_dim: int
    value_dim: int
    forward: ForwardTiling
    backward: BackwardTiling

    @property
    def name(self) -> str:
        return str(self.head_dim) if self.head_dim == self.value_dim else f"{self.head_dim} and {self.value_dim}"


# A narrow head has as many exponentials for half the GEMM work, so a third warpgroup helps to hide them. Wide heads
# have the blocks and stages that fit in shared memory.
TILINGS = (
    Tiling(64, 64, ForwardTiling(3, 128, 4, 2), BackwardTiling(128, 128, 2, 2)),
    Tiling(128, 128, ForwardTiling(2, 128, 2, 2), BackwardTiling(128, 64, 2, 2)),
    Tiling(192, 128, ForwardTiling(2, 128, 2, 1), BackwardTiling(128, 64, 1, 2)),
    Tiling(256, 256, ForwardTiling(2, 64, 2, 1), BackwardTiling(64, 64, 1, 1)),
)


class Problem(NamedTuple):
    sequences: int
    queries: int
    """Of each sequence, or of all together if they are packed. So are `keys`."""
    keys: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    packed: bool
    causal: bool
    window: int | None
    seqused: bool


class Schedule(NamedTuple):
    scheduler: str
    pack: int
    """Query heads in one tile."""
    splits: int
    section_rows: int
    """Packs of heads whose keys and values share the L2."""


_forced: dict[str, str | int] = {}


@contextlib.contextmanager
def force_attention_schedule(scheduler: str | None = None, splits: int | None = None) -> Iterator[None]:
    """For tests and benchmarks. Packed sequences keep the ragged scheduler, which serves nothing else."""
    if scheduler not in (None, *SCHEDULERS[:3]) or splits not in (None, *range(1, MAX_SPLITS + 1)):
        raise ValueError(f"{scheduler=} must be one of {SCHEDULERS[:3]}, and {splits=} from 1 to {MAX_SPLITS}")
    before = dict(_forced)
    _forced.update({name: value for name, value in (("scheduler", scheduler), ("splits", splits)) if value})
    choose.cache_clear()
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(before)
        choose.cache_clear()


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """For checks and benchmarks. PyTorch then also fills new memory with NaN, so that whatever is not written shows."""
    before, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


@functools.cache
def tiling_for(head_dim: int, value_dim: int) -> Tiling:
    return next(tiling for tiling in TILINGS if head_dim <= tiling.head_dim and value_dim <= tiling.value_dim)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, sms: int, l2_bytes: int) -> Schedule:
    tiling, group = tiling_for(problem.head_dim, problem.value_dim).forward, problem.heads // problem.key_heads
    sequences, queries, keys = problem.sequences, problem.queries, problem.keys
    if problem.packed:  # Only the device knows the lengths, so go by their mean.
        sequences, queries, keys = min(sequences, queries), ceil_div(queries, sequences), ceil_div(keys, sequences)

    def count_tiles(pack: int) -> int:
        return sequences * problem.heads // pack * ceil_div(queries, 64 * tiling.warpgroups // pack)

    pack = min((pack for pack in range(min(group, 64), 0, -1) if group % pack == 0), key=count_tiles)
    tiles, blocks = count_tiles(pack), ceil_div(min(keys, problem.window or keys), tiling.block_keys)

    def cost(splits: int) -> int:
        return ceil_div(tiles * splits, sms) * (ceil_div(blocks, splits) + _TILE_OVERHEAD)

    splits = int(_forced.get("splits", 1 if tiles > 0.8 * sms else min(range(1, MAX_SPLITS + 1), key=cost)))
    if problem.packed:
        return Schedule("ragged", pack, splits, 1)
    uneven = problem.seqused or (problem.causal and queries > 1)
    scheduler = "single" if tiles * splits <= sms else "longest_first" if uneven else "static"
    # Both halves of the L2 may hold a copy of a line, and queries and results pass through it too.
    key_heads = max(1, l2_bytes // 3 // (2 * max(keys, 1) * (problem.head_dim + problem.value_dim)))
    section_rows = min(key_heads * group, sequences * problem.heads) // pack
    return Schedule(str(_forced.get("scheduler", scheduler)), pack, splits, section_rows)


@functools.lru_cache(maxsize=1024)
def choose_backward(problem: Problem, sms: int, l2_bytes: int) -> tuple[int, int]:
    """The query heads in one tile, and the packs of heads whose queries and gradients share the L2.

    A tile that takes all the heads of its keys completes their gradient. Where such tiles are too few to balance the
    card, each takes fewer heads, and their results are added afterwards.
    """
    tiling, group = tiling_for(problem.head_dim, problem.value_dim).backward, problem.heads // problem.key_heads
    blocks = ceil_div(problem.keys, tiling.block_keys) * (1 if problem.packed else problem.sequences)
    packs = (pack for pack in range(group, 1, -1) if group % pack == 0)
    pack = next((pack for pack in packs if blocks * problem.heads // pack >= _TILES_PER_SM * sms), 1)
    row_bytes = pack * problem.queries * (6 * problem.head_dim + 2 * problem.value_dim)
    return pack, min(max(1, l2_bytes // row_bytes), problem.sequences * problem.heads // pack)
