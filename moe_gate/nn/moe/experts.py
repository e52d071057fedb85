"""The experts that `MoE` makes by default. Their parameters have the names and layouts of transformers'."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gate import stored
from moe_gate.interop.torch_internals import module_attribute
from moe_gate.low_rank import LowRank
from moe_gate.nn.checks import check_placement
from moe_gate.nn.moe.quantizable import QuantizableExperts
from moe_gate.nn.parallel.dtensors import draw_uniform, held_experts
from moe_gate.ops import Activation, apply_experts
from moe_gate.ops.checks import BACKENDS
from moe_gate.ops.experts.verbs import sorted_experts
from moe_gate.projection import Layout
from moe_gate.quantized import QuantizedWeight
from moe_gate.reference.experts import NAMED, as_activation
from moe_gate.routing import Routing
from moe_gate.settings import check_choice, check_flag, check_integer, check_type

Adapters = Mapping[str, LowRank]
"""By the name of a projection's parameter, what is added to it. Each `b @ a` has the shape of that parameter."""
LowRanks = tuple[LowRank | None, LowRank | None]
"""`up_lora` and `down_lora`."""

_SWIGLU = NAMED["swiglu"]


class SwiGLUExperts(QuantizableExperts):
    """The parameters of `apply_experts`, which are SwiGLU's unless `activation` says otherwise.

    They are `gate_up_proj`, or `up_proj` for an activation that is not gated, and `down_proj`. With `bias`, each has
    a bias of its name and `_bias`. A `QuantizedWeight` may be assigned to either projection.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        intermediate_size: int,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_placement(device, dtype)
        check_choice("backend", backend, BACKENDS)
        self.hidden_size = check_integer("hidden_size", hidden_size, 1)
        self.num_experts = check_integer("num_experts", num_experts, 1)
        self.intermediate_size = check_integer("intermediate_size", intermediate_size, 1)
        self.activation = as_activation(activation)
        self.has_bias = check_flag("bias", bias)
        self.backend = backend
        shapes = self.projection_shapes()
        if bias:
            shapes |= {f"{name}_bias": shape[:2] for name, shape in shapes.items()}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def projection_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the up and the down projection by name, however the parameters are sharded."""
        experts, hidden, intermediate = self.num_experts, self.hidden_size, self.intermediate_size
        up, outputs = ("gate_up_proj", 2 * intermediate) if self.activation.gated else ("up_proj", intermediate)
        return {up: (experts, outputs, hidden), "down_proj": (experts, hidden, intermediate)}

    def layouts(self) -> tuple[Layout, ...]:
        return tuple(self.layout(name, shape) for name, shape in self.projection_shapes().items())

    def stacks_halves(self, name: str) -> bool:
        return name == "gate_up_proj" and not self.activation.interleaved

    def reset_parameters(self) -> None:
        """Draws each expert's weights and biases as `nn.Linear` does. One seed gives the same on any mesh."""
        parameters, names = stacked_parameters(self, self.activation.gated), list(self.projection_shapes())
        bounds = self.hidden_size**-0.5, self.intermediate_size**-0.5
        for parameter, name, bound in zip(parameters, names * 2, bounds * 2, strict=True):
            if isinstance(parameter, QuantizedWeight):
                _draw_quantized(parameter, self.stored(name)[0], bound)
            elif parameter is not None:
                draw_uniform(parameter, bound)

    def forward(
        self,
        rows: Tensor,
        offsets: Tensor | Routing,
        *,
        weigh_inputs: bool = False,
        max_kept: int | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        """Maps the rows that `dispatch` made. Given tokens and their `Routing` instead, it is `apply_experts`.

        `adapters` has a `LowRank` for either projection or for both, by the projection's name.
        """
        activation = self.activation
        up_proj, down_proj, up_bias, down_bias = parameters = stacked_parameters(self, activation.gated)
        up_lora, down_lora = low_ranks(adapters, activation.gated, is_transposed=False)
        if isinstance(offsets, Routing):
            return apply_experts(
                rows,
                offsets,
                up_proj,
                down_proj,
                activation=activation,
                up_bias=up_bias,
                down_bias=down_bias,
                up_lora=up_lora,
                down_lora=down_lora,
                weigh_inputs=weigh_inputs,
                max_kept=max_kept,
                backend=self.backend,
            )
        if check_flag("weigh_inputs", weigh_inputs) or max_kept is not None:
            raise ValueError("weigh_inputs and max_kept need a Routing in place of offsets")
        return sorted_experts(rows, offsets, parameters, activation, self.backend, up_lora, down_lora)

    def extra_repr(self) -> str:
        sizes = [f"{name}={getattr(self, name)}" for name in ("hidden_size", "num_experts", "intermediate_size")]
        activation = [] if self.activation == _SWIGLU else [f"activation={self.activation}"]
        quantized = [f"{name}={packing.format}" for name, packing in self.packings.items()]
        return ", ".join(sizes + activation + ["bias=True"] * self.has_bias + quantized)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.upgrade_experts(state))


class SharedExperts(nn.Module):
    """One expert that every token goes through. Several shared experts are one of their summed size."""

    def __init__(
        self, hidden_size: int, intermediate_size: int, activation: Activation, linear: Callable[[int, int], nn.Linear]
    ) -> None:
        super().__init__()
        # The gate has a layer of its own, so only a subclass could care how the halves are joined.
        self.activation = replace(activation, interleaved=False) if activation.code else activation
        if activation.gated:
            self.gate_proj = linear(hidden_size, intermediate_size)
        self.up_proj = linear(hidden_size, intermediate_size)
        self.down_proj = linear(intermediate_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        activation = self.activation
        if activation.code == _SWIGLU.code:  # Two launches, and no copy in float32.
            return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        inner = self.up_proj(x)
        if activation.gated:
            inner = torch.stack([self.gate_proj(x), inner], -1 if activation.interleaved else -2).flatten(-2)
        return self.down_proj(activation(inner))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.upgrade_shared_experts(state))


def _draw_quantized(weight: QuantizedWeight, stored: Tensor, bound: float) -> None:
    """A rank draws every expert, one at a time, and keeps those that `stored` says are its own."""
    held = held_experts(stored)
    for expert in range(0 if stored.is_meta else len(stored)):
        drawn = torch.empty(1, *weight.shape[1:], dtype=torch.float32, device=weight.device).uniform_(-bound, bound)
        if expert in held:
            data, scales = (each[held.index(expert)].unsqueeze(0) for each in (weight.data, weight.scales))
            QuantizedWeight(data, scales, halves=weight.halves).copy_(drawn)


def stacked_parameters(experts: Any, gated: bool) -> tuple[Any, Any, Any, Any]:
    """Of our experts, or of transformers'."""
    up = "gate_up_proj" if gated else "up_proj"
    read: Any = QuantizableExperts.projection if "packings" in vars(experts) else module_attribute
    up_proj, down_proj = read(experts, up), read(experts, "down_proj")
    if not experts.has_bias:
        return up_proj, down_proj, None, None
    return up_proj, down_proj, module_attribute(experts, f"{up}_bias"), module_attribute(experts, "down_proj_bias")


def low_ranks(adapters: Adapters | None, gated: bool, is_transposed: bool) -> LowRanks:
    """`is_transposed` says that the parameters are `[experts, inputs, outputs]`."""
    if adapters is None:
        return None, None
    check_type("adapters", adapters, Mapping, "a dictionary")
    names = "gate_up_proj" if gated else "up_proj", "down_proj"
    for name in adapters:
        check_choice("a key of adapters", name, names)
    if is_transposed:
        adapters = {name: LowRank(each.b.mT, each.a.mT, each.scale) for name, each in adapters.items()}
    return adapters.get(names[0]), adapters.get(names[1])
