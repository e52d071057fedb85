"""`MixtureOfAttention`: experts own the query and output projections, and share the keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.nn.attention.base import ExpertAttention, Places
from moe_gate.nn.gates.gate import Gate
from moe_gate.ops.attention.heads import expert_outputs, expert_queries, keys_and_values
from moe_gate.ops.autocast import autocast
from moe_gate.routing import Routing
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

    def _run_experts(self, x: Tensor, routing: Routing, places: Places) -> Tensor:
        x = autocast(places.zero_masked(x))
        fused_rotary = None if self.qk_norm else places.rotary  # The norm has to come first.
        q, plan = expert_queries(x, routing, self.q_proj, self.head_dim, fused_rotary, self.backend)
        k, v = keys_and_values(F.linear(x, self.kv_proj), self.head_dim, fused_rotary, self.backend)
        if self.qk_norm:
            q, k = self._normalise_and_rotate(q, k, places.rotary)
        y = expert_outputs(self._attend_tokens(q, k, v, places), plan, self.o_proj, self.backend)
        return y if self.bias is None else y + places.zero_masked(self.bias.to(y.dtype))
