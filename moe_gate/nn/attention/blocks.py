"""`MixtureOfBlockAttention`: blocks of keys are the experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.nn.attention.base import Attention, check_key_heads
from moe_gate.nn.attention.cache import KeyValueCache
from moe_gate.ops.attention.heads import Rotary
from moe_gate.ops.attention.route import checked_choice, route_blocks
from moe_gate.settings import check_integer


class MixtureOfBlockAttention(Attention):
    """MoBA: causal attention in which a query sees only the `top_k` blocks whose mean keys match it best.

    The query heads that share a key head choose together, by their mean. The choice has no parameters and no loss, so
    the weights of a dense layer fit, and `top_k` and `block_size` may change between calls.

    `top_k`, `block_size` and `local_blocks` are as in `route_blocks`, and the other options as in `RoutedAttention`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        top_k: int,
        *,
        block_size: int = 128,
        local_blocks: int = 1,
        num_key_value_heads: int | None = None,
        rope_theta: float | None = 10000.0,
        qk_norm: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_heads, head_dim, True, None, rope_theta, backend)
        self.hidden_size = hidden = check_integer("hidden_size", hidden_size, 1)
        local_blocks = check_integer("local_blocks", local_blocks, 1)
        self.top_k, self.block_size, self.local_blocks = checked_choice(top_k, block_size, local_blocks, "mean")
        self.num_key_value_heads = check_key_heads(num_key_value_heads, self.num_heads)
        all_heads = self.num_heads + 2 * self.num_key_value_heads
        self.qkv_proj = self._parameter(all_heads * self.head_dim, hidden, device=device, dtype=dtype)
        self.o_proj = self._parameter(hidden, self.num_heads * self.head_dim, device=device, dtype=dtype)
        self._add_norms(qk_norm, device, dtype)
        self._reset_projections()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
        rotary: Rotary | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """As `MixtureOfAttention.forward`. Blocks are counted in real tokens, from the start of each document."""
        places = self._place(x, mask, cache, rotary, documents)
        if x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [batch, length, {self.hidden_size}]")
        heads = F.linear(places.zero_masked(x), self.qkv_proj)
        q, k, v = heads.unflatten(-1, (-1, self.head_dim)).split([self.num_heads, *2 * [self.num_key_value_heads]], 2)
        q, k = self._normalise_and_rotate(q, k, places.rotary)
        y = F.linear(self._attend_tokens(q, k, v, places).flatten(2), self.o_proj)
        if cache is not None:
            cache._commit(self, places.real)
        return y

    def extra_repr(self) -> str:
        names = "hidden_size", "num_key_value_heads", "top_k", "block_size", "local_blocks"
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)}" for name in names)])

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **lengths: Any) -> Tensor:
        groups = q.detach().unflatten(-2, (self.num_key_value_heads, -1)).mean(-2)
        options = {"block_size": self.block_size, **lengths}
        blocks = route_blocks(
            groups, k, self.top_k, local_blocks=self.local_blocks, pool="mean", backend=self.backend, **options
        )
        return super()._attend(q, k, v, blocks=blocks, **options)
