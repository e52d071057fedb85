"""Balancing a whole model's gates: auxiliary losses, and the selection bias."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gate.nn.accumulators import LOSSES, watch_scale
from moe_gate.nn.checks import check_not_negative
from moe_gate.nn.losses import sum_over_ranks
from moe_gate.nn.router import Router, find, find_routers
from moe_gate.nn.top_k import TopKGate


def add_auxiliary_losses(model: nn.Module, loss: Tensor) -> Tensor:
    """`loss` plus the auxiliary losses of `model`'s gates since the last call, each times its coefficient.

    Whatever multiplies the result, such as a `GradScaler` or a division by the number of micro-batches, multiplies
    the auxiliary gradients too. Call it once for each backward pass.
    """
    gates = find(model, TopKGate, "TopKGate").values()
    if not isinstance(loss, Tensor) or loss.ndim != 0:
        found = f"has shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
        raise ValueError(f"loss {found}, but must be a scalar tensor")
    total = loss
    for gate in gates:
        for coeff, value in zip(gate.loss_coeffs, gate.accumulators().losses, strict=True):
            if coeff:
                total = total.add(value.to(loss.device), alpha=coeff)
        gate.accumulators().losses.zero_()
    return watch_scale(total, [gate.accumulators().loss_scale for gate in gates if any(gate.loss_coeffs)])


def auxiliary_losses(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """For logging: "balance", "sequence_balance" and "z", before their coefficients and without gradients.

    Each has one value for every gate that trains with it: the sum over its calls since `add_auxiliary_losses` or
    the last reset. A loss that no gate trains with is left out.
    """
    gates = list(find(model, TopKGate, "TopKGate").values())
    losses = {
        name: _stack(values)
        for place, name in enumerate(LOSSES)
        if (values := [gate.accumulators().losses[place] for gate in gates if gate.loss_coeffs[place]])
    }
    if reset:
        for gate in gates:
            gate.accumulators().losses.zero_()
    return losses


def set_auxiliary_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Multiplies the auxiliary gradients by `scale`, for a pipeline stage that has no loss to add them to."""
    if not isinstance(scale, Tensor):
        check_not_negative("scale", scale)
    elif scale.numel() != 1:
        raise ValueError(f"scale has shape {list(scale.shape)}, but must be one number")
    for gate in find(model, TopKGate, "TopKGate").values():
        gate.accumulators().loss_scale.data.fill_(scale.detach().reshape(()) if isinstance(scale, Tensor) else scale)


def expert_load(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """A copy of every gate's `load` on this rank, by module name."""
    gates = {name: gate for name, gate in find_routers(model).items() if gate.track_load}
    if not gates:
        raise ValueError("no gate of this model counts its load: make them, or patch the model, with track_load=True")
    loads = {name: gate.load.clone() for name, gate in gates.items()}
    if reset:
        for gate in gates.values():
            gate.load.zero_()
    return loads


@torch.no_grad()
def update_selection_bias(model: nn.Module, rate: float, group: "dist.ProcessGroup | None" = None) -> dict[str, Tensor]:
    """Loss-free balancing: raises the bias of experts below the mean load by `rate`, and lowers that of those above.

    Call it on every rank after each optimizer step. It does one all-reduce for all gates, and resets their loads.

    Args:
        model: A model or any part of one. Gates without a selection bias are left alone.
        rate: The step.
        group: The ranks that hold these gates. By default all, if `torch.distributed` is initialised.

    Returns:
        The loads that it acted on, summed over the ranks, by module name.
    """
    check_not_negative("rate", rate)
    gates = find(model, Router, "TopKGate and no patched router")
    biases = {
        name: bias
        for name, gate in gates.items()
        if (bias := gate.stored_selection_bias(_parent(model, name))) is not None
    }
    if not biases:
        raise ValueError("no gate of this model has a selection bias: a TopKGate gets one with selection_bias=True")
    for name, bias in biases.items():
        _check_bias(name, gates[name], bias)

    local = [gates[name].load for name in biases]
    summed = torch.cat([load.to(local[0].device) for load in local])
    sum_over_ranks(summed, group)
    loads = dict(zip(biases, summed.split([len(load) for load in local]), strict=True))
    for name, load in loads.items():
        shortfall = load.sum() - len(load) * load  # In integers: float32 cannot count past 2**24.
        biases[name].add_(shortfall.sign().to(biases[name]), alpha=rate)
        gates[name].load.zero_()
    return loads


def _parent(model: nn.Module, name: str) -> nn.Module | None:
    """Of the module `name`, looking past PEFT's wrappers."""
    while name.endswith(".base_layer"):
        name = name.removesuffix(".base_layer")
    return model.get_submodule(name.rpartition(".")[0]) if name else None


def _check_bias(name: str, gate: Router, bias: Tensor) -> None:
    if not gate.track_load:
        raise ValueError(f"gate {name!r} has no load to balance: make it, or patch the model, with track_load=True")
    if bias.dtype != torch.float32:
        raise ValueError(
            f"the selection bias of gate {name!r} was cast to {bias.dtype}, which loses small steps: "
            "keep it in float32 (a cast of a stock model, or FullyShardedDataParallel's buffer_dtype, rounds it)"
        )
    offloaded = bias.is_meta and not gate.load.is_meta  # With both on the meta device, the model runs on shapes alone.
    if offloaded or type(bias) not in (Tensor, nn.Parameter) or bias.numel() != len(gate.load):
        raise ValueError(f"the selection bias of gate {name!r} is offloaded or sharded, so it cannot be updated")


def _stack(values: list[Tensor]) -> Tensor:
    return torch.stack([value.to(values[0].device) for value in values])
