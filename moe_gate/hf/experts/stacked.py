"""The `forward` of patched experts whose matrices are stacked, as most families' are."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.hf.experts.call import fp8_weights, is_fp8_experts, run_experts
from moe_gate.hf.probe import TOKENS, compare, noise, probing
from moe_gate.hf.swap import Patched, Unsupported, stock_class, swap
from moe_gate.interop.stand_in import bare_copy, unpartitioned
from moe_gate.nn.moe.experts import Adapters
from moe_gate.nn.moe.quantizable import QuantizableExperts
from moe_gate.ops.checks import FLOATS
from moe_gate.routing import Routing

_FLAGS = ("has_gate", "has_bias", "is_transposed")  # With these, transformers describes their layout.
_PARALLEL = ("_is_expert_parallel", "_hf_device_mesh")


class PatchedExperts(Patched):
    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Any = None,
        top_k_weights: Any = None,
        *,
        adapters: Adapters | None = None,
        **named: Any,
    ) -> Tensor:
        if named or top_k_weights is None:  # The family's own `forward` may have other names for the last two.
            given = [each for each in (hidden_states, top_k_index, top_k_weights) if each is not None]
            _, _, top_k_index, top_k_weights = inspect.signature(self.original.forward).bind(self, *given, **named).args
        routing = Routing(top_k_weights, top_k_index, self.num_experts)
        return run_experts(self, hidden_states, routing, self.backend, adapters)


class QuantizedExperts(QuantizableExperts, PatchedExperts):
    """Experts whose weights we have quantised or loaded. Their original class could not run those."""

    is_permanent = True

    def stacks_halves(self, name: str) -> bool:
        return name == "gate_up_proj" and vars(self).get("is_concatenated", True)


def is_stacked_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _FLAGS)


def is_parallel(experts: nn.Module) -> bool:
    """Whether transformers has divided them among ranks."""
    return any(getattr(experts, flag, None) for flag in _PARALLEL)


def probe_experts(experts: Any) -> None:
    """Raises `Unsupported` unless we serve these experts, and reproduce small ones of their class."""
    if not is_stacked_experts(experts):
        raise Unsupported("it does not use the experts interface of transformers")
    shapes = _small_shapes(experts)
    if is_fp8_experts(experts):
        _check_fp8(experts)
        shapes |= {f"{name}_scale_inv": (4, 1, 1) for name in shapes}  # The original ignores them beside floats.
    else:
        check_parameters(experts, set(shapes))
    with probing():
        small = bare_copy(experts, stock_class(experts))
        for name, activation in experts.named_children():
            small.add_module(name, activation)
        vars(small).update({name: noise(*shape) for name, shape in shapes.items()}, num_experts=4)
        x = 4 * torch.randn(TOKENS, 16, dtype=torch.float32)  # Large enough to reach an activation's clamp.
        weights, indices = torch.rand(TOKENS, 4, dtype=torch.float32).topk(2)
        # Under the wrapper that picks an implementation lies the family's own definition.
        expected = inspect.unwrap(stock_class(experts).forward)(small, x, indices, weights)
        vars(small).pop("activation_scheme", None)  # Ours too is to take the small weights for floats.
        swap(small, PatchedExperts, backend="torch")
        compare("outputs", small(x, indices, weights), expected)


def _small_shapes(experts: Any) -> dict[str, tuple[int, ...]]:
    """The parameters of 4 such experts, of hidden size 16 and intermediate size 8."""
    first = {"gate_up_proj": (16, 16)} if experts.has_gate else {"up_proj": (8, 16)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (outputs, inputs) in (first | {"down_proj": (16, 8)}).items():
        shapes[name] = (4, inputs, outputs) if experts.is_transposed else (4, outputs, inputs)
        if experts.has_bias:
            shapes[f"{name}_bias"] = (4, outputs)
    return shapes


def check_parameters(experts: Any, expected: set[str]) -> None:
    parameters = dict(experts.named_parameters())
    if set(parameters) != expected:
        raise Unsupported(f"it has the parameters {sorted(parameters)}, and we serve {sorted(expected)}")
    for name, parameter in parameters.items():
        if parameter.dtype not in FLOATS or type(parameter) is not nn.Parameter:
            raise Unsupported(f"{name} is quantised or sharded: a {type(parameter).__name__} of {parameter.dtype}")
    _check_whole(experts)


def _check_fp8(experts: Any) -> None:
    if any(type(each) is not nn.Parameter for each in experts.parameters()):
        raise Unsupported("its quantised weights are sharded")
    try:
        fp8_weights(experts)
    except ValueError as error:
        raise Unsupported(f"it is quantised in another way: {error}") from error
    _check_whole(experts)


def _check_whole(experts: Any) -> None:
    held = len(unpartitioned(experts.down_proj))
    if is_parallel(experts) or held != experts.num_experts:
        raise Unsupported("it does not hold all the experts that it is asked for")
    if getattr(experts, "has_post_expert_norm", False):
        raise Unsupported("it normalises each expert's output")
