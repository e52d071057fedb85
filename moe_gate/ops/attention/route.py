"""`route_blocks`, and its operator."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.attention import route as kernel
from moe_gate.operators import define
from moe_gate.ops.attention.verbs import check_operands, checked_lengths
from moe_gate.ops.autocast import autocast
from moe_gate.ops.backend import on_kernels
from moe_gate.ops.checks import check_tensor
from moe_gate.options import BlockRouterOptions
from moe_gate.reference.attention import route as reference
from moe_gate.settings import check_choice, check_integer


def route_blocks(
    q: Tensor,
    k: Tensor,
    top_k: int,
    *,
    block_size: int = 128,
    local_blocks: int = 1,
    pool: str = "max",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Chooses each query's `top_k` blocks of keys, for `attend`. It is causal, with the last query at the last key.

    Returns `[..., q's heads, top_k]` int32 ids. The local blocks come first, by id, and then the others, best first.
    The lower id wins a tie, NaN ranks first, and -1 fills what is left.

    Args:
        q: As in `attend`, and so are `k`, `cu_seqlens_q`, `cu_seqlens_k`, `seqused_k` and `backend`.
        top_k: The blocks of each query and head, the local ones included.
        block_size: The keys in a block. Blocks are counted from each sequence's first key.
        local_blocks: The query's own block and those just before it are always chosen, this many in all.
        pool: A block's score is the largest `q . k` of the keys that the query may see ("max"), or the product with
            its mean key ("mean"). Scores are float32.
    """
    for name, operand in ("q", q), ("k", k):
        check_tensor(name, operand)
    q, k = autocast(q).detach(), autocast(k).detach()
    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    check_operands(q, k, k, is_packed)
    top_k, block_size, local_blocks = checked_choice(top_k, block_size, local_blocks, pool)
    lengths = checked_lengths(q, cu_seqlens_q, cu_seqlens_k, seqused_k)
    options = BlockRouterOptions(*lengths, top_k, block_size, local_blocks, pool)
    on_kernel = on_kernels(backend, kernel.obstacle, q.dtype, q.device, q.shape[-1], top_k, block_size, pool)
    if is_packed:
        return _operator(q[None], k[None], on_kernel, *options).squeeze(0)
    return _operator(q, k, on_kernel, *options)


def checked_choice(top_k: int, block_size: int, local_blocks: int, pool: str) -> tuple[int, int, int]:
    check_choice("pool", pool, ("max", "mean"))
    top_k, block_size = check_integer("top_k", top_k, 1, 2**30), check_integer("block_size", block_size, 1, 2**30)
    local_blocks = check_integer("local_blocks", local_blocks, 0, top_k, "top_k")
    if pool == "mean" and not local_blocks:
        raise ValueError("local_blocks=0 needs pool='max': the mean of a query's own block would include later keys")
    return top_k, block_size, local_blocks


def _run(q: Tensor, k: Tensor, on_kernel: bool, *options: Any) -> Tensor:
    return (kernel if on_kernel else reference).route_blocks(q, k, BlockRouterOptions._make(options))


def _fake(q: Tensor, k: Tensor, on_kernel: bool, *options: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], BlockRouterOptions._make(options).top_k), dtype=torch.int32)


_operator = define(
    "route_blocks(Tensor q, Tensor k, bool on_kernel, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, "
    "int top_k, int block_size, int local_blocks, str pool) -> Tensor",
    _run,
    _fake,
    any_device=True,
)
