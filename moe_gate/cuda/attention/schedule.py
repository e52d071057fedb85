"""Attention's problem -> config: the tile, the packing of heads, the split of the keys and the scheduler."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from moe_gate.cuda.integers import ceil_div

# In the order of `Schedule` in kernels/attention/problem.cuh.
SCHEDULERS = ("single", "static", "longest_first", "ragged")
MAX_SPLITS = 32

_TILE_OVERHEAD = 4  # What a tile costs to start, write and merge, in blocks of keys.


class Tiling(NamedTuple):
    head_dim: int
    warpgroups: int
    """Each takes 64 queries."""
    block_keys: int
    stages: int


# A narrow head has as many exponentials for half the GEMM work, so a third warpgroup helps to hide them.
TILINGS = (Tiling(64, 3, 128, 4), Tiling(128, 2, 128, 2))


class Problem(NamedTuple):
    sequences: int
    queries: int
    """Of each sequence, or of all together if they are packed. So are `keys`."""
    keys: int
    heads: int
    key_heads: int
    head_dim: int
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


def tiling_for(head_dim: int) -> Tiling:
    return next(tiling for tiling in TILINGS if head_dim <= tiling.head_dim)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, sms: int, l2_bytes: int) -> Schedule:
    tiling, group = tiling_for(problem.head_dim), problem.heads // problem.key_heads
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
    key_heads = max(1, l2_bytes // 3 // (4 * max(keys, 1) * problem.head_dim))
    section_rows = min(key_heads * group, sequences * problem.heads) // pack
    return Schedule(str(_forced.get("scheduler", scheduler)), pack, splits, section_rows)
