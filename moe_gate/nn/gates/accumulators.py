"""What a router adds up while it trains, and how the sums survive checkpointing and `torch.compile`.

Checkpointing runs a forward pass twice, and a compiled one cannot tell from Python which run it is in. So all
state is held in tensors, and whatever depends on the moment happens inside an operator, which no compiler traces.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate import stored
from moe_gate.interop.torch_internals import mark_static_address
from moe_gate.nn.gates.checkpointing import in_reentrant_checkpoint, is_extra_pass
from moe_gate.operators import define
from moe_gate.routing import Routing
from moe_gate.rule import HISTOGRAM_BINS

LOSSES = ("balance", "sequence_balance", "z")


class Accumulators:
    """A router's load and losses. They are not buffers, which DDP would overwrite with rank 0's and a cast round.

    Attributes:
        load: The tokens that chose each expert since the last reset.
        logged_load: What resets for logging took from `load`. The next update of the selection bias still uses it.
        histogram: Under quantile balancing, the sum of `Routing.histogram` since the last update of the bias.
        losses: The sum of each of `LOSSES`.
        pass_scale: The scale of the auxiliary gradients, during a backward pass that states one.
        fixed_scale: Their scale in any other pass, if one was set.
        has_losses: Whether the host knows that `losses` was added to. A compiled call does not tell it.
    """

    has_losses = False
    histogram: Tensor | None = None

    def __init__(self, experts: int, device: torch.device) -> None:
        self.load = _zeros((experts,), torch.int64, device)
        self.logged_load = _zeros((experts,), torch.int64, device)
        self.losses = _zeros((len(LOSSES),), torch.float32, device)
        self.pass_scale = _zeros((), torch.float32, device)
        self.fixed_scale: Tensor | None = None

    def emptied(self, experts: int, device: torch.device) -> "Accumulators":
        """New ones that keep only the settings: the fixed scale, and whether there is a histogram."""
        new = Accumulators(experts, device)
        new.keep_histogram(self.histogram is not None)
        if self.fixed_scale is not None:
            new.set_fixed_scale(self.fixed_scale)
        return new

    def moved(self, experts: int, device: torch.device) -> "Accumulators":
        """A copy on `device`. If experts were pruned or added, the load starts again from zero."""
        new = self.emptied(experts, device)
        if not self.load.is_meta:
            new.losses.copy_(self.losses)
            if experts == len(self.load):
                new.load.copy_(self.load)
                new.logged_load.copy_(self.logged_load)
                if new.histogram is not None and self.histogram is not None:
                    new.histogram.copy_(self.histogram)
        return new

    def keep_histogram(self, wanted: bool) -> None:
        if wanted != (self.histogram is not None):
            self.histogram = _zeros((len(self.load), HISTOGRAM_BINS), torch.int32, self.load.device) if wanted else None

    def set_fixed_scale(self, scale: float | Tensor) -> None:
        if self.fixed_scale is None:  # On the meta device it would lose its value.
            self.fixed_scale = _zeros((), torch.float32, torch.device("cpu") if self.load.is_meta else self.load.device)
        # `data` keeps the version, which a compiled graph that saved the scale checks.
        self.fixed_scale.data.fill_(scale.detach().reshape(()) if isinstance(scale, Tensor) else scale)

    def add_load(self, routing: Routing) -> None:
        _add_once(self.load, count_choices(routing), torch.is_grad_enabled())
        if self.histogram is not None and routing.histogram is not None:
            _add_once(self.histogram, routing.histogram, torch.is_grad_enabled())

    def add_losses(self, losses: tuple[Tensor, ...]) -> None:
        _add_once(self.losses, torch.stack(losses).detach(), torch.is_grad_enabled())
        if not is_compiling() and not is_extra_pass():
            self.has_losses = True

    def clear_load(self) -> None:
        self.load.zero_()
        self.logged_load.zero_()
        if self.histogram is not None:
            self.histogram.zero_()

    def clear_losses(self) -> None:
        _clear(self.losses)
        self.has_losses = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stored.upgrade_accumulators(state))


def chosen_slots(routing: Routing) -> Tensor:
    """`[..., K]`: true for the choices of real tokens, whether or not they found room."""
    if routing.kept is None:
        return torch.ones_like(routing.indices, dtype=torch.bool)
    return routing.kept if routing.dropped is None else routing.kept | routing.dropped


def count_choices(routing: Routing) -> Tensor:
    """`Routing.counts`, from the indices if the routing has no statistics."""
    if routing.counts is not None:
        return routing.counts
    ids = routing.indices.flatten().long()
    return ids.new_zeros(routing.num_experts).scatter_add_(0, ids, chosen_slots(routing).flatten().long())


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training could not add to inference tensors.
        tensor = torch.zeros(shape, dtype=dtype, device=device)
    mark_static_address(tensor)
    return tensor


def _add_in_training(total: Tensor, amount: Tensor, grad_enabled: bool) -> None:
    if not is_extra_pass() and (grad_enabled or in_reentrant_checkpoint()):
        total += amount


def _add_all_samples(_: Any, dims: Any, total: Tensor, amounts: Tensor, grad_enabled: bool) -> tuple[None, None]:
    _add_once(total, amounts.sum(dims[1]), grad_enabled)
    return None, None


def _set_to_zero(total: Tensor) -> None:
    total.zero_()


_add_once = define(
    "add_once(Tensor(a!) total, Tensor amount, bool grad_enabled) -> ()",
    _add_in_training,
    lambda *_: None,
    any_device=True,
)
torch.library.register_vmap("moe_gate::add_once", _add_all_samples)
# `torch.func.grad` refuses a plain `zero_` of a tensor that is not an input of its function.
_clear = define("clear(Tensor(a!) total) -> ()", _set_to_zero, lambda _: None, any_device=True)
