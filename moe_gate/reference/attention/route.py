"""The choice of blocks in plain PyTorch, a tile of queries at a time, so that memory is linear in the length.

Operands are `[batch, length, heads, head_dim]`, and packed sequences are a batch of one. Lengths are read on the host.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moe_gate.options import BlockRouterOptions
from moe_gate.reference.attention.definition import find_sequences
from moe_gate.reference.precision import gemm_dtype, working_dtype
from moe_gate.reference.sorting import best

_SCORES_PER_TILE = 2**24


def route_blocks(q: Tensor, k: Tensor, options: BlockRouterOptions) -> Tensor:
    """`[batch, length, heads, top_k]` ids."""
    blocks = q.new_full((*q.shape[:3], options.top_k), -1, dtype=torch.int32)
    dtype, size = working_dtype(q), options.block_size
    for batch, queries, keys in find_sequences(q, k, options):
        if not (queries and keys):
            continue
        columns = k[batch, keys.start : keys.stop].to(dtype)
        if options.pool == "mean":  # The last block is never scored unless it is whole.
            columns = columns[: len(keys) // size * size].unflatten(0, (-1, size)).mean(1)
        columns = columns.to(gemm_dtype(dtype, q.device))
        step = max(1, _SCORES_PER_TILE // (max(len(columns), options.top_k) * q.shape[2]))
        for begin in range(max(queries.start, queries.stop - len(keys)), queries.stop, step):
            end, shift = min(begin + step, queries.stop), len(keys) - queries.stop
            places = range(begin + shift, end + shift)  # Of the keys that the queries are aligned with.
            blocks[batch, begin:end] = _choose(_scores(q[batch, begin:end], columns, places, options), places, options)
    return blocks


def _scores(queries: Tensor, columns: Tensor, places: range, options: BlockRouterOptions) -> Tensor:
    """`[queries, heads, blocks]`. `columns` are a sequence's keys, or its blocks' means."""
    grouped = rearrange(queries.to(columns.dtype), "q (h g) d -> q h g d", h=columns.shape[1])
    with torch.autocast(queries.device.type, enabled=False):
        scores = torch.einsum("qhgd,khd->qhgk", grouped, columns[: places.stop])
    scores = scores.flatten(1, 2).to(working_dtype(queries))
    if options.pool == "mean":
        return scores
    keys, size = torch.arange(places.stop, device=scores.device), min(options.block_size, places.stop)
    scores.masked_fill_(keys > keys[places.start :, None, None], -torch.inf)
    return F.pad(scores, (0, -places.stop % size), value=-torch.inf).unflatten(-1, (-1, size)).amax(-1)


def _choose(scores: Tensor, places: range, options: BlockRouterOptions) -> Tensor:
    """The local blocks, then the best of those before them, then -1."""
    local, others = options.local_blocks, options.top_k - options.local_blocks
    own = torch.arange(places.start, places.stop, device=scores.device)[:, None, None] // options.block_size
    first_local = (own + 1 - local).clamp(min=0)
    scores = F.pad(scores, (0, others))
    # The blocks that are not on offer have the higher ids, so they lose even a tie at -inf.
    ids = best(scores.masked_fill(torch.arange(scores.shape[-1], device=own.device) >= first_local, -torch.inf), others)
    nearest = (first_local + torch.arange(local, device=own.device)).expand(-1, ids.shape[1], -1)
    return torch.cat([nearest.masked_fill(nearest > own, -1), ids.masked_fill(ids >= first_local, -1)], -1)
