"""`ExpertChoiceGate`: experts choose tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gate import reference
from moe_gate.nn.gates.accumulators import count_choices
from moe_gate.nn.gates.capacity import expert_capacity
from moe_gate.nn.gates.gate import Gate
from moe_gate.ops import route
from moe_gate.reference.sorting import stable_argsort
from moe_gate.routing import Routing
from moe_gate.rule import SCORES
from moe_gate.settings import check_choice, check_integer, check_positive


class ExpertChoiceGate(Gate):
    """Each expert takes the tokens that it scores highest, so the load is even by construction.

    It is not causal: whether a token is taken depends on all the others in the call, later ones included.

    A token gets any number of experts, even none. Its slots hold them best first, with their scores as weights,
    and its spare slots have zero weight and are false in `Routing.kept`.

    Args:
        hidden_size: The size of a token.
        num_experts: The number of experts.
        capacity_factor: The mean number of experts per token: each takes `ceil(factor * real tokens / experts)`.
        bias: Learn a bias for the logits.
        max_experts: Slots per token, by default one for every expert. With fewer, a token keeps its best.
        score: As in `route`, and so are `return_logits`, `index_dtype` and `backend`.
        track_load: In training, count each expert's tokens in `load`.
    """

    replayable = False  # A recording has only ids, which do not say which slots were kept.
    _setting_checks = Gate._setting_checks | {
        "capacity_factor": check_positive,
        "score": partial(check_choice, allowed=SCORES),
    }

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        capacity_factor: float,
        bias: bool = False,
        *,
        max_experts: int | None = None,
        score: str = "softmax",
        return_logits: bool = False,
        index_dtype: torch.dtype = torch.int64,
        backend: str = "auto",
        track_load: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, num_experts, bias, track_load, device, dtype)
        self.capacity_factor = capacity_factor
        self.max_experts = max_experts
        self.score = score
        self.return_logits = return_logits
        self.index_dtype = index_dtype
        self.backend = backend
        self.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None, *, documents: Tensor | None = None) -> Routing:
        """Routes `[..., hidden]` tokens. `mask` is true for real ones. `Routing.counts` is always filled.

        `documents` is accepted as by a `TopKGate`, and changes nothing: experts choose among all tokens of the call.
        """
        logits = route(x, self.weight, 1, self.bias, mask=mask, return_logits=True, backend=self.backend).logits
        assert logits is not None
        # Ranked as logarithms, so that a saturated score makes no tie.
        log_scores = logits.log_softmax(-1) if self.score == "softmax" else reference.log_scores(logits, self.score)
        keys = log_scores.detach()
        real = torch.ones_like(keys[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        taken = self._take(keys.reshape(-1, keys.shape[-1]), real.reshape(-1, 1)).view(keys.shape)

        ids = _best_first(keys, taken, dim=-1)[..., : self.max_experts]
        kept = taken.gather(-1, ids)
        routing = Routing(
            weights=log_scores.gather(-1, ids).exp().masked_fill(~kept, 0),
            indices=ids.to(self.index_dtype).contiguous(),
            num_experts=keys.shape[-1],
            kept=kept,
            logits=logits if self.return_logits else None,
        )
        return self.observe(routing.replace(counts=count_choices(routing)))

    def max_kept(self, tokens: int) -> int:
        """The most slots that it keeps of so many tokens, for `apply_experts`."""
        if not isinstance(tokens, torch.SymInt):
            tokens = check_integer("tokens", tokens, 0)
        # Experts may have been pruned. Between calls, a weight that FSDP or ZeRO-3 has flattened does not tell.
        experts = self.weight.shape[0] if self.weight.ndim == 2 else self.num_experts
        return experts * expert_capacity(tokens, self.capacity_factor, experts)

    def _take(self, keys: Tensor, real: Tensor) -> Tensor:
        """`[tokens, experts]`: true where the expert takes the token."""
        order = _best_first(keys, real.expand_as(keys), dim=0)
        capacity = expert_capacity(real.sum(), self.capacity_factor, keys.shape[1])
        fits = torch.arange(keys.shape[0], device=keys.device) < capacity
        return torch.empty_like(keys, dtype=torch.bool).scatter_(0, order, fits.unsqueeze(-1).expand_as(order))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_experts" and value is not None:
            value = check_integer(name, value, 1, self.num_experts)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return self._describe(ExpertChoiceGate.__init__)


def _best_first(keys: Tensor, eligible: Tensor, dim: int) -> Tensor:
    """A stable descending order in which NaN comes first, and all that is not eligible comes last."""
    finite = keys.nan_to_num(nan=torch.inf)  # -inf rises to the least finite value, above the fill.
    return stable_argsort(finite.masked_fill(~eligible, -torch.inf), dim, descending=True)
