"""JetMoE's experts, of attention and of the feed-forward layer, which have an interface of their own."""

import warnings
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from moe_gate.hf.experts import is_silu
from moe_gate.hf.probe import compare, noise, probing
from moe_gate.hf.router import PatchedJetMoeGating
from moe_gate.hf.swap import Patched, Unsupported, is_hooked, stock_class, swap
from moe_gate.nn.attention_base import Rotary, rotate
from moe_gate.ops import DispatchPlan, attend, combine, dispatch, swiglu_experts
from moe_gate.ops.checks import FLOATS
from moe_gate.ops.experts import autocast
from moe_gate.ops.grouped import grouped_linear
from moe_gate.routing import Routing


class _Mixture(Patched):
    router: Any
    input_linear: Any
    output_linear: Any
    bias: Tensor

    def _route(self, x: Tensor) -> Routing | None:
        """The routing of `[tokens, hidden]`, or None if the module has changed so that only the original will do."""
        if reason := _obstacle(self):
            warnings.warn(f"{type(self).__name__} runs unpatched, because {reason}", stacklevel=2)
            return None
        return self.router(x, sort=False)[0]


class PatchedMoE(_Mixture):
    def forward(self, layer_input: Tensor) -> Tensor:
        x = layer_input.flatten(0, 1)
        if (routing := self._route(x)) is None:
            return super().forward(layer_input)
        rows, plan = dispatch(x, routing, backend=self.backend)
        gate_up, down = self.input_linear.weight, self.output_linear.weight
        rows = swiglu_experts(rows, plan.offsets, gate_up, down, backend=self.backend)
        return combine(rows, plan, backend=self.backend).view_as(layer_input) + self.bias


class PatchedMoA(_Mixture):
    """The query and output projections. What `map` returns last is only ever passed on to `reduce`."""

    def map(self, layer_input: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        x = layer_input.flatten(0, 1)
        if (routing := self._route(x)) is None:
            return super().map(layer_input)  # type: ignore[misc]
        rows, plan = dispatch(autocast(x), routing, backend=self.backend)
        rows = grouped_linear(rows, autocast(self.input_linear.weight), plan.offsets)
        # Combining each slot alone, with a weight of 1, undoes the sort.
        alone = DispatchPlan(plan.offsets, plan.positions[..., None], torch.ones_like(plan.weights)[..., None])
        return combine(rows, alone, backend=self.backend).unflatten(0, layer_input.shape[:2]), routing.logits, routing

    def reduce(self, layer_input: Tensor, topo_info: Any) -> Tensor:
        if not isinstance(topo_info, Routing):
            return super().reduce(layer_input, topo_info)  # type: ignore[misc]
        weights = topo_info.weights
        alone = Routing(weights[..., None], topo_info.indices[..., None], topo_info.num_experts)
        rows, plan = dispatch(autocast(layer_input.flatten(0, 1)), alone, backend=self.backend)
        rows = grouped_linear(rows, autocast(self.output_linear.weight), plan.offsets)
        y = combine(rows, DispatchPlan(plan.offsets, plan.positions[..., 0], weights), backend=self.backend)
        return y.unflatten(0, layer_input.shape[:2]) + self.bias


class PatchedAttention(Patched):
    """With the queries of each key head side by side, the core is grouped-query attention, and no key is repeated."""

    config: Any
    experts: Any
    kv_proj: Any
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: Rotary | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        causal_only = attention_mask is None and kwargs.get("is_causal") is not False
        drops = self.training and self.attention_dropout > 0
        if self.config._attn_implementation != "sdpa" or not causal_only or drops:
            # The model's own attention function, still between the patched projections.
            return super().forward(hidden_states, attention_mask, position_embeddings, *args, **kwargs)

        q, logits, routing = self.experts.map(hidden_states)
        q = rearrange(q, "b t k (h d) -> b t (h k) d", d=self.head_dim)
        k, v = rearrange(self.kv_proj(hidden_states), "b t (two h d) -> two b t h d", two=2, d=self.head_dim).unbind()
        q, k = rotate(q, position_embeddings), rotate(k, position_embeddings)
        cache = args[0] if args else kwargs.get("cache", kwargs.get("past_key_values"))  # Releases differ.
        if cache is not None:
            k, v = (each.transpose(1, 2) for each in cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx))
            if (length := q.shape[1]) > 1:
                # Several queries come without a mask only into an empty cache, which may have room to spare.
                k, v = k[:, :length], v[:, :length]
        heads = attend(q, k, v, causal=True, scale=self.scaling, backend=self.backend)
        slots = rearrange(heads, "b t (h k) d -> b t k (h d)", h=k.shape[2])
        return self.experts.reduce(slots, routing), None, logits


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
    if mixin is not PatchedAttention and (reason := _obstacle(module)):
        raise Unsupported(reason)
    if mixin is PatchedMoE and not is_silu(module.activation):
        raise Unsupported("its activation is not SiLU")
    with probing():
        sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 8, "num_key_value_heads": 3, "kv_channels": 8}
        config = JetMoeConfig(**sizes)
        config._attn_implementation = "sdpa"
        small = (original(config, 0) if mixin is PatchedAttention else original(config)).float()
        for parameter in small.parameters():
            parameter.copy_(noise(*parameter.shape))
        x, angles = torch.randn(2, 8, 16, dtype=torch.float32), torch.randn(2, 8, 8, dtype=torch.float32)

        def run(block: Any) -> Tensor:
            if mixin is PatchedAttention:
                return block(x, position_embeddings=(angles.cos(), angles.sin()))[0]
            return block.reduce(*block.map(x)[::2]) if mixin is PatchedMoA else block(x)

        expected = run(small)
        swap(small, mixin, backend="torch")
        if mixin is not PatchedAttention:
            swap(small.get_submodule("router"), PatchedJetMoeGating, round_logits=True, backend="torch")
        compare("outputs", run(small), expected)


def _obstacle(mixture: Any) -> str | None:
    if not isinstance(mixture.router, PatchedJetMoeGating):
        return "its router is not patched"
    for projection in mixture.input_linear, mixture.output_linear:
        wrapped = type(projection).__name__ != "JetMoeParallelExperts" or is_hooked(projection)
        if wrapped or projection.weight.dtype not in FLOATS:
            return "its projections are wrapped, offloaded or quantised"
    return None
