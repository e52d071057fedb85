"""JetMoE's experts, of attention and of the feed-forward layer, which have an interface of their own."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.hf.experts.activations import plain_activation
from moe_gate.hf.models.padding import read_padding
from moe_gate.hf.probe import compare, noisy_copy, probing
from moe_gate.hf.routers.patched import PatchedJetMoeGating
from moe_gate.hf.swap import Patched, Unsupported, stock_class, swap
from moe_gate.interop.bypass import may_bypass
from moe_gate.ops import DispatchPlan, apply_experts, attend
from moe_gate.ops.attention.heads import Rotary, expert_outputs, expert_queries, keys_and_values
from moe_gate.ops.checks import FLOATS
from moe_gate.routing import Routing


class _Mixture(Patched):
    def _route(self, x: Tensor) -> Routing | None:
        """Routes `[batch, length, hidden]`. None if the module has changed so that only the original will do."""
        if reason := _obstacle(self):
            warnings.warn(f"{type(self).__name__} runs unpatched, because {reason}", stacklevel=2)
            return None
        routing, shape = self.router(x.flatten(0, 1), sort=False)[0], x.shape[:2]
        return routing.replace(weights=routing.weights.unflatten(0, shape), indices=routing.indices.unflatten(0, shape))


class PatchedMoE(_Mixture):
    def forward(self, layer_input: Tensor) -> Tensor:
        if (routing := self._route(layer_input)) is None:
            return super().forward(layer_input)
        up, down, activation = self.input_linear.weight, self.output_linear.weight, plain_activation(self.activation)
        assert activation is not None
        return apply_experts(layer_input, routing, up, down, activation=activation, backend=self.backend) + self.bias


class PatchedMoA(_Mixture):
    """The query and output projections. What `map` returns last is only ever passed on to `reduce`."""

    def map(self, layer_input: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        if (routing := self._route(layer_input)) is None:
            return super().map(layer_input)  # type: ignore[misc]
        weight = self.input_linear.weight
        # As one wide head, the queries lie slot by slot, as the original's do.
        slots, plan = expert_queries(layer_input, routing, weight, weight.shape[1], None, self.backend)
        return slots, routing.logits, plan

    def reduce(self, layer_input: Tensor, topo_info: Any) -> Tensor:
        if not isinstance(topo_info, DispatchPlan):
            return super().reduce(layer_input, topo_info)  # type: ignore[misc]
        return expert_outputs(layer_input, topo_info, self.output_linear.weight, self.backend) + self.bias


class PatchedAttention(Patched):
    """With the queries of each key head side by side, the core is grouped-query attention, and no key is repeated."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: Rotary | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        experts, rotary, backend = self.experts, position_embeddings, self.backend
        drops = self.training and self.attention_dropout > 0
        served = isinstance(experts, PatchedMoA) and not (drops or _attention_obstacle(self))
        served = served and kwargs.get("is_causal") is not False
        padding = read_padding(attention_mask, hidden_states, self) if served and attention_mask is not None else None
        if not served or (attention_mask is not None and padding is None):
            # The model's own attention function, still between the patched projections.
            return super().forward(hidden_states, attention_mask, rotary, *args, **kwargs)

        routing = experts._route(hidden_states)
        q, plan = expert_queries(hidden_states, routing, experts.input_linear.weight, self.head_dim, rotary, backend)
        k, v = keys_and_values(self.kv_proj(hidden_states), self.head_dim, rotary, backend)
        cache = args[0] if args else kwargs.get("cache", kwargs.get("past_key_values"))  # Its name varies by release.
        if cache is not None:
            k, v = (each.transpose(1, 2) for each in cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx))
        if padding is not None:
            heads = padding.attend(q, k, v, self.scaling, backend)
        else:
            if cache is not None and (length := q.shape[1]) > 1:
                # Several queries come without a mask only into an empty cache, which may have room to spare.
                k, v = k[:, :length], v[:, :length]
            heads = attend(q, k, v, causal=True, scale=self.scaling, backend=backend)
        return experts.reduce(heads, plan), None, routing.logits


JETMOE_MIXINS: dict[str, type[Patched]] = {
    "JetMoeAttention": PatchedAttention,
    "JetMoeMoA": PatchedMoA,
    "JetMoeMoE": PatchedMoE,
}


def probe_jetmoe(module: nn.Module) -> None:
    """Raises `Unsupported` unless we serve this module, and reproduce a small one of its class."""
    from transformers import JetMoeConfig

    original = stock_class(module)
    mixin = JETMOE_MIXINS[original.__name__]
    if reason := (_attention_obstacle if mixin is PatchedAttention else _obstacle)(module):
        raise Unsupported(reason)
    with probing():
        sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 8, "num_key_value_heads": 3, "kv_channels": 8}
        config = JetMoeConfig(**sizes)
        config._attn_implementation = "sdpa"
        small = (original(config, 0) if mixin is PatchedAttention else original(config)).float()
        small = noisy_copy(small)  # accelerate may have put its parameters on the meta device.
        if mixin is PatchedMoE:
            small.activation = module.activation
        x, angles = torch.randn(2, 8, 16, dtype=torch.float32), torch.randn(2, 8, 8, dtype=torch.float32)

        def run(block: Any) -> Tensor:
            if mixin is PatchedAttention:
                return block(x, position_embeddings=(angles.cos(), angles.sin()))[0]
            return block.reduce(*block.map(x)[::2]) if mixin is PatchedMoA else block(x)

        expected = run(small)
        swap(small, mixin, backend="torch")
        mixture = small.get_submodule("experts" if mixin is PatchedAttention else "")
        swap(mixture, JETMOE_MIXINS[type(mixture).__name__], backend="torch")
        swap(mixture.get_submodule("router"), PatchedJetMoeGating, round_logits=True, backend="torch")
        compare("outputs", run(small), expected)


def _obstacle(mixture: Any) -> str | None:
    if not isinstance(mixture.router, PatchedJetMoeGating) or mixture.router.is_superseded():
        return "its router is not patched"
    if isinstance(mixture, Patched) and mixture.is_superseded():
        return "one of its methods was replaced"
    for projection in mixture.input_linear, mixture.output_linear:
        wrapped = type(projection).__name__ != "JetMoeParallelExperts" or not may_bypass(projection)
        if wrapped or projection.weight.dtype not in FLOATS:
            return "its projections are wrapped, offloaded or quantised"
    activation = getattr(mixture, "activation", nn.functional.silu)
    return None if plain_activation(activation) is not None else f"no Activation states its {type(activation).__name__}"


def _attention_obstacle(attention: Any) -> str | None:
    if (name := attention.config._attn_implementation) != "sdpa":
        return f"its attention implementation is {name!r}, and attend stands in for 'sdpa' only"
    return _obstacle(attention.experts)
