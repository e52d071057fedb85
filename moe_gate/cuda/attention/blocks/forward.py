"""Allocates and launches the forward pass over chosen blocks. There is one library for each tiling."""

import functools
from typing import Annotated, NamedTuple

from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention.blocks.sections import Section, Tiling, cut, sections, tiling_for
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.kernel import Kernel, Launcher
from moe_gate.cuda.structs import Pointer, address, contiguous
from moe_gate.options import AttentionOptions

_FEW_SLOTS = 2048  # Up to this many, fetching a block for each slot is quicker than sorting.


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
    config = tiling.config(step_rows=192, query_stages=2, value_stages=2)
    return jit.Build(f"the attention kernel for {tiling.name}", KERNEL.source(config, "<Config>"), HOPPER)


def write(out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> None:
    """Fills `out` and `lse`. No operand is empty, and each has a head size that 8 divides."""
    tiling = tiling_for(q.dtype, q.shape[-1], v.shape[-1], options.block_size)
    label, launch = _bound(q.get_device(), tiling)
    cuts = cut(q, k, options, tiling, lse.nbytes)
    part_lse, sinks = lse.new_empty(cuts.chunk_rows), contiguous(options.sinks)
    sort = q.shape[1] > 1 and cuts.queries * cuts.top_k > _FEW_SLOTS  # A sequence's only query shares no block.
    for section in sections(q, k, v, options, tiling, cuts, label, sort):
        launch(section, out.data_ptr(), lse.data_ptr(), part_lse.data_ptr(), address(sinks))


@functools.cache
def _bound(device: int, tiling: Tiling) -> list[Launcher]:
    return [KERNEL.bind(function, build(tiling), device) for function in KERNEL.functions]
