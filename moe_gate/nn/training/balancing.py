"""The load of a whole model's gates, and loss-free balancing by their selection bias."""

import zlib
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gate.interop.torch_internals import assert_on_device, assume_constant_result
from moe_gate.interop.wrappers import block_name, in_use, plain_name
from moe_gate.nn.checks import check_group
from moe_gate.nn.gates.float32_bias import is_whole
from moe_gate.nn.gates.losses import sum_over_ranks
from moe_gate.nn.gates.router import Router, find_routers
from moe_gate.nn.training.adapters import tie_to_adapters
from moe_gate.reference.router.quantile import quantile_bias
from moe_gate.settings import check_flag, check_not_negative

_OTHER_GATES = "the ranks hold different gates: pass the group of ranks that hold the same layers, as group="
_TOO_MANY_TOKENS = "quantile balancing counts fewer than 2**31 tokens between two updates: update the bias more often"


def expert_load(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """A copy of every gate's `load` on this rank, by module name. A reset takes nothing from the next bias update."""
    check_flag("reset", reset)
    gates = {name: gate for name, gate in in_use(model, find_routers(model)).items() if gate.track_load}
    if not gates:
        raise ValueError("no gate of this model counts its load: make them, or patch the model, with track_load=True")
    loads = {name: gate.load.clone() for name, gate in gates.items()}
    if reset:
        for gate in gates.values():
            gate.accumulators().logged_load.add_(gate.load)
            gate.load.zero_()
    return loads


def update_selection_bias(model: nn.Module, rate: float, group: "dist.ProcessGroup | None" = None) -> dict[str, Tensor]:
    """Loss-free balancing: raises the bias of experts below the mean load, and lowers that of those above.

    Call it on every rank after each optimizer step. It does one all-reduce for all gates, and one more for those with
    `balancing="quantile"`, and resets their loads.
    In a model with PEFT adapters, the new bias belongs to the active one, and is saved with it.

    Args:
        model: A model or any part of one. Gates without a selection bias are left alone.
        rate: The step. With `balancing="quantile"` it is the fraction of the way to an even load, and 1 at most.
        group: The ranks that hold these gates. By default all, if `torch.distributed` is initialised.

    Returns:
        The loads since the last update, summed over the ranks, by module name.
    """
    rate = check_not_negative("rate", rate)
    check_group("group", group)
    biases, routers = selection_biases(model), find_routers(model)
    counts = {name: routers[name].accumulators(experts=bias.numel()) for name, bias in biases.items()}
    histograms = {name: each.histogram.flatten() for name, each in counts.items() if each.histogram is not None}
    if histograms and rate > 1:
        raise ValueError(f'rate={rate} must be at most 1: with balancing="quantile" it is a fraction of the way')
    loads = summed_over_ranks({name: each.load + each.logged_load for name, each in counts.items()}, group)
    histograms = summed_over_ranks(histograms, group)
    if rate:
        check_gates_ran(model, {name: routers[name] for name in biases}, loads)
        if not torch.compiler.is_compiling() and (adapters := tie_to_adapters(model, must=True)):
            adapters.keep_base()
    with torch.no_grad():
        for name, bias in biases.items():
            load = loads[name]
            if name not in histograms:
                shortfall = load.sum() - len(load) * load  # In integers: float32 cannot count past 2**24.
                bias.add_(shortfall.sign().to(bias), alpha=rate)
            elif rate:
                _move_to_quantiles(bias.view(-1), histograms[name], load, routers[name].experts_per_token(), rate)
            counts[name].clear_load()
    return loads


def _move_to_quantiles(bias: Tensor, histogram: Tensor, load: Tensor, top_k: int, rate: float) -> None:
    assert_on_device(load.sum() < top_k * 2**31, _TOO_MANY_TOKENS)
    target = quantile_bias(histogram.view(len(bias), -1).to(bias.device), top_k, bias)
    bias.copy_(bias.lerp(target, rate).where(bias.isfinite(), bias))


def check_gates_ran(model: nn.Module, gates: Mapping[str, Router], totals: Mapping[str, Tensor]) -> None:
    """Raises if `gates` have added nothing to their `totals`, for a reason that will last.

    It reads the totals, and so waits for the device, only where there is such a reason.
    """

    def are_empty(names: list[str]) -> bool:
        return bool(names) and not any(totals[name].is_meta or totals[name].any() for name in names)

    compiling = torch.compiler.is_compiling()
    if gates and not any(gate.is_training() for gate in gates.values()) and (compiling or are_empty(list(gates))):
        raise ValueError("the gates are in evaluation mode, in which they do not balance: call model.train()")
    if not compiling:
        bypassed = [name for name, gate in gates.items() if gate.is_bypassed(_block_of(model, name))]
        if are_empty(bypassed):
            raise RuntimeError(
                f"the router {bypassed[0]!r} did not run, because its forward or its block's was replaced after "
                "moe_gate.patch: leave both out of the other library's patch"
            )


def stored_biases(model: nn.Module) -> Iterator[tuple[str, Router, Tensor]]:
    """The gates in use that have a selection bias: each one's name, itself and that bias."""
    for name, gate in in_use(model, find_routers(model)).items():
        if (bias := gate.stored_selection_bias(_block_of(model, name))) is not None:
            yield name, gate, bias


def selection_biases(model: nn.Module) -> dict[str, Tensor]:
    """By the name of their gate. Raises unless there are some, and all can be updated."""
    biases = {}
    for name, gate, bias in stored_biases(model):
        _check_bias(name, gate, bias)
        biases[name] = bias
    if not biases:
        reasons = dict.fromkeys(gate._why_no_selection_bias() for gate in find_routers(model).values())
        raise ValueError(f"no gate of this model has a selection bias: {'; '.join(reasons)}")
    return biases


def summed_over_ranks(vectors: Mapping[str, Tensor], group: "dist.ProcessGroup | None" = None) -> dict[str, Tensor]:
    """New tensors, from one all-reduce. It also checks that all ranks gave the same names, unlike pipeline stages."""
    if not vectors:
        return {}
    first = next(iter(vectors.values()))
    checksum = _checksum(*vectors)
    summed = torch.cat([*(each.to(first.device) for each in vectors.values()), first.new_full((1,), checksum)])
    if (ranks := sum_over_ranks(summed, group)) > 1 and group is None:
        assert_on_device(summed[-1] == ranks * checksum, _OTHER_GATES)
    return dict(zip(vectors, summed[:-1].split([len(each) for each in vectors.values()]), strict=True))


@assume_constant_result
def _checksum(*names: str) -> int:
    """Small enough that float32 adds it exactly over 16,384 ranks."""
    return zlib.crc32(" ".join(map(plain_name, names)).encode()) % 1021


def _block_of(model: nn.Module, name: str) -> nn.Module | None:
    return None if (block := block_name(name)) is None else model.get_submodule(block)


def _check_bias(name: str, gate: Router, bias: Tensor) -> None:
    if not gate.track_load:
        raise ValueError(f"gate {name!r} has no load to balance: make it, or patch the model, with track_load=True")
    offloaded = bias.is_meta and not gate.load.is_meta  # With both on the meta device, the model runs on shapes alone.
    if offloaded or not is_whole(bias):
        raise ValueError(
            f"the selection bias of gate {name!r} is offloaded or sharded, so it cannot be updated: "
            "keep it on its device, and call patch(model, track_load=True) before sharding"
        )
    if bias.dtype != torch.float32:
        raise ValueError(
            f"the selection bias of gate {name!r} was cast to {bias.dtype}, which loses small steps: "
            "do not give FullyShardedDataParallel or DeepSpeed a buffer_dtype"
        )
