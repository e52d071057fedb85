"""Allocates and launches the forward pass over chosen blocks. There is one library for each tiling."""

from typing import Annotated, NamedTuple

from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention.blocks.cuts import Needs
from moe_gate.cuda.attention.blocks.sections import Section, Sections, Tiling, tiling_for
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.structs import Pointer, address, contiguous
from moe_gate.options import AttentionOptions

_FEW_SLOTS = 2048  # Up to this many, fetching a block for each slot is quicker than sorting.
# By head size and block size: the stages of the queries, and those of the keys and values.
_STAGES = {(64, 64): (4, 4), (64, 128): (3, 4), (128, 64): (3, 2), (128, 128): (2, 2)}


class ForwardArguments(NamedTuple):
    section: Annotated[bytes, Section]
    out: Pointer
    lse: Pointer
    part_lse: Pointer
    sinks: Pointer


KERNEL = Kernel(
    "attention/blocks/forward.cuh",
    namespace="moe_gate::attention::blocks",
    label=(Section,),
    forward=(ForwardArguments,),
)


def build(tiling: Tiling) -> jit.Build:
    query_stages, block_stages = _STAGES[tiling.head_dim, tiling.block_size]
    config = tiling.config(step_rows=192, query_stages=query_stages, key_stages=block_stages, value_stages=block_stages)
    return jit.Build(f"the attention kernel for {tiling.name}", KERNEL.source(config, "<Config>"), HOPPER)


def write(out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> None:
    """Fills `out` and `lse`. No operand is empty, and each has a head size that 8 divides."""
    tiling = tiling_for(q.dtype, q.shape[-1], v.shape[-1], options.block_size)
    label, launch = [KERNEL.launcher(name, q.get_device(), build, tiling) for name in KERNEL.functions]
    sections = Sections((q, k, v), options, tiling, Needs(held_bytes=lse.nbytes))
    part_lse, sinks = lse.new_empty(sections.chunk_rows), contiguous(options.sinks)
    pointers = [address(each) for each in (out, lse, part_lse, sinks)]
    sections.run(
        label, lambda section: launch(section, *pointers), _gains_by_sorting(q, k, options, sections.sequences)
    )


def _gains_by_sorting(q: Tensor, k: Tensor, options: AttentionOptions, sequences: int) -> bool:
    """A sequence's only query shares no block. In packed training data, most sequences may be empty."""
    assert options.blocks is not None
    is_decoding = q.shape[0] * q.shape[1] <= sequences and k.shape[1] > 2 * q.shape[1]
    return not is_decoding and options.blocks.numel() > _FEW_SLOTS
