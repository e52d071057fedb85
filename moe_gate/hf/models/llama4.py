"""Llama 4's block, whose original sends every token through every expert, and scales most of them by zero first."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.hf.experts.activations import plain_activation
from moe_gate.hf.experts.stacked import check_parameters
from moe_gate.hf.probe import compare, noisy_copy, probing
from moe_gate.hf.swap import Patched, Unsupported, runs_stock_code, stock_class, swap
from moe_gate.interop.bypass import WEIGHT_LOADERS, may_bypass
from moe_gate.interop.wrappers import without_parameter_adapters
from moe_gate.nn.moe.experts import Adapters, low_ranks
from moe_gate.nn.moe.quantizable import QuantizableExperts
from moe_gate.ops import apply_experts, grouped_linear
from moe_gate.routing import Routing


class PatchedLlama4Experts(Patched):
    def forward(
        self, hidden_states: Tensor, routing: Routing | None = None, *, adapters: Adapters | None = None
    ) -> Tensor:
        """Given a routing it maps the tokens, and otherwise the original's copy of them for each expert."""
        weights = self.gate_up_proj, self.down_proj
        if routing is None and adapters is None and all(isinstance(each, Tensor) for each in weights):
            return super().forward(hidden_states)
        up_proj, down_proj = (each.mT if isinstance(each, Tensor) else each for each in weights)
        up_lora, down_lora = low_ranks(adapters, gated=True, is_transposed=True)
        if routing is None:
            experts, rows = up_proj.shape[0], hidden_states.reshape(-1, hidden_states.shape[-1])
            offsets = torch.arange(1, experts + 1, dtype=torch.int32, device=rows.device) * (rows.shape[0] // experts)
            gate, up = grouped_linear(rows, offsets, up_proj, lora=up_lora, backend=self.backend).chunk(2, -1)
            return grouped_linear(up * self.act_fn(gate), offsets, down_proj, lora=down_lora, backend=self.backend)
        activation = plain_activation(self.act_fn)
        assert activation is not None
        return apply_experts(
            hidden_states,
            routing,
            up_proj,
            down_proj,
            activation=activation,
            up_lora=up_lora,
            down_lora=down_lora,
            weigh_inputs=True,
            backend=self.backend,
        )


class QuantizedLlama4Experts(QuantizableExperts, PatchedLlama4Experts):
    is_permanent = True

    def stores_transposed(self) -> bool:
        """The original has no `is_transposed`, and PEFT would shape its adapters differently if this had."""
        return True


class PatchedLlama4Block(Patched):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not _takes_routing(self.experts):
            message = f"{type(self).__name__} runs unpatched, because its experts were wrapped, hooked or changed"
            warnings.warn(message, stacklevel=2)
            return super().forward(hidden_states)
        x, router = hidden_states.reshape(-1, self.hidden_dim), self.router
        scores, logits = router(x)
        # Read from what the router returns, so that it may be stock, patched or replaying.
        weights, indices = scores.topk(getattr(router, "top_k", self.top_k))
        routed, shared = self.experts(x, Routing(weights, indices, scores.shape[-1])), self.shared_expert(x)
        return (shared + routed).to(shared.dtype), logits


LLAMA4_MIXINS: dict[str, type[Patched]] = {
    "Llama4TextMoe": PatchedLlama4Block,
    "Llama4TextExperts": PatchedLlama4Experts,
}


def probe_llama4(module: Any) -> None:
    """Raises `Unsupported` unless we serve this block or these experts, and reproduce a small block."""
    from transformers.models.llama4 import modeling_llama4

    experts = without_parameter_adapters(getattr(module, "experts", module))
    is_stock = stock_class(experts) is modeling_llama4.Llama4TextExperts
    if not is_stock or not runs_stock_code(experts):
        raise Unsupported("its experts were replaced or wrapped")
    if not isinstance(experts, QuantizedLlama4Experts):
        check_parameters(experts, {"gate_up_proj", "down_proj"})
    if plain_activation(experts.act_fn) is None:
        raise Unsupported(f"no Activation states its {type(experts.act_fn).__name__}")
    with probing():
        model: Any = modeling_llama4
        config = model.Llama4TextConfig(hidden_size=16, intermediate_size=8, num_local_experts=4, num_experts_per_tok=2)
        small, x = noisy_copy(model.Llama4TextMoe(config)), torch.randn(2, 8, 16, dtype=torch.float32)
        small.experts.act_fn = experts.act_fn
        expected = small(x)
        swap(small, PatchedLlama4Block, backend="torch")
        swap(small.experts, PatchedLlama4Experts, backend="torch")
        for name, ours, theirs in zip(("outputs", "logits"), small(x), expected, strict=True):
            compare(name, ours, theirs)


def _takes_routing(experts: nn.Module) -> bool:
    inner = without_parameter_adapters(experts)
    if not (isinstance(inner, PatchedLlama4Experts) and may_bypass(experts, allow=WEIGHT_LOADERS)):
        return False
    return not inner.is_superseded() and plain_activation(inner.act_fn) is not None
