"""How the queries are cut up, so that the scratch memory stays within three times the size of `q`.

kernels/attention/blocks/problem.cuh says what a query, a slot, a plane, a chunk and a section are.
"""

from typing import NamedTuple

from torch import Tensor

from moe_gate.cuda.integers import ceil_div

LEAST_SCRATCH = 2**24
"""The bytes that any call may use, so that a small one needs few launches."""

SLOT_BYTES = 20  # its sorted label, its place in that order, its span and its part's place
SORTING_BYTES = 48  # for each slot while `torch.sort` runs. The parts do not exist then.
_MOST_INDICES = 2**30
_CACHED_BYTES = 2**24  # of a chunk's queries, which stay in L2 while its blocks gather them
_ROWS_PER_BLOCK = 1024  # With fewer in a chunk, fetching the blocks costs more than missing L2 does.


class Needs(NamedTuple):
    """What a pass asks for, besides room for the sort and the parts."""

    held_bytes: int
    plane_bytes: int = 0
    """For each plane of a chunk."""
    stretch: int = 1
    """Where there is room, a chunk is this many times as long as suits the forward pass."""


class Cuts(NamedTuple):
    """Of `[planes, length]` queries. The last three fields are those of `Section`."""

    planes: int
    length: int
    section_chunks: int
    chunk_planes: int
    plane_chunks: int
    chunk_queries: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.planes, self.chunk_planes) * self.plane_chunks

    def first_query(self, chunk: int) -> int:
        plane = min(chunk // self.plane_chunks * self.chunk_planes, self.planes)
        return plane * self.length + chunk % self.plane_chunks * self.chunk_queries


def cut(q: Tensor, k: Tensor, top_k: int, block_size: int, part_dim: int, needs: Needs) -> Cuts:
    """A row of a part has `part_dim` elements."""
    (batch, length, heads, _), (_, keys, key_heads, _) = q.shape, k.shape
    planes, group, limit = batch * key_heads, heads // key_heads, max(3 * q.nbytes, LEAST_SCRATCH)
    free = limit - needs.held_bytes
    most_planes = max(min(planes, _MOST_INDICES // keys, free // 3 // max(needs.plane_bytes, 1)), 1)
    free -= most_planes * needs.plane_bytes
    # Needs that leave less than an eighth of the limit come on top of it. A sixteenth of the room is for small arrays.
    room = (free if free >= limit // 8 else limit) * 15 // 16

    rows, sortable = top_k * group, min(min(room // SORTING_BYTES, _MOST_INDICES) // top_k, planes * length)
    storable = min((room - SLOT_BYTES * top_k * sortable) // (2 * part_dim + 4), _MOST_INDICES) // rows
    wanted = max(_CACHED_BYTES // (2 * group * part_dim), keys // block_size * _ROWS_PER_BLOCK // rows)
    most_queries = min(needs.stretch * wanted, storable, sortable, most_planes * length)

    chunk_planes = _even_share(planes, most_queries // length)
    chunk_queries = _even_share(chunk_planes * length, most_queries)
    cuts = Cuts(planes, length, 1, chunk_planes, ceil_div(length, chunk_queries), chunk_queries)
    most_chunks = cuts.chunks if sortable == planes * length else sortable // chunk_queries
    most_chunks = min(most_chunks, _MOST_INDICES // (chunk_planes * keys + 1))
    return cuts._replace(section_chunks=_even_share(cuts.chunks, most_chunks))


def _even_share(total: int, most: int) -> int:
    """The size of the fewest and most equal pieces that have at most `most` each, and at least 1."""
    return ceil_div(total, ceil_div(total, max(most, 1)))
