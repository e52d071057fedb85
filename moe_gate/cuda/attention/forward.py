"""Allocates and launches attention's forward kernel. There is one library for each dtype and tiling."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention import blocks
from moe_gate.cuda.attention.operands import HeadTensor, count_sequences, padded, readable, window_field
from moe_gate.cuda.attention.schedule import SCHEDULERS, Problem, Tiling, choose, tiling_for
from moe_gate.cuda.card import HOPPER, l2_bytes
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.kernel import Kernel, config_struct
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Pointer, address, contiguous
from moe_gate.options import AttentionOptions


class Arguments(NamedTuple):
    q: Annotated[bytes, HeadTensor]
    k: Annotated[bytes, HeadTensor]
    v: Annotated[bytes, HeadTensor]
    out: Pointer
    lse: Pointer
    partial_out: Pointer
    partial_lse: Pointer
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    seqused_k: Pointer
    sinks: Pointer
    sequences: Int
    causal: Int
    window: Int
    scale: Float
    schedule: Int
    pack: Int
    splits: Int
    section_rows: Int
    resident_ctas: Int


KERNEL = Kernel("attention/forward.cuh", namespace="moe_gate::attention", forward=(Arguments,))


def build(dtype: torch.dtype, tiling: Tiling) -> jit.Build:
    config = config_struct(
        "Config",
        kDtype=DTYPE_NAMES[dtype],
        kHeadDim=tiling.head_dim,
        kValueDim=tiling.value_dim,
        kWarpgroups=tiling.forward.warpgroups,
        kBlockKeys=tiling.forward.block_keys,
        kStages=tiling.forward.stages,
        kQueryStages=tiling.forward.query_stages,
    )
    name = f"the attention kernel for {dtype} heads of up to {tiling.name}"
    return jit.Build(name, KERNEL.source(config, "<Config>"), HOPPER)


def forward(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp of `[batch, length, heads, head_dim]`. Packed sequences are a batch of one."""
    (batch, queries, heads, head_dim), (_, keys, key_heads, value_dim) = q.shape, v.shape
    if head_dim % 8 or value_dim % 8:
        out, lse = forward(padded(q), padded(k), padded(v), options)
        return out[..., :value_dim].contiguous(), lse

    cu_seqlens_q, cu_seqlens_k, seqused_k, causal, window, scale, sinks, *_ = options
    sequences = count_sequences(q, k, cu_seqlens_q)
    out, lse = q.new_empty(batch, queries, heads, value_dim), q.new_empty((batch, heads, queries), dtype=torch.float32)
    if not (sequences and queries):
        return out.zero_(), lse.fill_(-torch.inf)
    if not keys:  # A tensor map needs a row, so give it one that is not in use.
        k, v = (each.new_zeros(batch, 1, *each.shape[2:]) for each in (k, v))
        keys, seqused_k = 1, q.new_zeros(sequences, dtype=torch.int32)
    if options.blocks is not None:
        blocks.forward.write(out, lse, q, k, v, options._replace(seqused_k=seqused_k))
        return out, lse

    sms = usable_sms(device := q.get_device())
    kinds = cu_seqlens_q is not None, causal, window, seqused_k is not None
    problem = Problem(sequences, queries, keys, heads, key_heads, head_dim, value_dim, *kinds)
    schedule = choose(problem, sms, l2_bytes(device))
    splits = schedule.splits
    partial_out, partial_lse = (lse.new_empty(splits, *whole.shape) if splits > 1 else None for whole in (out, lse))
    cu_seqlens_q, cu_seqlens_k, seqused_k = contiguous(cu_seqlens_q), contiguous(cu_seqlens_k), contiguous(seqused_k)
    (q, q_fields), (k, k_fields), (v, v_fields) = readable(q), readable(k), readable(v)
    sinks = contiguous(sinks)
    KERNEL.launcher("forward", device, build, q.dtype, tiling_for(head_dim, value_dim))(
        q=q_fields,
        k=k_fields,
        v=v_fields,
        out=out.data_ptr(),
        lse=lse.data_ptr(),
        partial_out=address(partial_out),
        partial_lse=address(partial_lse),
        cu_seqlens_q=address(cu_seqlens_q),
        cu_seqlens_k=address(cu_seqlens_k),
        seqused_k=address(seqused_k),
        sinks=address(sinks),
        sequences=sequences,
        causal=causal,
        window=window_field(window),
        scale=scale,
        schedule=SCHEDULERS.index(schedule.scheduler),
        pack=schedule.pack,
        splits=splits,
        section_rows=schedule.section_rows,
        resident_ctas=sms,
    )
    return out, lse
