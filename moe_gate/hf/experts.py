"""The `forward` of patched experts whose matrices are stacked, as most families' are."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.hf.probe import TOKENS, compare, noise, probing
from moe_gate.hf.swap import Patched, Unsupported, stock_class, swap
from moe_gate.nn.stand_in import bare_copy, unpartitioned
from moe_gate.ops import apply_experts, combine, dispatch
from moe_gate.ops.autocast import autocast
from moe_gate.ops.checks import FLOATS
from moe_gate.ops.experts.grouped import grouped_linear
from moe_gate.routing import Routing

_FLAGS = ("has_gate", "has_bias", "is_transposed")
_PARALLEL = ("_is_expert_parallel", "_hf_device_mesh")


class PatchedExperts(Patched):
    """transformers describes their layout with the flags below."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    num_experts: int
    gate_up_proj: Tensor
    down_proj: Tensor
    act_fn: Any
    _apply_gate: Any

    def forward(
        self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None, **named: Any
    ) -> Tensor:
        if named or top_k_weights is None:  # The family's own `forward` may have other names for the last two.
            given = [each for each in (hidden_states, top_k_index, top_k_weights) if each is not None]
            _, _, top_k_index, top_k_weights = inspect.signature(self.original.forward).bind(self, *given, **named).args
        routing = Routing(top_k_weights, top_k_index, self.num_experts)
        if self.is_plain_swiglu():
            y = apply_experts(hidden_states, routing, self.gate_up_proj, self.down_proj, backend=self.backend)
            return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
        rows, plan = dispatch(hidden_states, routing, backend=self.backend)
        if self.has_gate:
            rows = self._apply_gate(self._project("gate_up_proj", rows, plan.offsets))
            rows = self._project("down_proj", rows, plan.offsets)
        else:
            rows = self._project("down_proj", self.act_fn(self._project("up_proj", rows, plan.offsets)), plan.offsets)
        return combine(rows, plan, backend=self.backend).to(hidden_states.dtype)

    def is_plain_swiglu(self) -> bool:
        if not self.has_gate or self.has_bias or self.is_transposed:
            return False
        return getattr(self._apply_gate, "__name__", "") == "_default_apply_gate" and is_silu(self.act_fn)

    def _project(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        weight = autocast(getattr(self, name))
        rows = grouped_linear(rows.to(weight.dtype), weight.mT if self.is_transposed else weight, offsets, self.backend)
        if not self.has_bias:
            return rows
        owners = torch.searchsorted(offsets, torch.arange(len(rows), device=rows.device), right=True)
        # As an embedding, whose gradient is summed in float32 however many rows an expert has.
        return rows + nn.functional.embedding(owners, autocast(getattr(self, f"{name}_bias")))


def is_stacked_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _FLAGS)


def probe_experts(experts: Any) -> None:
    """Raises `Unsupported` unless we serve these experts, and reproduce small ones of their class."""
    if not is_stacked_experts(experts):
        raise Unsupported("it does not use the experts interface of transformers")
    shapes = _small_shapes(experts)
    _check_parameters(experts, set(shapes))
    with probing():
        small = bare_copy(experts, stock_class(experts))
        for name, activation in experts.named_children():
            small.add_module(name, activation)
        vars(small).update({name: noise(*shape) for name, shape in shapes.items()}, num_experts=4)
        x = 4 * torch.randn(TOKENS, 16, dtype=torch.float32)  # Large enough to reach an activation's clamp.
        weights, indices = torch.rand(TOKENS, 4, dtype=torch.float32).topk(2)
        # Under the wrapper that picks an implementation lies the family's own definition.
        expected = stock_class(experts).forward.__wrapped__(small, x, indices, weights)  # type: ignore[attr-defined]
        swap(small, PatchedExperts, backend="torch")
        compare("outputs", small(x, indices, weights), expected)


def is_silu(activation: object) -> bool:
    return activation is nn.functional.silu or type(activation).__name__ in ("SiLU", "SiLUActivation")


def _small_shapes(experts: Any) -> dict[str, tuple[int, ...]]:
    """The parameters of 4 such experts, of hidden size 16 and intermediate size 8."""
    first = {"gate_up_proj": (16, 16)} if experts.has_gate else {"up_proj": (8, 16)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (outputs, inputs) in (first | {"down_proj": (16, 8)}).items():
        shapes[name] = (4, inputs, outputs) if experts.is_transposed else (4, outputs, inputs)
        if experts.has_bias:
            shapes[f"{name}_bias"] = (4, outputs)
    return shapes


def _check_parameters(experts: Any, expected: set[str]) -> None:
    parameters = dict(experts.named_parameters())
    if set(parameters) != expected:
        raise Unsupported(f"it has the parameters {sorted(parameters)}, and we serve {sorted(expected)}")
    for name, parameter in parameters.items():
        if parameter.dtype not in FLOATS or type(parameter) is not nn.Parameter:
            raise Unsupported(f"{name} is quantised or sharded: a {type(parameter).__name__} of {parameter.dtype}")
    held = len(unpartitioned(parameters["down_proj"]))
    if any(getattr(experts, flag, None) for flag in _PARALLEL) or held != experts.num_experts:
        raise Unsupported("it does not hold all the experts that it is asked for")
    if getattr(experts, "has_post_expert_norm", False):
        raise Unsupported("it normalises each expert's output")
