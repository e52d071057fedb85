"""MiniMax-M3's sparse attention layers, on `route_blocks` and `attend`.

The model counts blocks from the first slot of a row, padding included. So with left padding, the first block that has
real keys has padding too. `attend` cannot hide part of a block, so PyTorch attends to that one. PyTorch also serves
the query that `generate` reads, wherever that may follow padding on the right.
"""

import copy
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from moe_gate.hf.models.padding import may_read, read_once
from moe_gate.hf.probe import compare, noise, probing
from moe_gate.hf.swap import Patched, Unsupported, stock_class, swap
from moe_gate.interop.bypass import may_bypass
from moe_gate.interop.torch_internals import assert_on_device
from moe_gate.ops import attend, route_blocks
from moe_gate.ops.attention.heads import Rotary
from moe_gate.reference.sorting import best

_GAPS = "a compiled or captured MiniMax-M3 that moe_gate has patched takes no padding between a prompt's tokens"


class _Rows(NamedTuple):
    """Where the keys of each row lie."""

    filled: Tensor
    """`[batch]`: the slots up to the last query's. A static cache has more."""
    first: Tensor | None = None
    """`[batch]`: the slot of the first real token, or None if that is 0 in every row."""
    counts: Tensor | None = None
    """As `_rows_of_counts` takes them, or None if no padding follows a real token."""


class PatchedSparseAttention(Patched):
    def forward(
        self, hidden_states: Tensor, position_embeddings: Rotary, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        x, rotary = hidden_states, position_embeddings
        cache = args[0] if args else kwargs.get("cache", kwargs.get("past_key_values"))  # Its name varies by release.
        served = not (_obstacle(self) or (self.training and self.attention_dropout > 0))
        rows = self._read(attention_mask, kwargs.get("position_ids"), x, cache) if served else None
        if rows is None:
            return super().forward(x, rotary, attention_mask, *args, **kwargs)

        (q, k), v = _queries_and_keys(self, x, rotary), self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        if cache is not None:
            k, v = (each.transpose(1, 2) for each in cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx))
        with torch.no_grad():
            index_q, index_k = _queries_and_keys(self.indexer, x, rotary)
            if cache is not None:
                index_k = self._cache_index_keys(index_k, cache, attention_mask)
        k, v = k.to(q.dtype), v.to(q.dtype)
        if rows.counts is not None and x.shape[1] == 1:
            heads = self._attend_last(q, k, v, index_q, index_k, rows)
        else:
            heads = self._attend(q, k, v, self._route(index_q, index_k, rows), rows)
            if rows.counts is not None and not torch.is_grad_enabled():
                heads[:, -1:] = self._attend_last(q, k, v, index_q, index_k, rows)
        return self.o_proj(heads.flatten(2)), None

    def _route(self, q: Tensor, k: Tensor, rows: _Rows) -> Tensor:
        indexer, (batch, queries), keys = self.indexer, q.shape[:2], k.shape[1]
        top_k, size = indexer.topk_blocks, indexer.block_size
        route = functools.partial(
            route_blocks, block_size=size, local_blocks=indexer.local_blocks, backend=self.backend
        )
        if rows.first is None:
            return route(q, k, top_k, seqused_k=rows.filled)
        # Each row begins at its first real block. There, copies of the first real key leave the maximum as it is.
        slots = torch.arange(keys, device=k.device).maximum(rows.first[:, None]).clamp(max=keys - 1)
        numbers, skipped = torch.arange(batch + 1, device=k.device), rows.first // size
        starts = numbers * keys + F.pad(skipped * size, (0, 1))
        q, k, used = q.flatten(0, 1), _take(k, slots).flatten(0, 1), rows.filled - skipped * size
        ids = route(q, k, top_k, cu_seqlens_q=numbers * queries, cu_seqlens_k=starts, seqused_k=used)
        ids = ids.unflatten(0, (batch, queries))
        return torch.where(ids < 0, ids, ids + skipped.int().view(-1, 1, 1, 1))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, rows: _Rows) -> Tensor:
        size = self.indexer.block_size
        options = {"causal": True, "scale": self.scaling, "seqused_k": rows.filled, "block_size": size}
        if rows.first is None:
            return attend(q, k, v, blocks=blocks, backend=self.backend, **options)
        first_block = rows.first[:, None] // size
        is_first = blocks == first_block[..., None, None]
        others = blocks.masked_fill(is_first, -1)
        out, lse = attend(q, k, v, blocks=others, return_lse=True, backend=self.backend, **options)

        # One softmax over the first block's keys, and over all the others as a single key whose value is `out`.
        slots = first_block * size + torch.arange(size, device=q.device)
        own = rows.filled[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
        seen = (slots >= rows.first[:, None])[:, None] & (slots[:, None] <= own[..., None])
        hidden = ~(seen[:, :, None, None] & is_first.any(-1)[..., None, None])
        slots = slots.clamp(rows.first[:, None], own[:, -1:])  # A weight of zero would not hide a NaN in the others.
        k, v = _take(k, slots), _take(v, slots)
        scores = torch.einsum("bqhgd,bkhd->bqhgk", q.unflatten(2, (k.shape[2], -1)), k).to(lse.dtype) * self.scaling
        scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
        weights = (
            torch.cat([scores, rearrange(lse, "b (h g) q -> b q h g 1", h=k.shape[2])], -1).softmax(-1).to(v.dtype)
        )
        within = torch.einsum("bqhgk,bkhd->bqhgd", weights[..., :-1].masked_fill(hidden, 0), v)
        return torch.addcmul(within.flatten(2, 3), weights[..., -1:].flatten(2, 3), out)

    def _attend_last(self, q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, index_k: Tensor, rows: _Rows) -> Tensor:
        """The result of each row's last query, with padding anywhere. It reads only the chosen blocks of k and v."""
        assert rows.counts is not None
        indexer, (batch, keys, key_heads, _) = self.indexer, k.shape
        size, numbers = indexer.block_size, functools.partial(torch.arange, device=k.device)
        places = (numbers(keys + -keys % size) - rows.counts[:, :1]).clamp(max=rows.counts.shape[1] - 1)
        real = F.pad(rows.counts.diff(), (0, 1)).gather(1, places)[:, None] > 0

        scores = F.pad(index_q[:, -1].float() @ index_k[:, :keys, 0].float().mT, (0, -keys % size))
        scores = scores.masked_fill(~real, -torch.inf).unflatten(-1, (-1, size)).amax(-1)
        is_local = numbers(scores.shape[-1]) > ((rows.filled - 1) // size - indexer.local_blocks)[:, None, None]
        scores = scores.masked_fill(is_local & (scores != -torch.inf), torch.inf)
        blocks = best(scores, min(indexer.topk_blocks, scores.shape[-1]))

        slots = (blocks[..., None] * size + numbers(size)).flatten(2)
        seen = real.expand(-1, key_heads, -1).gather(2, slots)[:, :, None]
        chosen = numbers(batch)[:, None, None], slots.clamp(max=keys - 1), numbers(key_heads)[:, None]
        groups = q[:, -1].unflatten(1, (key_heads, -1))
        out = F.scaled_dot_product_attention(groups, k[chosen], v[chosen], seen, scale=self.scaling)
        return out.flatten(1, 2)[:, None]

    # transformers 5.17 gives the indexer `position_ids` and a mask of every query and key, and has a cache layer of its
    # own for it. Later releases give it the running counts of real tokens.

    def _takes_counts(self) -> bool:
        return not hasattr(self.indexer, "build_block_mask")

    def _read(self, mask: Any, positions: Tensor | None, x: Tensor, cache: Any) -> _Rows | None:
        """None if only the original will do."""
        if self._takes_counts():
            if may_read(mask):
                return read_once(mask, self, lambda: _read_counts(mask, x))
            rows, has_gaps = _rows_of_counts(mask)
            if x.shape[1] > 1:
                assert_on_device(~has_gaps, _GAPS)
            return rows
        if positions is None or not may_read(positions):
            return None
        past = 0 if cache is None else cache.get_seq_length(self.layer_idx)
        return read_once(positions, self, lambda: _read_positions(positions, mask, past, x))

    def _cache_index_keys(self, k: Tensor, cache: Any, mask: Any) -> Tensor:
        if not self._takes_counts():
            return cache.layers[self.layer_idx].update_index(k.transpose(1, 2)).transpose(1, 2)
        slots = torch.arange(mask.shape[1], device=mask.device) + mask[:, :1]
        return cache.update_compressed_states(k[:, :, 0], self.layer_idx, slots, k.shape[1])[:, :, None]


def _queries_and_keys(module: Any, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    """`[batch, length, heads, head_dim]`, of the attention or of its indexer."""
    from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import apply_rotary_pos_emb

    size = module.head_dim
    q, k = (
        module.q_norm(module.q_proj(x).unflatten(-1, (-1, size))),
        module.k_norm(module.k_proj(x).unflatten(-1, (-1, size))),
    )
    return apply_rotary_pos_emb(q, k, *(table[..., :size] for table in rotary), unsqueeze_dim=2)


def _take(keys: Tensor, slots: Tensor) -> Tensor:
    return keys[torch.arange(len(keys), device=keys.device)[:, None], slots]


def _rows_of_counts(counts: Tensor) -> tuple[_Rows, Tensor]:
    """Also whether any row has padding between real tokens.

    `counts` is `[batch, slots + 1]`: a negative number for each empty slot, and then the real tokens before each slot.
    """
    total = counts[:, -1:]
    has_gaps = ((counts > 0) & (counts < total)).sum(1, keepdim=True) > (total - 1).clamp(min=0)
    return _Rows((counts >= 0).sum(1) - 1, (counts == 0).sum(1) - 1, counts), has_gaps.any()


def _read_counts(counts: Tensor, x: Tensor) -> _Rows | None:
    (filled, first, _), has_gaps = _rows_of_counts(counts)
    assert first is not None
    flags = has_gaps, first.any(), (first + counts[:, -1] < filled).any()
    gaps, leading, later = torch.stack(flags).tolist()
    if gaps and x.shape[1] > 1:
        return None
    kept = counts.clone() if later else None  # `read_once` keeps a reading for as long as the mask lives.
    return _Rows(filled, first if leading else None, kept)


def _read_positions(positions: Tensor, mask: Tensor | None, past: int | Tensor, x: Tensor) -> _Rows | None:
    """That indexer confuses positions with slots, and scores padding. So only right padding is served."""
    slots = past + torch.arange(x.shape[1], device=x.device)
    if not (positions == slots).all():
        return None
    if mask is not None:
        if mask.dtype != torch.bool or mask.ndim != 4:
            return None
        real, keys = mask[:, :1, -1:], torch.arange(mask.shape[-1], device=x.device)
        if not (mask == (keys < real.sum(-1, keepdim=True)) & (keys <= slots[:, None])).all():
            return None
    return _Rows((slots[-1:] + 1).expand(len(x)))


def is_sparse_attention(module: nn.Module) -> bool:
    return stock_class(module).__name__ == "MiniMaxM3VLAttention" and module.indexer is not None


def _obstacle(attention: Any) -> str | None:
    indexer = attention.indexer
    if (name := attention.config._attn_implementation) != "sdpa":
        return f"its attention implementation is {name!r}, and attend stands in for 'sdpa' only"
    if type(indexer).__name__ != "MiniMaxM3VLIndexer" or not may_bypass(indexer):
        return "its indexer is wrapped or hooked"
    if indexer.num_heads != attention.config.num_key_value_heads or indexer.local_blocks > indexer.topk_blocks:
        return "its indexer has other heads than its keys, or more local blocks than it chooses"
    return None


def probe_minimax(attention: Any) -> None:
    """Raises `Unsupported` unless we serve this layer, and reproduce a small model of one such layer."""
    if reason := _obstacle(attention):
        raise Unsupported(reason)
    _probe(attention.config.layer_types[attention.layer_idx])


@functools.cache
def _probe(layer_type: str) -> None:
    from transformers.models.minimax_m3_vl import MiniMaxM3VLTextConfig, MiniMaxM3VLTextModel

    with probing():
        settings: dict[str, Any] = {
            **dict.fromkeys(["hidden_size", "dense_intermediate_size", "head_dim", "index_head_dim"], 8),
            **dict.fromkeys(["num_key_value_heads", "index_n_heads", "index_block_size", "index_topk_blocks"], 2),
            **dict.fromkeys(["bos_token_id", "eos_token_id"]),
            "num_attention_heads": 4,
            "rotary_dim": 4,
            "vocab_size": 1,
            "num_hidden_layers": 1,
        }
        stock = MiniMaxM3VLTextModel(
            MiniMaxM3VLTextConfig(layer_types=[layer_type], mlp_layer_types=["dense"], **settings)
        )
        stock.load_state_dict({name: noise(*each.shape) for name, each in stock.state_dict().items()}, assign=True)
        swap((ours := copy.deepcopy(stock)).layers[0].self_attn, PatchedSparseAttention, backend="torch")
        x, real = torch.randn(2, 12, 8, dtype=torch.float32), torch.arange(12) >= torch.tensor([[0], [3]])
        for mask in None, real:
            outputs = (model(inputs_embeds=x, attention_mask=mask, use_cache=True)[0][real] for model in (ours, stock))
            compare("outputs", *outputs)
