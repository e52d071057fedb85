"""Allocates and launches the kernel of `route_blocks`. There is one library for each `Config`."""

import functools
import itertools
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.attention.operands import HeadTensor, count_sequences, padded, readable
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch, l2_bytes
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.kernel import Kernel, config_struct
from moe_gate.cuda.structs import DTYPE_NAMES, Int, Pointer, address, contiguous
from moe_gate.options import BlockRouterOptions

MAX_HEAD_DIM, MAX_TOP_K, BLOCK_SIZES = 128, 32, (64, 128)
_TILE_ROWS, _STEP_ROWS, _MEAN_ROWS, _MAX_SPLITS = 256, 128, 8, 128  # As in kernels/attention/route/.


class Arguments(NamedTuple):
    q: Annotated[bytes, HeadTensor]
    k: Annotated[bytes, HeadTensor]
    means: Annotated[bytes, HeadTensor]
    blocks: Pointer
    partial: Pointer
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    seqused_k: Pointer
    sequences: Int
    top_k: Int
    local_blocks: Int
    block_size: Int
    pack: Int
    splits: Int
    section_rows: Int
    resident_ctas: Int


KERNEL = Kernel("attention/route/kernel.cuh", namespace="moe_gate::attention::route", route=(Arguments,))


def build(dtype: torch.dtype, head_dim: int, top_k: int, block_size: int, pool: str) -> jit.Build:
    head_dim, room = round_up(head_dim, 64), round_up(top_k, 16)
    config = config_struct(
        "Config",
        kDtype=DTYPE_NAMES[dtype],
        kHeadDim=head_dim,
        kRoom=room,
        kMean=pool == "mean",
        kBlockRows=_MEAN_ROWS if pool == "mean" else block_size,
    )
    blocks = "by their means" if pool == "mean" else f"of {block_size}"
    name = f"the kernel that chooses up to {room} blocks {blocks}, for {dtype} heads of up to {head_dim}"
    return jit.Build(name, KERNEL.source(config, "<Config>"), HOPPER)


def builds(dtype: torch.dtype) -> list[jit.Build]:
    """Everything that `route_blocks` can need."""
    configs = itertools.product((64, MAX_HEAD_DIM), (16, MAX_TOP_K), BLOCK_SIZES, ("max", "mean"))
    return list(dict.fromkeys(build(dtype, *config) for config in configs))


def limit_obstacle(arch: str, dtype: torch.dtype, head_dim: int, top_k: int, block_size: int) -> str | None:
    """The obstacles that do not depend on this machine."""
    if dtype not in HALVES:
        return f"q is {dtype}, and the kernel of route_blocks takes bfloat16 and float16"
    if head_dim > MAX_HEAD_DIM or top_k > MAX_TOP_K or block_size not in BLOCK_SIZES:
        return (
            f"{head_dim=}, {top_k=} and {block_size=}, and the kernel of route_blocks takes heads of up to "
            f"{MAX_HEAD_DIM}, a top_k of up to {MAX_TOP_K} and blocks of 64 or 128"
        )
    return None if arch == HOPPER else f"{arch} has no kernel for route_blocks, since that needs {HOPPER}"


def obstacle(
    dtype: torch.dtype, device: torch.device, head_dim: int, top_k: int, block_size: int, pool: str
) -> str | None:
    """Why the kernel cannot serve this call, or None if it can."""
    reason = card_obstacle(device) or limit_obstacle(device_arch(device), dtype, head_dim, top_k, block_size)
    return reason or jit.obstacle([build(dtype, head_dim, top_k, block_size, pool)])


def route_blocks(q: Tensor, k: Tensor, options: BlockRouterOptions) -> Tensor:
    """Operands are `[batch, length, heads, head_dim]`, and packed sequences are a batch of one."""
    cu_seqlens_q, cu_seqlens_k, seqused_k, top_k, block_size, local_blocks, pool = options
    sequences = count_sequences(q, k, cu_seqlens_q)
    blocks = q.new_empty((*q.shape[:3], top_k), dtype=torch.int32)
    if not (sequences and q.numel() and k.numel()):
        return blocks.fill_(-1)

    (q, q_fields), (k, k_fields) = readable(padded(q)), readable(padded(k))
    (batch, queries, heads, head_dim), (_, keys, key_heads, _) = q.shape, k.shape
    means, means_fields = k, k_fields
    if pool == "mean":
        means, means_fields = readable(k.new_empty(batch, ceil_div(keys, block_size) * _MEAN_ROWS, key_heads, head_dim))

    sms, group, rows = usable_sms(device := q.get_device()), heads // key_heads, means.shape[1]
    pack = next(pack for pack in range(min(group, 64), 0, -1) if group % pack == 0)
    is_decoding = keys > 2 * queries  # Otherwise the tiles differ in length, and the scheduler balances them.
    if cu_seqlens_q is not None:  # Only the device knows the lengths, so go by their mean.
        batch, queries, rows = min(sequences, queries), ceil_div(queries, sequences), ceil_div(rows, sequences)
    splits = count_splits(batch * heads // pack, queries * pack, ceil_div(rows, _STEP_ROWS), sms) if is_decoding else 1
    partial = blocks.new_empty((blocks.numel(), splits), dtype=torch.int64) if splits > 1 else None
    cached_heads = max(1, l2_bytes(device) // 3 // (2 * rows * head_dim))  # Both halves of the L2 may hold a line.
    cu_seqlens_q, cu_seqlens_k, seqused_k = contiguous(cu_seqlens_q), contiguous(cu_seqlens_k), contiguous(seqused_k)
    KERNEL.launcher("route", device, build, q.dtype, head_dim, top_k, block_size, pool)(
        q=q_fields,
        k=k_fields,
        means=means_fields,
        blocks=blocks.data_ptr(),
        partial=address(partial),
        cu_seqlens_q=address(cu_seqlens_q),
        cu_seqlens_k=address(cu_seqlens_k),
        seqused_k=address(seqused_k),
        sequences=sequences,
        top_k=top_k,
        local_blocks=local_blocks,
        block_size=block_size,
        pack=pack,
        splits=splits,
        section_rows=min(cached_heads * group, batch * heads) // pack,
        resident_ctas=sms,
    )
    return blocks


@functools.lru_cache(maxsize=1024)
def count_splits(packs: int, rows: int, steps: int, sms: int) -> int:
    """Into how many parts the keys are cut so that few queries fill the card. Each pack of heads has `rows` of them."""
    tiles, overhead = packs * ceil_div(rows, _TILE_ROWS), 2 + min(rows, _TILE_ROWS) // 32  # A tile's, in steps.
    return min(range(1, _MAX_SPLITS + 1), key=lambda n: ceil_div(tiles * n, sms) * (ceil_div(steps, n) + overhead))
