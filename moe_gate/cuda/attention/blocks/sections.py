"""What both passes share: their tiling, how the queries are cut up to bound the scratch memory, and the sort.

kernels/attention/blocks/problem.cuh says what a query, a slot, a chunk and a section are.
"""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.attention.operands import HeadTensor, count_sequences, readable, window_field
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.kernel import Launcher, config_struct
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Pointer, address, contiguous, pack
from moe_gate.options import AttentionOptions

BLOCK_SIZES = HEAD_DIMS = (64, 128)
LEAST_SCRATCH = 2**24
"""The bytes that any call may use, so that a small one needs few launches."""

_SORT_BYTES = 64  # for each slot: its label, span and place, and what `torch.sort` needs
_MOST_INDICES = 2**30
_CACHED_BYTES = 2**24  # of a chunk's queries, which stay in L2 while its blocks gather them
_ROWS_PER_BLOCK = 1024  # With fewer in a chunk, fetching the blocks costs more than missing L2 does.


class Tiling(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    """Of the keys and of the values."""
    block_size: int

    @property
    def name(self) -> str:
        return f"blocks of {self.block_size} keys and {self.dtype} heads of up to {self.head_dim}"

    def config(self, step_rows: int, query_stages: int, value_stages: int) -> str:
        return config_struct(
            "Config",
            kDtype=DTYPE_NAMES[self.dtype],
            kHeadDim=self.head_dim,
            kValueDim=self.head_dim,
            kBlockKeys=self.block_size,
            kBlockQueries=step_rows,
            kQueryStages=query_stages,
            kKeyStages=2,
            kValueStages=value_stages,
        )


def tilings(dtype: torch.dtype) -> list[Tiling]:
    return [Tiling(dtype, head_dim, block_size) for head_dim in HEAD_DIMS for block_size in BLOCK_SIZES]


def tiling_for(dtype: torch.dtype, head_dim: int, value_dim: int, block_size: int) -> Tiling:
    return Tiling(dtype, next(size for size in HEAD_DIMS if size >= max(head_dim, value_dim)), block_size)


class Section(NamedTuple):
    q: Annotated[bytes, HeadTensor]
    k: Annotated[bytes, HeadTensor]
    v: Annotated[bytes, HeadTensor]
    blocks: Pointer
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    seqused_k: Pointer
    labels: Pointer
    spans: Pointer
    places: Pointer
    order: Pointer
    counts: Pointer
    parts: Pointer
    sequences: Int
    causal: Int
    window: Int
    top_k: Int
    block_size: Int
    scale: Float
    first_query: Int
    queries: Int
    chunk_queries: Int
    resident_ctas: Int


class Cuts(NamedTuple):
    top_k: int
    queries: int
    section_queries: int
    chunk_queries: int
    chunk_rows: int


def cut(q: Tensor, k: Tensor, options: AttentionOptions, tiling: Tiling, held_bytes: int, stretch: int = 1) -> Cuts:
    """Keeps the scratch memory, `held_bytes` of which the caller has already, within three times the size of `q`.

    Within that, a chunk is `stretch` times as long as suits the forward pass.
    """
    assert options.blocks is not None
    (batch, length, heads, _), (_, keys, key_heads, _), top_k = q.shape, k.shape, options.blocks.shape[-1]
    if (labels := batch * key_heads * keys + 1) > _MOST_INDICES:
        raise ValueError(f"k has {labels - 1} keys times heads, but with blocks the kernel takes under {_MOST_INDICES}")
    queries, group = batch * key_heads * length, heads // key_heads
    scratch, rows = max(6 * q.numel() - held_bytes, LEAST_SCRATCH), top_k * group
    sortable = min(scratch // 4 // _SORT_BYTES, _MOST_INDICES) // top_k
    storable = min(scratch * 7 // 10 // (2 * tiling.head_dim + 4), _MOST_INDICES) // rows
    wanted = max(_CACHED_BYTES // (2 * group * tiling.head_dim), keys // tiling.block_size * _ROWS_PER_BLOCK // rows)
    chunk = ceil_div(queries, ceil_div(queries, max(min(stretch * wanted, storable, sortable), 1)))
    return Cuts(top_k, queries, chunk * max(min(sortable // chunk, _MOST_INDICES // labels), 1), chunk, chunk * rows)


def sections(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, tiling: Tiling, cuts: Cuts, label: Launcher, sort: bool
) -> Iterator[bytes]:
    """Labels and sorts each section's slots, and yields its `Section`, whose memory lasts until the next."""
    top_k, sequences = cuts.top_k, count_sequences(q, k, options.cu_seqlens_q)
    operands = [readable(each) for each in (q, k, v)]
    integers = [contiguous(each) for each in (options.blocks, *options[:3])]
    parts = q.new_empty(cuts.chunk_rows, tiling.head_dim)
    for first in range(0, cuts.queries, cuts.section_queries):
        queries = min(cuts.queries - first, cuts.section_queries)
        labels, spans, places = q.new_empty((3, queries * top_k), dtype=torch.int32)
        counts = labels.new_zeros(ceil_div(queries, cuts.chunk_queries)) if sort else None
        section = Section._make(
            [
                *(fields for _, fields in operands),
                *map(address, (*integers, labels, spans, places, None, counts, parts)),
                *(sequences, options.causal, window_field(options.window), top_k, tiling.block_size, options.scale),
                *(first, queries, cuts.chunk_queries, usable_sms(q.get_device())),
            ]
        )
        label(*section)
        if sort:
            labels, order = labels.sort(stable=True)
            section = section._replace(labels=labels.data_ptr(), order=order.data_ptr())
        yield pack(section)
