"""`MixtureOfAttention`: experts own the query and output projections, and share the keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.nn.attention.base import ExpertAttention
from moe_gate.nn.attention.cache import KeyValueCache
from moe_gate.nn.gates.gate import Gate
from moe_gate.ops.attention.heads import Rotary, expert_outputs, expert_queries, keys_and_values
from moe_gate.ops.autocast import autocast
from moe_gate.settings import check_flag


class MixtureOfAttention(ExpertAttention):
    """JetMoE's attention. Each of a token's K experts makes queries, which all attend to the same keys and values.

    Args:
        gate: It gives the hidden size and the number of experts.
        num_heads: Of the keys and values, and of each expert's queries.
        head_dim: The size of a head.
        bias: Add a learned vector to the result.
        causal: As in `attend`, and so is `window`.
        rope_theta: The base of the rotary embedding, or None for none.
        qk_norm: Put each head of queries and keys through an RMSNorm, before that embedding.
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
        qk_norm: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(gate, num_heads, head_dim, causal, window, rope_theta, backend)
        check_flag("bias", bias)
        experts, hidden, width = gate.num_experts, gate.hidden_size, self.num_heads * self.head_dim
        self.q_proj = self._parameter(experts, width, hidden, device=device, dtype=dtype)
        self.kv_proj = self._parameter(2 * width, hidden, device=device, dtype=dtype)
        self.o_proj = self._parameter(experts, hidden, width, device=device, dtype=dtype)
        self.bias = self._parameter(hidden, device=device, dtype=dtype) if bias else None
        self._add_norms(qk_norm, device, dtype)
        self._reset_projections()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
        rotary: Rotary | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """Maps `[batch, length, hidden]`. Masked tokens are seen by none, take no position, and give zero.

        `indices` goes to the gate, and `rotary` is your own `(cos, sin)` in place of `rope_theta`'s.
        `documents` is `[batch, length]` integers, and a run of equal ones is attended to as a sequence of its own.
        """
        real, rotary, first = self._place(x, mask, cache, rotary, documents)
        routing = self._route(x, mask, indices, documents)
        x = autocast(x if mask is None else torch.where(real[..., None], x, 0))
        fused_rotary = None if self.qk_norm else rotary  # The norm has to come first.
        q, plan = expert_queries(x, routing, self.q_proj, self.head_dim, fused_rotary, self.backend)
        k, v = keys_and_values(F.linear(x, self.kv_proj), self.head_dim, fused_rotary, self.backend)
        if self.qk_norm:
            q, k = self._normalise_and_rotate(q, k, rotary)
        heads = self._attend_tokens(q, k, v, None if mask is None and cache is None else real, cache, first)
        y = expert_outputs(heads, plan, self.o_proj, self.backend)
        if self.bias is not None:
            bias = self.bias.to(y.dtype)
            y = y + (bias if mask is None else real[..., None] * bias)
        if cache is not None:
            cache._commit(self, real)
        return y
