"""One call of transformers' stacked experts on `apply_experts`, whether they are patched or only name us."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.hf.experts.activations import stated_activation
from moe_gate.interop.torch_internals import may_autocast, module_attribute
from moe_gate.nn.moe.experts import Adapters, LowRanks, low_ranks, stacked_parameters
from moe_gate.nn.moe.packing import fp8_weight
from moe_gate.ops import apply_experts, combine, dispatch
from moe_gate.ops.autocast import autocast
from moe_gate.ops.experts import grouped_linear
from moe_gate.ops.experts.stepwise import localize
from moe_gate.projection import Weight
from moe_gate.quantized import QuantizedWeight
from moe_gate.routing import Routing

Operands = tuple[Weight, Weight, Tensor | None, Tensor | None]
"""The up and the down projection as `[experts, outputs, inputs]`, and their biases."""


def run_experts(
    experts: Any,
    tokens: Tensor,
    routing: Routing,
    backend: str,
    adapters: Adapters | None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Where no `Activation` states the module's own, that is called between the two projections."""
    activation = stated_activation(experts)
    operands = up_proj, down_proj, up_bias, down_bias = _operands(experts, tokens)
    up_lora, down_lora = loras = low_ranks(adapters, experts.has_gate, experts.is_transposed)
    # transformers casts the tokens to the dtype of the weights.
    x = tokens if isinstance(up_proj, QuantizedWeight) or tokens.dtype == up_proj.dtype else tokens.to(up_proj.dtype)
    if activation is not None and (isinstance(down_proj, QuantizedWeight) or down_proj.dtype == x.dtype):
        y = apply_experts(
            x,
            routing,
            up_proj,
            down_proj,
            activation=activation,
            up_bias=up_bias,
            down_bias=down_bias,
            up_lora=up_lora,
            down_lora=down_lora,
            expert_map=expert_map,
            backend=backend,
        )
    else:
        routing = routing if expert_map is None else localize(routing, expert_map, up_proj.shape[0])
        y = _step_by_step(experts, x, routing, operands, loras, backend)
    return y if y.dtype == tokens.dtype else y.to(tokens.dtype)


def is_fp8_experts(experts: Any) -> bool:
    """Whether they are transformers' `FP8Experts`, which also hold DeepSeek-V4's MXFP4."""
    return "activation_scheme" in vars(experts) and "block_size" in vars(experts)


def fp8_weights(experts: Any) -> tuple[QuantizedWeight, QuantizedWeight]:
    """Views of the two projections of `FP8Experts`. Raises `ValueError` for a scheme that is not one of our formats."""
    if experts.activation_scheme != "dynamic":
        raise ValueError(f"its activation scheme is {experts.activation_scheme!r}, and we serve 'dynamic'")
    return _fp8_weight(experts, "gate_up_proj" if experts.has_gate else "up_proj"), _fp8_weight(experts, "down_proj")


def _fp8_weight(experts: Any, name: str) -> QuantizedWeight:
    data, scales = module_attribute(experts, name), module_attribute(experts, f"{name}_scale_inv")
    if data.dtype == torch.float8_e4m3fn and tuple(experts.block_size or ()) != (128, 128):
        raise ValueError(f"its fp8 blocks are {experts.block_size}, and we serve (128, 128)")
    return fp8_weight(data, scales, name == "gate_up_proj")


def _operands(experts: Any, tokens: Tensor) -> Operands:
    if is_fp8_experts(experts):
        return *fp8_weights(experts), None, None
    up_proj, down_proj, up_bias, down_bias = operands = stacked_parameters(experts, experts.has_gate)
    if not (experts.has_bias or experts.is_transposed or may_autocast()):
        return operands
    up_proj, up_bias = _projection(up_proj, up_bias, experts.is_transposed, tokens)
    down_proj, down_bias = _projection(down_proj, down_bias, experts.is_transposed, tokens)
    return up_proj, down_proj, up_bias, down_bias


def _projection(weight: Any, bias: Tensor | None, is_transposed: bool, tokens: Tensor) -> tuple[Weight, Tensor | None]:
    """The weight as `[experts, outputs, inputs]`, and its bias in a dtype that suits it."""
    if isinstance(weight, QuantizedWeight):
        return weight, bias if bias is None or bias.dtype == torch.float32 else bias.to(tokens.dtype)
    weight = autocast(weight) if may_autocast() else weight
    return weight.mT if is_transposed else weight, None if bias is None else bias.to(weight.dtype)


def _step_by_step(
    experts: Any, x: Tensor, routing: Routing, operands: Operands, loras: LowRanks, backend: str
) -> Tensor:
    (up_proj, down_proj, up_bias, down_bias), (up_lora, down_lora) = operands, loras
    rows, plan = dispatch(x, routing, backend=backend)
    rows = grouped_linear(rows, plan.offsets, up_proj, up_bias, lora=up_lora, backend=backend)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = rows.to(x.dtype if isinstance(down_proj, QuantizedWeight) else down_proj.dtype)
    rows = grouped_linear(rows, plan.offsets, down_proj, down_bias, lora=down_lora, backend=backend)
    return combine(rows, plan, backend=backend)
