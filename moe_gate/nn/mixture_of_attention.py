"""`MixtureOfAttention`: experts own the query and output projections, and share the keys and values."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moe_gate.nn.attention_base import ExpertAttention, Rotary, rotate
from moe_gate.nn.cache import KeyValueCache
from moe_gate.nn.checks import check_flag
from moe_gate.nn.gate import Gate
from moe_gate.ops import DispatchPlan, combine, dispatch
from moe_gate.ops.experts import autocast
from moe_gate.ops.grouped import grouped_linear
from moe_gate.routing import Routing


class MixtureOfAttention(ExpertAttention):
    """JetMoE's attention. Each of a token's K experts makes queries, which all attend to the same keys and values.

    Args:
        gate: It gives the hidden size and the number of experts.
        num_heads: Of the keys and values, and of each expert's queries.
        head_dim: The size of a head.
        bias: Add a learned vector to the result.
        causal: As in `attend`, and so is `window`.
        rope_theta: The base of the rotary embedding, or None for none.
        backend: For all but the gate. By default the gate's.
        device: Of the parameters made here, as is `dtype`. By default the gate's.
    """

    def __init__(
        self,
        gate: Gate,
        num_heads: int,
        head_dim: int,
        *,
        bias: bool = False,
        causal: bool = True,
        window: int | None = None,
        rope_theta: float | None = 10000.0,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(gate, num_heads, head_dim, causal, window, rope_theta, backend)
        check_flag("bias", bias)
        experts, hidden, width = gate.num_experts, gate.hidden_size, num_heads * head_dim
        self.q_proj = self._parameter(experts, width, hidden, device=device, dtype=dtype)
        self.kv_proj = self._parameter(2 * width, hidden, device=device, dtype=dtype)
        self.o_proj = self._parameter(experts, hidden, width, device=device, dtype=dtype)
        self.bias = self._parameter(hidden, device=device, dtype=dtype) if bias else None
        self._reset_projections()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
        rotary: Rotary | None = None,
    ) -> Tensor:
        """Maps `[batch, length, hidden]`. Masked tokens are seen by none, take no position, and give zero.

        `indices` goes to the gate, and `rotary` is your own `(cos, sin)` in place of `rope_theta`'s.
        """
        routing, real, rotary = self._begin(x, mask, indices, cache, rotary)
        x = autocast(x if mask is None else torch.where(mask[..., None], x, 0))
        k, v = rearrange(F.linear(x, self.kv_proj), "b t (two h d) -> two b t h d", two=2, d=self.head_dim).unbind()
        q, k = rotate(self._queries(x, routing), rotary), rotate(k, rotary)
        heads = self._attend(q, k, v) if mask is None and cache is None else self._attend_real(q, k, v, real, cache)
        y = self._project(heads, routing)
        if self.bias is None:
            return y
        bias = self.bias.to(y.dtype)
        return y + (bias if mask is None else mask[..., None] * bias)

    def _queries(self, x: Tensor, routing: Routing) -> Tensor:
        """`[batch, length, heads * K, head_dim]`: the K queries that read one key head lie side by side."""
        rows, plan = dispatch(x, routing, backend=self.backend)
        rows = grouped_linear(rows, autocast(self.q_proj), plan.offsets)
        # Combining each slot alone, with a weight of 1, undoes the sort.
        alone = DispatchPlan(plan.offsets, plan.positions[..., None], torch.ones_like(plan.weights)[..., None])
        return rearrange(combine(rows, alone, backend=self.backend), "b t k (h d) -> b t (h k) d", d=self.head_dim)

    def _project(self, heads: Tensor, routing: Routing) -> Tensor:
        slots = rearrange(heads, "b t (h k) d -> b t k (h d)", h=self.num_heads)
        kept = None if routing.kept is None else routing.kept[..., None]
        alone = Routing(routing.weights[..., None], routing.indices[..., None], routing.num_experts, kept)
        rows, plan = dispatch(slots, alone, backend=self.backend)
        rows = grouped_linear(rows, autocast(self.o_proj), plan.offsets)
        return combine(rows, DispatchPlan(plan.offsets, plan.positions[..., 0], routing.weights), backend=self.backend)

    def _attend_real(self, q: Tensor, k: Tensor, v: Tensor, real: Tensor, cache: KeyValueCache | None) -> Tensor:
        """Packs the real tokens first, so that padding may lie anywhere and no shape depends on it."""
        order = real.flatten().byte().argsort(descending=True, stable=True)
        bounds = F.pad(real.sum(1).cumsum(0), (1, 0))
        queries, keys, values = (each.flatten(0, 1).index_select(0, order) for each in (q, k, v))
        heads = self._attend_segments(queries, keys, values, bounds, cache)
        return torch.empty_like(heads).index_copy_(0, order, heads).view(q.shape)
