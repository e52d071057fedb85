"""Recording the experts that a model chooses, and making it choose them again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from moe_gate.nn.ledger import count_choices, recomputing
from moe_gate.nn.player import Player
from moe_gate.routing import Routing

M = TypeVar("M", bound=nn.Module)


@dataclass
class Recording:
    """What a model's routers chose, by module name, in the model's order."""

    indices: dict[str, list[Tensor]] = field(default_factory=dict)
    """One `[..., K]` tensor for each call."""
    load: dict[str, Tensor] = field(default_factory=dict)
    """`[experts]`, int64: how many real tokens chose each expert, over all calls."""


class Router(nn.Module):
    """A module that `record`, `replay` and `expert_load` can reach.

    It needs no `__init__`, so it can be mixed into a module that exists already. Its `forward` routes with
    `indices=self.replayed(x)` and passes the result to `self.observe`.
    """

    replayable: ClassVar[bool] = True
    track_load: bool = False
    _recorder: "_Recorder | None" = None
    _player: Player | None = None

    @property
    def load(self) -> Tensor:
        """`[experts]`, int64: the tokens that chose each expert in training, for a router with `track_load`."""
        raise NotImplementedError

    def stored_selection_bias(self, block: nn.Module | None) -> Tensor | None:
        """The tensor that `update_selection_bias` moves, if there is one. `block` is this router's parent."""
        return getattr(self, "selection_bias", None)

    def __getstate__(self) -> dict[str, Any]:
        # The `with` block that ends a recording or a replay would never reach a copy.
        return {name: value for name, value in super().__getstate__().items() if name not in ("_recorder", "_player")}

    def replayed(self, x: Tensor) -> Tensor | None:
        """The experts that the tokens `x` must take, or None if the choice is free."""
        player = self._player
        # A player outlives its `with` block for the sake of checkpoints, but breaks a graph only while one is due.
        if player is None or (torch.compiler.is_compiling() and player.finished and not player.awaits_repeat):
            return None
        return player.next(x)

    def observe(self, routing: Routing) -> Routing:
        if self._recorder is not None:
            self._recorder.add(routing)
        return routing


@contextmanager
def record(model: nn.Module) -> Iterator[Recording]:
    """Collects the choices of every router in `model`, in any mode. A checkpoint's second pass is left out."""
    routers = find_routers(model)
    if any(router._recorder is not None for router in routers.values()):
        raise RuntimeError("this model is being recorded already")
    recording = Recording({name: [] for name in routers})
    for name, router in routers.items():
        router._recorder = _Recorder(name, recording)
    try:
        yield recording
    finally:
        recording.load = {name: recording.load[name] for name in routers if name in recording.load}
        for router in routers.values():
            del router._recorder


@contextmanager
def replay(model: nn.Module, recording: Recording | Mapping[str, Tensor | Sequence[Tensor]]) -> Iterator[None]:
    """Makes routers take recorded experts, call by call. Weights and gradients come from today's logits.

    Args:
        model: A model or any part of one.
        recording: What `record` gave, or module names with their `[..., K]` indices: a tensor for one call, or a
            sequence for several. Routers that are not named choose freely.
    """
    routers = find_routers(model)
    calls = recording.indices if isinstance(recording, Recording) else recording
    for name in calls:
        if name not in routers:
            raise ValueError(f"recording names {name!r}, but this model's routers are {list(routers)}")
        if not routers[name].replayable:
            raise ValueError(f"{name!r} is of type {type(routers[name]).__name__}, which cannot replay")
        if (player := routers[name]._player) is not None and not player.finished:
            raise RuntimeError(f"{name!r} is replaying already")
    earlier = {name: routers[name]._player for name in calls}
    players = [Player(name, ids, earlier[name]) for name, ids in calls.items()]
    for player in players:
        routers[player.name]._player = player
    try:
        yield
    finally:
        for player in players:
            player.finish()
            if player.within_repeat and (first := earlier[player.name]) is not None:
                first.repeated_by(player)
                routers[player.name]._player = first


def find_routers(model: nn.Module) -> dict[str, Router]:
    return find(model, Router, "router of moe_gate's: a model of transformers needs moe_gate.patch first")


def find(model: nn.Module, kind: type[M], description: str) -> dict[str, M]:
    """The modules of one kind by name. Having none is an error, so that nothing is silently a no-op."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    found = {name: module for name, module in model.named_modules() if isinstance(module, kind)}
    if not found:
        raise ValueError(f"this {type(model).__name__} has no {description}")
    return found


@dataclass
class _Recorder:
    name: str
    recording: Recording

    @torch._disable_dynamo  # torch.compiler.disable, without its slow import
    def add(self, routing: Routing) -> None:
        if not recomputing():
            self.recording.indices[self.name].append(routing.indices.clone())  # The model may overwrite its own.
            self.recording.load[self.name] = count_choices(routing) + self.recording.load.get(self.name, 0)
