"""The auxiliary losses of a whole model's gates."""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_gate.interop.deepspeed import output_gradient_hook
from moe_gate.interop.wrappers import in_use
from moe_gate.nn.gates.accumulators import LOSSES
from moe_gate.nn.gates.loss_scale import state_scale
from moe_gate.nn.gates.router import Router, find_routers
from moe_gate.nn.training.balancing import check_gates_ran
from moe_gate.settings import check_flag, check_not_negative, check_type


def add_auxiliary_losses(model: nn.Module, loss: Tensor) -> Tensor:
    """`loss` plus the auxiliary losses of `model`'s gates since the last call, each times its coefficient.

    Whatever multiplies the result, such as a `GradScaler` or a division by the number of micro-batches, multiplies
    the auxiliary gradients too. Call it once for each backward pass.
    """
    return add_losses(model, loss, is_final=False)


def add_losses(model: nn.Module, loss: Tensor, is_final: bool) -> Tensor:
    """With `is_final`, the backward pass raises if `loss` has been through `add_auxiliary_losses` already."""
    gates = {name: gate for name, gate in _gates_with_losses(model).items() if any(gate.loss_coeffs)}
    check_type("loss", loss, Tensor, "a scalar tensor")
    if loss.ndim != 0:
        raise ValueError(f"loss has shape {list(loss.shape)}, but must be a scalar tensor")
    if not gates:
        return loss.clone()
    accumulators = {name: gate.accumulators() for name, gate in gates.items()}
    if loss.requires_grad and (is_compiling() or not all(each.has_losses for each in accumulators.values())):
        check_gates_ran(model, gates, {name: each.losses for name, each in accumulators.items()})
    total = loss.detach()
    for name, each in accumulators.items():
        values = each.losses.to(loss.device)
        for place, coeff in enumerate(gates[name].loss_coeffs):
            if coeff:
                total = total.add(values[place], alpha=coeff)
        each.clear_losses()
    adjust = None if is_compiling() else output_gradient_hook(model)
    return state_scale(total, loss, [each.pass_scale for each in accumulators.values()], adjust, is_final)


def auxiliary_losses(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """For logging: "balance", "sequence_balance" and "z", before their coefficients and without gradients.

    Each has one value for every gate that trains with it: the sum over its calls since `add_auxiliary_losses` or
    the last reset. A loss that no gate trains with is left out.
    """
    check_flag("reset", reset)
    gates = list(in_use(model, _gates_with_losses(model)).values())
    losses = {
        name: torch.stack([value.to(values[0].device) for value in values])
        for place, name in enumerate(LOSSES)
        if (values := [gate.accumulators().losses[place] for gate in gates if gate.loss_coeffs[place]])
    }
    if reset:
        for gate in gates:
            gate.accumulators().clear_losses()
    return losses


def set_auxiliary_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Sets the factor of the auxiliary gradients in every backward pass that has no `add_auxiliary_losses`.

    It is for a pipeline stage, which has no loss, and for a loop that knows how it scales its loss.
    """
    if not isinstance(scale, Tensor):
        scale = check_not_negative("scale", scale)
    elif scale.numel() != 1:
        raise ValueError(f"scale has shape {list(scale.shape)}, but must be one number")
    for gate in _gates_with_losses(model).values():
        gate.accumulators().set_fixed_scale(scale)


def _gates_with_losses(model: nn.Module) -> dict[str, Router]:
    gates = {name: gate for name, gate in find_routers(model).items() if gate.has_auxiliary_losses}
    if not gates:
        raise ValueError(f"this {type(model).__name__} has no TopKGate and no patched router, so no auxiliary losses")
    return gates
