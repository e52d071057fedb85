"""Attention in plain PyTorch, a tile of queries at a time, so that memory is linear in the length.

Operands are `[batch, length, heads, head_dim]`, and packed sequences are a batch of one. Lengths are read on the host.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from moe_gate.options import AttentionOptions, BlockRouterOptions
from moe_gate.reference.precision import working_dtype

_SCORES_PER_TILE = 2**24


class _Tile(NamedTuple):
    """Some queries of one sequence, and the keys that any of them sees."""

    batch: int
    queries: slice
    keys: slice | Tensor
    hidden: Tensor | None
    """Broadcasts to `[key heads, group, queries, keys]`."""
    blind: Tensor | None = None
    """`[queries, key heads, 1, 1]`: which see no key. Only a choice of blocks leaves any in a tile."""


def forward(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """The result, and the `[batch, heads, length]` log-sum-exp."""
    dtype, key_heads = working_dtype(q), k.shape[2]
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(q.shape[:3], -torch.inf, dtype=dtype)
    if options.sinks is not None:  # It is all that a query without keys has.
        for batch, queries, _ in find_sequences(q, k, options):
            lse[batch, queries.start : queries.stop] = options.sinks
    with torch.autocast(q.device.type, enabled=False):
        for tile in _tiles(q, k, options):
            rows, columns = (tile.batch, tile.queries), (tile.batch, tile.keys)
            scores = _scores(_grouped(q, tile, key_heads, dtype), k[columns].to(dtype), tile, options)
            p = _probabilities(scores, tile, options)
            out[rows] = torch.einsum("hgqk,khd->qhgd", p, v[columns].to(dtype)).flatten(1, 2)
            lse[rows] = rearrange(scores.logsumexp(-1), "h g q -> q (h g)")
    return out, lse.mT.contiguous()


def backward(
    d_out: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`, and each row's delta: its sum of `d_out * out`, less its `d_lse`."""
    dtype, key_heads = working_dtype(q), k.shape[2]
    d_q, d_k, d_v = q.new_zeros(q.shape), k.new_zeros(k.shape, dtype=dtype), v.new_zeros(v.shape, dtype=dtype)
    delta = q.new_zeros(q.shape[:3], dtype=dtype).mT if d_lse is None else -d_lse
    with torch.autocast(q.device.type, enabled=False):
        for tile in _tiles(q, k, options):
            rows, columns = (tile.batch, tile.queries), (tile.batch, tile.keys)
            queries, d_rows = _grouped(q, tile, key_heads, dtype), _grouped(d_out, tile, key_heads, dtype)
            keys = k[columns].to(dtype)
            p = _probabilities(_scores(queries, keys, tile, options), tile, options)
            d_p = torch.einsum("qhgd,khd->hgqk", d_rows, v[columns].to(dtype))
            own = delta[tile.batch, :, tile.queries].unflatten(0, (key_heads, -1)).add_((p * d_p).sum(-1))
            d_scores = d_p.sub_(own[..., None]).mul_(p).mul_(options.scale)
            d_q[rows] = torch.einsum("hgqk,khd->qhgd", d_scores, keys).flatten(1, 2)
            d_k[columns] += torch.einsum("hgqk,qhgd->khd", d_scores, queries)
            d_v[columns] += torch.einsum("hgqk,qhgd->khd", p, d_rows)
    return d_q, d_k.to(k.dtype), d_v.to(v.dtype), delta


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """That of a score whose value is zero. Rows outside every sequence have no sink."""
    return torch.where(lse == -torch.inf, 0, (sinks[:, None] - lse).exp() * -delta).sum((0, 2))


def _grouped(tensor: Tensor, tile: _Tile, key_heads: int, dtype: torch.dtype) -> Tensor:
    """The tile's rows. Those that see no key are zeros, so that a NaN in them reaches nothing."""
    rows = rearrange(tensor[tile.batch, tile.queries].to(dtype), "q (h g) d -> q h g d", h=key_heads)
    return rows if tile.blind is None else rows.masked_fill(tile.blind, 0)


def _scores(queries: Tensor, keys: Tensor, tile: _Tile, options: AttentionOptions) -> Tensor:
    """`[key heads, group, queries, keys]`, and then one more column if there are sinks."""
    scores = torch.einsum("qhgd,khd->hgqk", queries, keys).mul_(options.scale)
    if tile.hidden is not None:
        scores.masked_fill_(tile.hidden, -torch.inf)
    if options.sinks is None:
        return scores
    return torch.cat([scores, options.sinks.reshape(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)], -1)


def _probabilities(scores: Tensor, tile: _Tile, options: AttentionOptions) -> Tensor:
    p = scores.softmax(-1)[..., : None if options.sinks is None else -1]
    return p if tile.blind is None else p.masked_fill_(rearrange(tile.blind, "q h 1 1 -> h 1 q 1"), 0)


def _tiles(q: Tensor, k: Tensor, options: AttentionOptions) -> Iterator[_Tile]:
    for batch, queries, keys in find_sequences(q, k, options):
        if not keys:
            continue
        # Under the causal rule, query i is aligned with key i + shift.
        shift, window = keys.stop - queries.stop, min(options.window or len(keys), len(keys))
        first = max(queries.start, keys.start - shift) if options.causal else queries.start
        step = _queries_per_tile(q.shape[2], len(keys), options)
        for begin in range(first, queries.stop, step):
            end = min(begin + step, queries.stop)
            seen = range(max(keys.start, begin + shift + 1 - window), end + shift) if options.causal else keys
            if options.blocks is None:
                rows, hidden = torch.arange(seen.start, seen.stop, device=q.device), None
            else:
                rows, hidden = _chosen_keys(options.blocks[batch, begin:end], options.block_size, keys.start, seen)
            if options.causal:
                age = torch.arange(begin + shift, end + shift, device=q.device)[:, None] - rows
                outside = (age < 0) | (age >= window)
                hidden = outside if hidden is None else hidden | outside
            if options.blocks is None:
                yield _Tile(batch, slice(begin, end), slice(seen.start, seen.stop), hidden)
            elif hidden is not None and len(rows):
                yield _Tile(batch, slice(begin, end), rows, hidden, rearrange(hidden.all(-1), "h 1 q -> q h 1 1"))


def _queries_per_tile(heads: int, keys: int, options: AttentionOptions) -> int:
    """With blocks it does not fall as the keys grow, so that time is linear in the length too."""
    queries = _SCORES_PER_TILE // (keys * heads)
    if options.blocks is not None:
        keys_per_query = math.prod(options.blocks.shape[2:]) * options.block_size
        queries = max(queries, math.isqrt(_SCORES_PER_TILE // (keys_per_query * heads)))
    return max(queries, 1)


def _chosen_keys(ids: Tensor, block_size: int, first_key: int, seen: range) -> tuple[Tensor, Tensor]:
    """The rows in `seen` that any of these `[queries, key heads, top_k]` ids choose, and a tile's `hidden` for them."""
    blocks, places = ids.long().unique(return_inverse=True)
    starts = first_key + blocks * block_size
    begins, ends = starts.clamp(seen.start, seen.stop), (starts + block_size).clamp(seen.start, seen.stop)
    owners = torch.repeat_interleave(ends - begins)  # each row's place in `blocks`
    rows = torch.arange(len(owners), device=ids.device) + (ends - (ends - begins).cumsum(0))[owners]
    hidden = torch.ones(*ids.shape[:2], len(blocks), dtype=torch.bool, device=ids.device).scatter_(2, places, False)
    return rows, rearrange(hidden[..., owners], "q h k -> h 1 q k")


def find_sequences(
    q: Tensor, k: Tensor, options: AttentionOptions | BlockRouterOptions
) -> list[tuple[int, range, range]]:
    """Each sequence's place in the batch, and its rows of queries and of keys."""
    if options.cu_seqlens_q is None or options.cu_seqlens_k is None:
        sequences = [(batch, range(q.shape[1]), range(k.shape[1])) for batch in range(q.shape[0])]
    else:
        queries = _spans("cu_seqlens_q", options.cu_seqlens_q, q.shape[1])
        keys = _spans("cu_seqlens_k", options.cu_seqlens_k, k.shape[1])
        sequences = [(0, *pair) for pair in zip(queries, keys, strict=True)]
    if options.seqused_k is None:
        return sequences
    used = options.seqused_k.clamp(min=0).tolist()
    return [(batch, rows, columns[:count]) for (batch, rows, columns), count in zip(sequences, used, strict=True)]


def _spans(name: str, bounds: Tensor, rows: int) -> list[range]:
    values = bounds.tolist()
    if any(a > b for a, b in itertools.pairwise([0, *values, rows])):
        raise ValueError(f"{name} is {bounds}, but must lie between 0 and its {rows} rows and never fall")
    return list(itertools.starmap(range, itertools.pairwise(values)))
