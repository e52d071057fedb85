"""What all gates share: a linear layer, and a count of each expert's load."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.nn.checks import check_flag, check_integer
from moe_gate.nn.ledger import Ledger
from moe_gate.nn.recording import Router


class Gate(Router):
    """The base of `TopKGate` and `ExpertChoiceGate`. A subclass calls `reset_parameters` when it is complete."""

    weight: Tensor
    bias: Tensor | None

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
        check_integer("hidden_size", hidden_size, 1)
        check_integer("num_experts", num_experts, 1)
        check_flag("bias", bias)
        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.track_load = track_load
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(num_experts, device=device, dtype=dtype)) if bias else None
        )
        self._ledger = Ledger(num_experts, self.weight.device)

    @property
    def load(self) -> Tensor:
        """`[experts]`, int64: the real tokens that chose each expert in training on this rank, since the last reset."""
        if not self.track_load:
            raise RuntimeError("this gate does not count its load: make it with track_load=True")
        return self._tallies.load

    @property
    def _tallies(self) -> Ledger:
        """The ledger, for use outside `forward`. A loader may have replaced meta parameters behind the gate's back."""
        return self._ledger_on(self.weight.device) if self._ledger.load.is_meta else self._ledger

    def _ledger_on(self, device: torch.device) -> Ledger:
        # FSDP and offloading move parameters behind a module's back, so `forward` checks the device too.
        if self._ledger.load.device != device:
            self._ledger = self._ledger.on(device)
        return self._ledger

    def reset_parameters(self) -> None:
        """Draws the weight as `nn.Linear` does. The bias starts at zero, so that no expert has a head start."""
        bound = self.hidden_size**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        scale, self._ledger = self._ledger.loss_scale, Ledger(self.num_experts, self.weight.device)
        self._ledger.loss_scale.copy_(scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._ledger_on(self.weight.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._ledger_on(self.weight.device)  # assign=True may have moved the weight.

    def _describe(self, constructor: Callable[..., None], **settings: Any) -> str:
        """For `extra_repr`: the arguments of `constructor` that differ from their defaults."""
        values = vars(self) | {"bias": self.bias is not None} | settings
        parameters = inspect.signature(constructor).parameters.values()
        return ", ".join(
            f"{p.name}={values[p.name]!r}" for p in parameters if values.get(p.name, p.default) != p.default
        )
