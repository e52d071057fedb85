"""What both passes share: their tiling, and the loop that sorts and launches one section of the queries at a time."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.attention.blocks.cuts import Needs, cut
from moe_gate.cuda.attention.operands import HeadTensor, count_sequences, readable, window_field
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.kernel import Launcher, config_struct
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Pointer, address, contiguous, pack
from moe_gate.options import AttentionOptions

BLOCK_SIZES = HEAD_DIMS = (64, 128)


class Tiling(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    """Of the keys and of the values."""
    block_size: int

    @property
    def name(self) -> str:
        return f"blocks of {self.block_size} keys and {self.dtype} heads of up to {self.head_dim}"

    def config(self, step_rows: int, query_stages: int, key_stages: int, value_stages: int) -> str:
        return config_struct(
            "Config",
            kDtype=DTYPE_NAMES[self.dtype],
            kHeadDim=self.head_dim,
            kValueDim=self.head_dim,
            kBlockKeys=self.block_size,
            kBlockQueries=step_rows,
            kQueryStages=query_stages,
            kKeyStages=key_stages,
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
    chunk_planes: Int
    plane_chunks: Int
    chunk_queries: Int
    first_chunk: Int
    chunks: Int
    resident_ctas: Int


class Sections:
    """One call's work. `operands` are q, k, v and any others that the pass gathers from."""

    def __init__(self, operands: Sequence[Tensor], options: AttentionOptions, tiling: Tiling, needs: Needs) -> None:
        assert options.blocks is not None
        (q, k, *_), given = operands, (*operands, options.blocks)
        self._options, self._tiling, self._top_k = options, tiling, options.blocks.shape[-1]
        self._operands, self.fields = zip(*map(readable, operands), strict=True)
        self._integers = blocks, *_ = [contiguous(each) for each in (options.blocks, *options[:3])]
        self.sequences = count_sequences(q, k, options.cu_seqlens_q)

        copied = sum(old.nbytes for old, new in zip(given, (*self._operands, blocks), strict=True) if new is not old)
        needs = needs._replace(held_bytes=needs.held_bytes + copied)
        self.cuts = cut(q, k, self._top_k, tiling.block_size, tiling.head_dim, needs)
        self.chunk_rows = self.cuts.chunk_queries * self._top_k * q.shape[2] // k.shape[2]

    def run(self, label: Launcher, launch: Callable[[bytes], None], sort: bool = True) -> None:
        """Labels and sorts each section's slots, and gives its `Section` to `launch`."""
        chunks, step = self.cuts.chunks, self.cuts.section_chunks
        for first in range(0, chunks, step):
            self._run_section(first, min(chunks - first, step), label, launch, sort)

    def _run_section(
        self, first: int, chunks: int, label: Launcher, launch: Callable[[bytes], None], sort: bool
    ) -> None:
        q, options, tiling, cuts = self._operands[0], self._options, self._tiling, self.cuts
        slots = (cuts.first_query(first + chunks) - cuts.first_query(first)) * self._top_k
        labels, spans, places = (q.new_empty(slots, dtype=torch.int32) for _ in range(3))
        counts = labels.new_zeros(chunks) if sort else None
        section = Section._make(
            [
                *self.fields[:3],
                *map(address, (*self._integers, labels, spans, places, None, counts, None)),
                *(self.sequences, options.causal, window_field(options.window), self._top_k, tiling.block_size),
                *(options.scale, *cuts[-3:], first, chunks, usable_sms(q.get_device())),
            ]
        )
        label(*section)
        labels, order = labels.sort(stable=True) if sort else (labels, None)
        parts = q.new_empty(self.chunk_rows, tiling.head_dim)  # It takes the memory that the sort has freed.
        launch(pack(section._replace(labels=labels.data_ptr(), order=address(order), parts=parts.data_ptr())))
