"""Allocates and launches attention's backward kernel. There is one library for each dtype and tiling."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention import blocks
from moe_gate.cuda.attention.operands import HeadTensor, count_sequences, padded, readable, window_field
from moe_gate.cuda.attention.schedule import Problem, Tiling, choose_backward, tiling_for
from moe_gate.cuda.card import HOPPER, l2_bytes
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.kernel import Kernel, config_struct
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Int64, Pointer, address, contiguous
from moe_gate.options import AttentionOptions

_SCHEDULER_COUNTERS = 2


class Arguments(NamedTuple):
    q: Annotated[bytes, HeadTensor]
    k: Annotated[bytes, HeadTensor]
    v: Annotated[bytes, HeadTensor]
    out: Annotated[bytes, HeadTensor]
    d_out: Annotated[bytes, HeadTensor]
    lse: Pointer
    d_lse: Pointer
    d_q: Pointer
    d_k: Pointer
    d_v: Pointer
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    seqused_k: Pointer
    lse_log2: Pointer
    delta: Pointer
    d_q_sums: Pointer
    counters: Pointer
    counter_count: Int64
    sequences: Int
    causal: Int
    window: Int
    scale: Float
    deterministic: Int
    pack: Int
    section_rows: Int
    resident_ctas: Int


KERNEL = Kernel("attention/backward.cuh", namespace="moe_gate::attention::backward", backward=(Arguments,))


def build(dtype: torch.dtype, tiling: Tiling) -> jit.Build:
    config = config_struct(
        "Config",
        kDtype=DTYPE_NAMES[dtype],
        kHeadDim=tiling.head_dim,
        kValueDim=tiling.value_dim,
        kBlockKeys=tiling.backward.block_keys,
        kBlockQueries=tiling.backward.block_queries,
        kKeyStages=tiling.backward.key_stages,
        kOutStages=tiling.backward.out_stages,
    )
    name = f"attention's backward kernel for {dtype} heads of up to {tiling.name}"
    return jit.Build(name, KERNEL.source(config, "<Config>"), HOPPER)


def backward(
    d_out: Tensor,
    d_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`, and each row's delta: its sum of `d_out * out`, less its `d_lse`."""
    (batch, queries, heads, head_dim), (_, keys, key_heads, value_dim) = q.shape, v.shape
    if head_dim % 8 or value_dim % 8:
        d_out, q, k, v, out = map(padded, (d_out, q, k, v, out))
        d_q, d_k, d_v, delta = backward(d_out, d_lse, q, k, v, out, lse, options)
        d_q, d_k, d_v = d_q[..., :head_dim], d_k[..., :head_dim], d_v[..., :value_dim]
        return d_q.contiguous(), d_k.contiguous(), d_v.contiguous(), delta

    cu_seqlens_q, cu_seqlens_k, seqused_k, causal, window, scale, *_ = options
    sequences = count_sequences(q, k, cu_seqlens_q)
    if not (sequences and queries and keys):
        delta = torch.zeros_like(lse) if d_lse is None else -d_lse
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), delta
    if options.blocks is not None:
        return blocks.backward.gradients(d_out, d_lse, q, k, v, out, lse, options)

    tiling, is_packed = tiling_for(head_dim, value_dim), cu_seqlens_q is not None
    sms = usable_sms(device := q.get_device())
    kinds = is_packed, causal, window, seqused_k is not None
    problem = Problem(sequences, queries, keys, heads, key_heads, head_dim, value_dim, *kinds)
    pack, section_rows = choose_backward(problem, sms, l2_bytes(device))
    deterministic = torch.are_deterministic_algorithms_enabled()
    semaphores = _count_semaphores(q, tiling, sequences + 2 if is_packed else 1) if deterministic else 0
    if deterministic and cu_seqlens_q is not None and cu_seqlens_k is not None:
        # Bounds that fall could leave a tile waiting for one that no CTA takes.
        cu_seqlens_q, cu_seqlens_k = cu_seqlens_q.cummax(0).values, cu_seqlens_k.cummax(0).values

    d_q = q.new_empty(q.shape)
    d_k, d_v = (q.new_empty(batch, keys, heads // pack, width) for width in (head_dim, value_dim))
    lse_log2, delta = lse.new_empty(lse.shape), lse.new_empty(lse.shape)
    d_q_sums = lse.new_empty(lse.numel() * tiling.head_dim)
    counters = lse.new_empty(_SCHEDULER_COUNTERS + semaphores, dtype=torch.int32)
    cu_seqlens_q, cu_seqlens_k, seqused_k = contiguous(cu_seqlens_q), contiguous(cu_seqlens_k), contiguous(seqused_k)
    lse, d_lse, operands = lse.contiguous(), contiguous(d_lse), [readable(each) for each in (q, k, v, out, d_out)]
    KERNEL.launcher("backward", device, build, q.dtype, tiling)(
        *(fields for _, fields in operands),
        lse=lse.data_ptr(),
        d_lse=address(d_lse),
        d_q=d_q.data_ptr(),
        d_k=d_k.data_ptr(),
        d_v=d_v.data_ptr(),
        cu_seqlens_q=address(cu_seqlens_q),
        cu_seqlens_k=address(cu_seqlens_k),
        seqused_k=address(seqused_k),
        lse_log2=lse_log2.data_ptr(),
        delta=delta.data_ptr(),
        d_q_sums=d_q_sums.data_ptr(),
        counters=counters.data_ptr(),
        counter_count=counters.numel(),
        sequences=sequences,
        causal=causal,
        window=window_field(window),
        scale=scale,
        deterministic=deterministic,
        pack=pack,
        section_rows=section_rows,
        resident_ctas=sms,
    )
    if pack * key_heads < heads:  # Several packs read each key head. Under autocast, a sum would be float32.
        d_k, d_v = (each.unflatten(2, (key_heads, -1)).sum(3, dtype=q.dtype) for each in (d_k, d_v))
    return d_q, d_k, d_v, delta


def _count_semaphores(q: Tensor, tiling: Tiling, spare_blocks: int) -> int:
    """One for each `[64, 64]` piece of the queries' gradient, as `Semaphore::of` numbers them."""
    (batch, queries, heads, _), block = q.shape, tiling.backward.block_queries
    return batch * heads * (queries // block + spare_blocks) * (block // 64) * (tiling.head_dim // 64)
