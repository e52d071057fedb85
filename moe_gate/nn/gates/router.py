"""What gates and patched routers share: auxiliary losses, counting the load, and recording and replay."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moe_gate import stored
from moe_gate.nn.gates.accumulators import Accumulators
from moe_gate.nn.gates.checkpointing import may_train
from moe_gate.nn.gates.float32_bias import Float32Bias, attribute_at
from moe_gate.nn.gates.loss_scale import attach_loss
from moe_gate.nn.gates.losses import sequence_balance_loss
from moe_gate.nn.gates.replayer import Replayer
from moe_gate.ops.checks import as_ids
from moe_gate.routing import Routing
from moe_gate.settings import check_choice, check_flag, check_not_negative, check_type

Check = Callable[[str, Any], Any]
BALANCING = ("sign", "quantile")
COEFFICIENTS = ("balance_coeff", "sequence_balance_coeff", "z_coeff")


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def scheduled(check: Check) -> Check:
    """For a setting that a schedule may assign. None turns it off, and a tensor is not read, since that would wait."""
    return lambda name, value: value if value is None or isinstance(value, Tensor) else check(name, value)


class Router(Float32Bias):
    """A module that the functions of a whole model can reach, such as `record` and `update_selection_bias`.

    It has no `__init__`, so it can be mixed into a module that exists already. Its `forward` routes with
    `indices=self.replayed(x)` and passes the result to `self.observe`. To count load, it needs `_accumulators`.
    """

    replayable: ClassVar[bool] = True
    has_auxiliary_losses: ClassVar[bool] = False
    # Each assignment of one of these settings is checked, in a constructor and later.
    _setting_checks: ClassVar[dict[str, Check]] = {
        "track_load": check_flag,
        "balancing": partial(check_choice, allowed=BALANCING),
        **dict.fromkeys(COEFFICIENTS, scheduled(check_not_negative)),
    }

    track_load: bool = False
    balancing: str = "sign"
    balance_coeff: float = 0.0
    sequence_balance_coeff: float = 0.0
    z_coeff: float = 0.0
    _accumulators: Accumulators
    _recorder: Callable[[Routing, int | None], None] | None = None
    _replayer: Replayer | None = None

    @property
    def load(self) -> Tensor:
        """`[experts]`, int64: the real tokens that chose each expert in training on this rank, since the last reset."""
        if not self.track_load:
            raise RuntimeError("this router does not count its load: make it, or patch the model, with track_load=True")
        return self.accumulators().load

    @property
    def loss_coeffs(self) -> tuple[float, float, float]:
        """The coefficients of the balance loss, the per-sequence balance loss and the z-loss."""
        return self.balance_coeff, self.sequence_balance_coeff, self.z_coeff

    @property
    def counts_margins(self) -> bool:
        """Whether its calls in training must fill `Routing.histogram`."""
        return self.track_load and self.balancing == "quantile"

    def is_training(self) -> bool:
        """Whether calls with gradients count their load and train with the auxiliary losses."""
        return self.training

    def is_bypassed(self, block: nn.Module | None) -> bool:
        """Whether another library may have taken over its work. `block` is this router's parent."""
        return False

    def accumulators(self, device: torch.device | None = None, experts: int | None = None) -> Accumulators:
        """`forward` gives both arguments, because loaders move weights and pruning shrinks them behind its back."""
        load = self._accumulators.load
        if device is None:
            device = self._device() if load.is_meta else load.device
        if experts is None:
            experts = load.shape[0]
        if device != load.device or experts != load.shape[0]:
            self._accumulators = self._accumulators.moved(experts, device)
        return self._accumulators

    def replayed(
        self, x: Tensor, token_shape: tuple[int, ...] | None = None, choose: Callable[[], Tensor] | None = None
    ) -> Tensor | None:
        """The experts that the tokens `x` must take, or None if the choice is free.

        `token_shape` is the `[batch, length]` of tokens that arrive flattened. `choose` gives the router's own choice
        for all tokens, and is called only in a replay that has a `free_id`.
        """
        replayer = self._replayer
        # A replayer outlives its `with` block for the sake of checkpoints, but breaks a graph only while one is due.
        if replayer is None or (torch.compiler.is_compiling() and replayer.is_idle):
            return None
        call = replayer.next(x, token_shape)
        if call is None or call.free is None:
            return None if call is None else call.ids
        if choose is None:
            raise ValueError(f"{replayer.name!r} is of type {type(self).__name__}, which cannot replay with a free_id")
        with torch.no_grad():
            own = choose()
        return torch.where(call.free, own, as_ids(call.ids, x, own.shape[-1]))

    def observe(self, routing: Routing, batch: int | None = None) -> Routing:
        """Counts and records the routing, where that is asked for. `batch` is the rows that flat tokens came in."""
        if self.track_load and self.is_training() and may_train():
            self.accumulators(routing.indices.device, routing.num_experts).add_load(routing)
        if self._recorder is not None:
            self._recorder(routing, batch)
        return routing

    def stored_selection_bias(self, block: nn.Module | None) -> Tensor | None:
        """The tensor that `update_selection_bias` moves, if there is one. `block` is this router's parent."""
        return attribute_at(self, "selection_bias")

    def experts_per_token(self) -> int:
        """K, for a router that can balance by quantiles."""
        raise NotImplementedError(f'{type(self).__name__} cannot take balancing="quantile"')

    def _why_no_selection_bias(self) -> str:
        return "a TopKGate gets one with selection_bias=True"

    def _attach_losses(self, weights: Tensor, routing: Routing, score: str, documents: Tensor | None) -> Tensor:
        """Ties the losses of `routing` to `weights`, the one way out of a checkpointed block that every model has."""
        balance = sequence_balance = z = weights.new_zeros((), dtype=torch.float32)
        if self.balance_coeff:
            balance = self._balance_loss(routing)
        if self.sequence_balance_coeff:
            sequence_balance = sequence_balance_loss(routing, score, documents)
        if self.z_coeff:
            z = routing.z_loss()
        accumulators = self.accumulators(weights.device, routing.num_experts)
        losses = balance, sequence_balance, z
        accumulators.add_losses(losses)
        # Not `add` with `alpha`, which would compile anew for each value of a coefficient.
        terms = [coeff * loss for coeff, loss in zip(self.loss_coeffs, losses, strict=True) if coeff]
        return attach_loss(weights, sum(terms[1:], terms[0]), accumulators)

    def _balance_loss(self, routing: Routing) -> Tensor:
        return routing.balance_loss()

    def _device(self) -> torch.device:
        """Where the accumulators belong between calls."""
        raise NotImplementedError

    def _move_accumulators(self) -> None:
        if "_accumulators" in vars(self):
            self.accumulators(self._device())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._move_accumulators()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._move_accumulators()  # assign=True may have moved the weight.

    def __setattr__(self, name: str, value: Any) -> None:
        if (check := self._setting_checks.get(name)) is not None:
            value = check(name, value)
            if name in COEFFICIENTS and not self.has_auxiliary_losses and value:
                raise ValueError(f"{type(self).__name__} has no auxiliary losses, so it takes no {name}")
        super().__setattr__(name, value)
        if name == "balancing":
            self._accumulators.keep_histogram(value == "quantile")

    def __dir__(self) -> list[str]:
        # `torch.jit` and `inspect` read every name that is listed.
        return [name for name in super().__dir__() if name != "load" or self.track_load]

    def __getstate__(self) -> dict[str, Any]:
        # The `with` block that ends a recording or a replay would never reach a copy.
        return {key: value for key, value in super().__getstate__().items() if key not in ("_recorder", "_replayer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.upgrade_router(state))


def find_routers(model: nn.Module) -> dict[str, Router]:
    """By name. Having none is an error, so that no function of a model silently does nothing."""
    check_type("model", model, nn.Module, "a torch.nn.Module")
    found = {name: module for name, module in model.named_modules() if isinstance(module, Router)}
    if not found:
        raise ValueError(
            f"this {type(model).__name__} has no TopKGate and no other router of moe_gate's: "
            "a model of transformers needs moe_gate.patch first"
        )
    return found
