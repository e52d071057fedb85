"""One router's part in `replay`, and which experts it takes when a checkpoint repeats a call.

Autograd numbers its nodes as it makes them. The number of the node that sets off a repeat thus tells whether the first
pass came before the `with` block, within it or after it.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C._autograd import _get_sequence_nr as next_node_number

from moe_gate.nn.ledger import may_be_repeated, may_train, recomputing


class Player:
    """Hands out `calls` in order. `earlier` is the player that the router had until now."""

    def __init__(self, name: str, calls: Tensor | Sequence[Tensor], earlier: "Player | None") -> None:
        self.name = name
        self.calls = [calls] if isinstance(calls, Tensor) else list(calls)
        self.played = 0
        self.finished = False
        self.within_repeat = recomputing()  # The `with` block is itself inside the checkpoint.
        self.latest: Tensor | None = None
        self.open_calls = 0  # Those that a checkpoint has yet to repeat.
        self.begin, self.end = next_node_number(), sys.maxsize
        self.known_from = 0  # The experts of passes with older nodes are forgotten.
        self.lost_calls = False
        self.outer: tuple[int, Tensor | None] | None = None  # The running backward pass, and its latest repeat.
        if earlier is not None:
            self.known_from = earlier.known_from if earlier.latest is None else earlier.end
            self.lost_calls = earlier.open_calls > 0

    @property
    def awaits_repeat(self) -> bool:
        return self.open_calls > 0 or self.lost_calls

    def finish(self) -> None:
        self.finished, self.end, self.calls = True, next_node_number(), []

    def repeated_by(self, other: "Player") -> None:
        """`other` has served a repeat in this player's place."""
        self.open_calls, self.lost_calls = 0, False
        self._note_repeat(other.latest)

    @torch._disable_dynamo  # torch.compiler.disable, without its slow import
    def next(self, x: Tensor) -> Tensor | None:
        if recomputing() and not self.within_repeat:
            return self._repeat()
        self._leave_backward()  # One that raised has not.
        if not self.finished:
            return self._play(x)
        if not self.open_calls and may_train():
            self.lost_calls = False
            if self.latest is not None:
                self.latest, self.known_from = None, self.end
        return None

    def _play(self, x: Tensor) -> Tensor:
        if self.played == len(self.calls):
            raise RuntimeError(f"{self.name!r} has {len(self.calls)} recorded calls, and is being called once more")
        ids, tokens = self.calls[self.played], x.shape[:-1]
        self.played += 1
        if ids.ndim == 0 or ids.shape[:-1].numel() != tokens.numel():
            raise ValueError(f"{self.name!r} has indices of shape {list(ids.shape)} for {list(tokens)} tokens")
        # Indices recorded under inference_mode cannot be saved for backward, but a copy can.
        ids = ids.to(x.device, copy=ids.is_inference()).reshape(*tokens, ids.shape[-1])
        if may_be_repeated():
            self.latest, self.known_from = ids, self.begin
            self.open_calls += 1
        return ids

    def _repeat(self) -> Tensor | None:
        if self.outer is not None and self.outer[0] != torch._C._current_graph_task_id():
            return self.outer[1]  # A checkpoint within a reentrant one, whose repeat made its nodes.
        node = torch._C._current_autograd_node()
        ids = self._taken_at(self.begin if node is None else node._sequence_nr())
        self._note_repeat(ids)
        return ids

    def _taken_at(self, node_number: int) -> Tensor | None:
        if node_number >= self.end:
            return None
        if node_number < self.known_from:
            raise RuntimeError(
                f"a checkpoint repeats a call whose experts {self.name!r} no longer knows: "
                "call backward before the next replay, or pass indices= to the gate"
            )
        if self.open_calls > 1:
            raise RuntimeError(
                f"{self.name!r} replayed {self.open_calls} calls, and a checkpoint now repeats one of them: "
                "call backward after each forward pass, or pass indices= to the gate"
            )
        self.open_calls = 0
        return self.latest

    def _note_repeat(self, ids: Tensor | None) -> None:
        self.outer = torch._C._current_graph_task_id(), ids
        torch.autograd.Variable._execution_engine.queue_callback(self._leave_backward)

    def _leave_backward(self) -> None:
        self.outer = None
