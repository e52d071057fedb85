"""Allocates and launches the backward pass over chosen blocks. There is one library for each tiling."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention.blocks.cuts import Needs
from moe_gate.cuda.attention.blocks.sections import Section, Sections, Tiling, tiling_for
from moe_gate.cuda.attention.operands import HeadTensor, readable
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.structs import Pointer, address, contiguous
from moe_gate.options import AttentionOptions

_MATH_WARPS = 8
_STRETCH = 4  # The arithmetic hides misses of L2, while each chunk must add to the sums of all its blocks.


class TermsArguments(NamedTuple):
    out: Annotated[bytes, HeadTensor]
    d_out: Annotated[bytes, HeadTensor]
    lse: Pointer
    d_lse: Pointer
    lse_log2: Pointer
    delta: Pointer


class BackwardArguments(NamedTuple):
    section: Annotated[bytes, Section]
    d_out: Annotated[bytes, HeadTensor]
    lse_log2: Pointer
    delta: Pointer
    d_q: Pointer
    d_k: Pointer
    d_v: Pointer
    k_sums: Pointer
    v_sums: Pointer
    turns: Pointer


KERNEL = Kernel(
    "attention/blocks/backward.cuh",
    namespace="moe_gate::attention::blocks",
    label=(Section,),
    terms=(TermsArguments,),
    backward=(BackwardArguments,),
)


def build(tiling: Tiling) -> jit.Build:
    config = tiling.config(step_rows=64, query_stages=3, key_stages=2, value_stages=1)
    return jit.Build(f"attention's backward kernel for {tiling.name}", KERNEL.source(config, "<Config>"), HOPPER)


def gradients(
    d_out: Tensor,
    d_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As the dense `backward`. No operand is empty, and each has a head size that 8 divides."""
    device, tiling = q.get_device(), tiling_for(q.dtype, q.shape[-1], v.shape[-1], options.block_size)
    label, find_terms, launch = [KERNEL.launcher(name, device, build, tiling) for name in KERNEL.functions]
    lse_log2, delta = lse.new_empty(2, *q.shape[:3])
    plane_bytes = 4 * k.shape[1] * (k.shape[-1] + v.shape[-1])
    sections = Sections((q, k, v, d_out), options, tiling, Needs(2 * lse.nbytes, plane_bytes, _STRETCH))
    (out, out_fields), d_out_fields, lse, d_lse = readable(out), sections.fields[3], lse.contiguous(), contiguous(d_lse)
    find_terms(out_fields, d_out_fields, *map(address, (lse, d_lse, lse_log2, delta)))

    d_q, d_k, d_v = (each.new_empty(each.shape) for each in (q, k, v))
    sums = [lse.new_zeros(sections.cuts.chunk_planes, k.shape[1], each.shape[-1]) for each in (k, v)]
    deterministic = torch.are_deterministic_algorithms_enabled()
    turns = q.new_zeros(usable_sms(device) * _MATH_WARPS, dtype=torch.int32) if deterministic else None
    pointers = [address(each) for each in (lse_log2, delta, d_q, d_k, d_v, *sums, turns)]
    sections.run(label, lambda section: launch(section, d_out_fields, *pointers))
    return d_q, d_k, d_v, delta.mT
