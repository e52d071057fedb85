"""What all gates share: a linear layer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.nn.checks import check_placement
from moe_gate.nn.gates.accumulators import Accumulators
from moe_gate.nn.gates.router import Router
from moe_gate.ops.checks import BACKENDS, INDEX_DTYPES
from moe_gate.settings import check_choice, check_flag, check_integer


class Gate(Router):
    """The base of `TopKGate` and `ExpertChoiceGate`. A subclass calls `reset_parameters` when it is complete."""

    weight: Tensor
    bias: Tensor | None
    _setting_checks = Router._setting_checks | {
        "return_logits": check_flag,
        "index_dtype": partial(check_choice, allowed=INDEX_DTYPES),
        "backend": partial(check_choice, allowed=BACKENDS),
    }

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        bias: bool,
        track_load: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size = check_integer("hidden_size", hidden_size, 1)
        self.num_experts = num_experts = check_integer("num_experts", num_experts, 1)
        self.track_load = track_load
        check_flag("bias", bias)
        check_placement(device, dtype)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(num_experts, device=device, dtype=dtype)) if bias else None
        )
        self._accumulators = Accumulators(num_experts, self.weight.device)

    def reset_parameters(self) -> None:
        """Draws the weight as `nn.Linear` does. The bias starts at zero, so that no expert is favoured."""
        bound = self.hidden_size**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        self._accumulators = self._accumulators.emptied(self.num_experts, self.weight.device)

    def _device(self) -> torch.device:
        return self.weight.device

    def _describe(self, constructor: Callable[..., None], **settings: Any) -> str:
        """For `extra_repr`: the arguments of `constructor` that differ from their defaults."""
        values = vars(self) | {"bias": self.bias is not None} | settings
        parameters = inspect.signature(constructor).parameters.values()
        return ", ".join(
            f"{p.name}={values[p.name]!r}" for p in parameters if values.get(p.name, p.default) != p.default
        )
