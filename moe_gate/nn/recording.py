"""Recording the experts that a model chooses, and making it choose them again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from moe_gate.nn.accumulators import count_choices
from moe_gate.nn.checkpointing import recomputing
from moe_gate.nn.replayer import Replayer
from moe_gate.nn.router import find_routers
from moe_gate.routing import Routing
from moe_gate.torch_internals import disable_compiler


@dataclass
class Recording:
    """What a model's routers chose, by module name, in the model's order."""

    indices: dict[str, list[Tensor]] = field(default_factory=dict)
    """One `[..., K]` tensor for each call."""
    load: dict[str, Tensor] = field(default_factory=dict)
    """`[experts]`, int64: how many real tokens chose each expert, over all calls."""


@contextmanager
def record(model: nn.Module) -> Iterator[Recording]:
    """Collects the choices of every router in `model`, in any mode. A checkpoint's second pass is left out."""
    routers = find_routers(model)
    if any(router._recorder is not None for router in routers.values()):
        raise RuntimeError("this model is being recorded already")
    recording = Recording({name: [] for name in routers})
    for name, router in routers.items():
        router._recorder = partial(_add_call, recording, name)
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
        if (replayer := routers[name]._replayer) is not None and not replayer.finished:
            raise RuntimeError(f"{name!r} is replaying already")
    earlier = {name: routers[name]._replayer for name in calls}
    replayers = [Replayer(name, ids, earlier[name]) for name, ids in calls.items()]
    for replayer in replayers:
        routers[replayer.name]._replayer = replayer
    try:
        yield
    finally:
        for replayer in replayers:
            replayer.finish()
            if replayer.within_recomputation and (first := earlier[replayer.name]) is not None:
                first.recomputed_by(replayer)
                routers[replayer.name]._replayer = first


@disable_compiler
def _add_call(recording: Recording, name: str, routing: Routing) -> None:
    if not recomputing():
        recording.indices[name].append(routing.indices.clone())  # The model may overwrite the routing's indices.
        recording.load[name] = count_choices(routing) + recording.load.get(name, 0)
