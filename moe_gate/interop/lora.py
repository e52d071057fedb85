"""Reads the low-rank factors out of the wrapper that PEFT's `target_parameters` puts around a module."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.interop.torch_internals import assume_constant_result

_TAKEN_OVER = "_moe_gate_taken_over"


def is_plain_lora(wrapper: Any) -> bool:
    """Whether all that the wrapper adds to its parameter is a scaled product of two factors."""
    return not wrapper.lora_variant and _has_stock_update(type(wrapper))


def factors_in_use(wrapper: Any) -> tuple[Tensor, Tensor, float] | None:
    """`a`, `b` and `scale`, where the wrapper would add `scale * b @ a` to its `[experts, rows, columns]` parameter.

    Several active adapters are joined along the rank. None if the wrapper would add nothing.
    """
    if wrapper.disable_adapters or wrapper.merged:
        return None
    found = [_factors(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
    if len(found) < 2:
        return found[0] if found else None
    return torch.cat([a for a, _, _ in found], 1), torch.cat([scale * b for _, b, scale in found], 2), 1.0


def take_over(wrapper: Any) -> None:
    """From now on the wrapper only passes calls on, because its caller applies the factors."""
    vars(wrapper)[_TAKEN_OVER] = True


def is_taken_over(wrapper: Any) -> bool:
    return _TAKEN_OVER in vars(wrapper)


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor, float]:
    """Views of PEFT's matrices, which are `[experts * rank, inputs]` and `[outputs, rank * experts]`."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # Unless it has this flag, PEFT takes the parameter for `[experts, inputs, outputs]`.
    if not vars(wrapper).get("_did_swap_in_out_features"):
        a, b = b.mT, a.mT
    return a, b, wrapper.scaling[name]


@assume_constant_result
def _has_stock_update(kind: type) -> bool:
    """Whether no subclass has a formula of its own."""
    methods = {"get_delta_weight", "get_delta_factors", "_activate_lora"}
    return all(each.__module__.startswith("peft.") for each in kind.__mro__ if methods & vars(each).keys())
