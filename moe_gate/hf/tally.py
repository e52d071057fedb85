"""What balancing needs of a patched router: a count of its experts' load, and its selection bias."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moe_gate.hf.recipe import Recipe
from moe_gate.nn.ledger import Ledger, may_train
from moe_gate.nn.recording import Router
from moe_gate.routing import Routing


class Tallying(Router):
    """With `track_load`, it counts as a `TopKGate` does."""

    recipe: ClassVar[Recipe]
    _ledger: Ledger  # Set by `patch`, whether or not it counts.

    @property
    def load(self) -> Tensor:
        if not self.track_load:
            raise RuntimeError("this router does not count its load: patch it with track_load=True")
        return self._ledger.load

    def observe(self, routing: Routing) -> Routing:
        if self.track_load and self.training and may_train():
            # FSDP and offloading move parameters behind a module's back.
            if self._ledger.load.device != routing.indices.device:
                self._ledger = self._ledger.on(routing.indices.device)
            self._ledger.add_load(routing)
        return routing if self._recorder is None else super().observe(routing)

    def stored_selection_bias(self, block: nn.Module | None) -> Tensor | None:
        if self.recipe.argument != "selection_bias":
            return self._bias_in(self)
        if block is None:
            raise ValueError(f"the selection bias of this {type(self).__name__} belongs to its block: pass the block")
        return self._bias_in(block)

    def _bias_in(self, owner: Any) -> Tensor | None:
        for name in self.recipe.stored_bias.split("."):
            owner = getattr(owner, name, None)
        return owner

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # In bfloat16, a step of 1e-3 does not move a bias of 0.5. One that belongs to the block is out of reach.
        bias = self._bias_in(self) if self.track_load else None
        before = None if bias is None else bias.data
        super()._apply(fn, recurse)
        if before is not None and before.dtype == torch.float32:
            after = self._bias_in(self)
            if after is not None and after.dtype != torch.float32:
                after.data = before.to(after.device)
        if "_ledger" in vars(self):  # The routers of a probe have none.
            self._ledger = self._ledger.on(_device(self))
        return self


def new_ledger(router: nn.Module, experts: int) -> Ledger:
    with torch.inference_mode(False):  # Or training could not add to it.
        return Ledger(experts, _device(router))


def _device(router: nn.Module) -> torch.device:
    """Where its parameters are, or the CPU while they are offloaded or not loaded yet."""
    return next((each.device for each in router.parameters() if not each.is_meta), torch.device("cpu"))
