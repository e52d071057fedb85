"""What a gate tallies while it trains, and how the tallies survive checkpointing and `torch.compile`.

Checkpointing runs a forward pass twice, and a compiled one cannot tell from Python which run it is in. So all
state is held in tensors, and whatever depends on the moment happens inside an operator, which no compiler traces.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gate.routing import Routing

LOSSES = ("balance", "sequence_balance", "z")


class Ledger:
    """A gate's tallies. They are not buffers, which DDP would overwrite with rank 0's and a cast would round."""

    def __init__(self, experts: int, device: torch.device) -> None:
        self.load = torch.zeros(experts, dtype=torch.int64, device=device)
        self.losses = torch.zeros(len(LOSSES), dtype=torch.float32, device=device)
        # A setting, which must outlast the meta device.
        self.loss_scale = torch.ones((), dtype=torch.float32, device="cpu" if device.type == "meta" else device)
        for tally in vars(self).values():
            # So that compiled CUDA graphs use them in place. It is `mark_static_address` without Dynamo's import.
            tally._dynamo_static_input_type = "unguarded"

    def on(self, device: torch.device) -> "Ledger":
        """This ledger if it is on `device`, and else a copy there."""
        if self.load.device == device:
            return self
        moved = Ledger(len(self.load), device)
        for name, tally in vars(self).items():
            if not tally.is_meta:
                getattr(moved, name).copy_(tally)
        return moved

    def add_load(self, routing: Routing) -> None:
        torch.ops.moe_gate.add_once(self.load, count_choices(routing), torch.is_grad_enabled())

    def add_losses(self, losses: Tensor) -> None:
        torch.ops.moe_gate.add_once(self.losses, losses.detach().float(), torch.is_grad_enabled())

    def attach(self, loss: Tensor, weights: Tensor) -> Tensor:
        """`weights` again, but a backward pass through them also backpropagates `loss * loss_scale`."""
        return _Attach.apply(weights, loss, self.loss_scale)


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


def recomputing() -> bool:
    """Whether this forward pass is a checkpoint's second: only those run inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def may_train() -> bool:
    """Whether a backward pass may follow this forward pass."""
    if torch.compiler.is_compiling():
        # `add_once` decides when the graph runs. Dynamo reads is_exporting() as true in some releases.
        return not torch.compiler._is_exporting_flag
    return torch.is_grad_enabled() or _in_reentrant_checkpoint()


def may_be_repeated() -> bool:
    """Whether this may be a checkpoint's first pass. The kind that is not reentrant works by saved-tensor hooks."""
    if not torch.is_grad_enabled():
        return _in_reentrant_checkpoint()
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _in_reentrant_checkpoint() -> bool:
    # Its first pass has gradients off, as under no_grad. Unlike no_grad, it has forward-mode gradients off too.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def watch_scale(loss: Tensor, scales: list[Tensor]) -> Tensor:
    """`loss` again, but its gradient is written to `scales` before it flows on."""
    return _WatchScale.apply(loss, *scales)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale  # Not save_for_backward: its hooks may copy the value before it is written.
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        if not torch.compiler.is_compiling():
            # A second-order pass comes through the weights too, and would have the losses' gradient added to it.
            if getattr(ctx, "made_graph", False):
                raise RuntimeError(
                    "a gate with a loss coefficient has no double backward: set its coefficients to 0, and add "
                    "the losses of its routing by hand"
                )
            ctx.made_graph = torch.is_grad_enabled()
        return grad, torch.ops.moe_gate.read_scale(ctx.scale, grad.detach()), None


class _WatchScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *scales: Tensor) -> Tensor:
        ctx.scales = list(scales)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        written = torch.ops.moe_gate.write_scale(ctx.scales, grad.detach())
        keeps_graph = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        return grad if keeps_graph else written, *(None for _ in ctx.scales)


def _add_once(total: Tensor, amount: Tensor, grad_enabled: bool) -> None:
    if not recomputing() and (grad_enabled or _in_reentrant_checkpoint()):
        total += amount


def _write_scale(scales: list[Tensor], grad: Tensor) -> Tensor:
    for scale in scales:
        scale.data.copy_(grad)  # Through `data`, or a compiled graph that saved it would refuse the new version.
    return grad.clone()


# Writing and reading a scale are ordered by the gradient that flows from one to the other. That is why
# `read_scale` takes one: without it, a compiler would be free to read the scale in the forward pass.
_library = torch.library.Library("moe_gate", "FRAGMENT")
for _schema, _kernel, _fake in (
    ("add_once(Tensor(a!) total, Tensor amount, bool grad_enabled) -> ()", _add_once, lambda *_: None),
    ("write_scale(Tensor[] scales, Tensor grad) -> Tensor", _write_scale, lambda _, grad: torch.empty_like(grad)),
    ("read_scale(Tensor scale, Tensor after) -> Tensor", lambda s, _: s.clone(), lambda s, _: torch.empty_like(s)),
):
    _name = _library.define(_schema)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_gate::{_name}", _fake, lib=_library)
