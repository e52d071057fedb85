"""`RoutedAttention`: each expert is a whole attention block over the tokens that chose it."""

import torch
from torch import Tensor

from moe_gate.nn.attention.base import ExpertAttention, Places, check_key_heads
from moe_gate.nn.documents import split_segments
from moe_gate.nn.gates.gate import Gate
from moe_gate.ops import DispatchPlan, combine, dispatch
from moe_gate.ops.autocast import autocast
from moe_gate.ops.experts import grouped_linear
from moe_gate.routing import Routing


class RoutedAttention(ExpertAttention):
    """In each of its K experts, a token attends to those tokens of its sequence that chose that expert too.

    The options are `MixtureOfAttention`'s, but for `bias`. `num_heads` is of each expert's queries, and
    `num_key_value_heads`, which divides it, of its keys. `causal` and the rotary embedding go by position in the
    sequence, while `window` counts only the expert's own tokens.
    """

    def __init__(
        self,
        gate: Gate,
        num_heads: int,
        head_dim: int,
        *,
        num_key_value_heads: int | None = None,
        causal: bool = True,
        window: int | None = None,
        rope_theta: float | None = 10000.0,
        qk_norm: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(gate, num_heads, head_dim, causal, window, rope_theta, backend)
        num_heads, head_dim = self.num_heads, self.head_dim
        self.num_key_value_heads = key_heads = check_key_heads(num_key_value_heads, num_heads)
        experts, hidden, all_heads = gate.num_experts, gate.hidden_size, num_heads + 2 * key_heads
        self.qkv_proj = self._parameter(experts, all_heads * head_dim, hidden, device=device, dtype=dtype)
        self.o_proj = self._parameter(experts, hidden, num_heads * head_dim, device=device, dtype=dtype)
        self._add_norms(qk_norm, device, dtype)
        self._reset_projections()

    def _run_experts(self, x: Tensor, routing: Routing, places: Places) -> Tensor:
        (batch, length, _), rotary, backend = x.shape, places.rotary, self.backend
        rows, plan = dispatch(autocast(x), routing, backend=backend)
        tokens, bounds = _segments(plan, batch, length, places.first)
        if rotary is not None:
            cos, sin = (table.expand(batch, -1, -1).flatten(0, 1).index_select(0, tokens) for table in rotary)
            rotary = cos, sin

        heads = grouped_linear(rows, plan.offsets, self.qkv_proj, backend=backend).unflatten(1, (-1, self.head_dim))
        q, k, v = heads.split([self.num_heads, self.num_key_value_heads, self.num_key_value_heads], 1)
        # Rows past the last offset hold any bits, which would reach the gradients of the gains and of the tables.
        if self.qk_norm or (rotary is not None and (rotary[0].requires_grad or rotary[1].requires_grad)):
            is_kept = (torch.arange(q.shape[0], device=q.device) < plan.offsets[-1])[:, None, None]
            q, k = torch.where(is_kept, q, 0), torch.where(is_kept, k, 0)
        q, k = self._normalise_and_rotate(q, k, rotary)
        heads = self._attend_segments(q, k, v, bounds, places.cache, tokens, length)
        rows = grouped_linear(heads.flatten(1), plan.offsets, self.o_proj, backend=backend)
        return combine(rows, plan, backend=backend)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_key_value_heads={self.num_key_value_heads}"


def _segments(plan: DispatchPlan, batch: int, length: int, first: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's token, and the bounds of the segments. Rows go by expert and then by token, so a segment is a run."""
    positions, device = plan.positions.flatten().long(), plan.positions.device
    numbers = torch.arange(positions.shape[0], device=device)
    tokens = torch.zeros_like(numbers).scatter_(0, positions, numbers // plan.positions.shape[-1])
    segments = torch.searchsorted(plan.offsets.long(), numbers, right=True) * batch + tokens // max(length, 1)
    if first is not None:
        return tokens, split_segments(segments, first.flatten()[tokens], plan.offsets[-1])
    return tokens, torch.searchsorted(segments, torch.arange(plan.offsets.shape[0] * batch + 1, device=device))
