"""The `forward` of a patched router, which follows its recipe."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moe_gate.hf.families import RECIPES
from moe_gate.hf.recipe import Layout, Recipe
from moe_gate.hf.swap import Patched, is_hooked
from moe_gate.nn.router import Router, attribute_at
from moe_gate.ops import route, select
from moe_gate.ops.autocast import is_autocasting
from moe_gate.routing import Routing

_OUTPUTS: dict[str, Callable[[Any], Tensor]] = {
    "logits": lambda routing: routing.logits,
    "weights": lambda routing: routing.weights,
    "indices": lambda routing: routing.indices,
    "probabilities": lambda routing: routing.logits.softmax(-1, dtype=torch.float32),
    "dense": Routing.dense,
}


class RecipeRouter(Patched, Router):
    """What all patched routers share."""

    recipe: ClassVar[Recipe]
    layout: Layout
    round_logits: bool

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "original" in vars(cls):
            cls.recipe = RECIPES[cls.original.__name__]

    def is_given_logits(self) -> bool:
        """Whether another module has to make the logits: one with an adapter, say, or offloaded or quantised."""
        if self.recipe.linear is None:
            return False
        linear = getattr(self, self.recipe.linear)
        return type(linear) is not nn.Linear or is_hooked(linear) or type(linear.weight) not in (nn.Parameter, Tensor)

    def stored_selection_bias(self, block: nn.Module | None) -> Tensor | None:
        owner = block if self.recipe.argument == "selection_bias" else self
        if owner is None:
            raise ValueError(f"the selection bias of this {type(self).__name__} belongs to its block: pass the block")
        return attribute_at(owner, self.recipe.stored_bias)

    def _float32_bias_name(self) -> str | None:
        # A bias that the block holds is out of the router's reach.
        name = self.recipe.stored_bias
        return name if self.track_load and attribute_at(self, name) is not None else None

    def _device(self) -> torch.device:
        """Where the parameters are, or the CPU while they are offloaded or not loaded yet."""
        return next((each.device for each in self.parameters() if not each.is_meta), torch.device("cpu"))


class PatchedRouter(RecipeRouter):
    """A router that takes tokens."""

    bias: Tensor

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Families name their second argument differently.
        argument = args[0] if args else kwargs.popitem()[1] if kwargs else None
        routing = self._route(hidden_states, argument)
        return tuple([_OUTPUTS[name](routing) for name in self.layout])

    def _route(self, x: Tensor, argument: Tensor | None = None) -> Routing:
        """The routing, with its logits and weights in the dtypes that the original returns."""
        recipe = self.recipe
        if recipe.flattens and x.ndim != 2:
            x = x.reshape(-1, x.shape[-1])
        autocasting = is_autocasting(x)
        if autocasting and recipe.product == "float32_always":
            with torch.autocast(x.device.type, enabled=False):
                return self._route(x, argument)

        options = self._options(x, argument)
        tokens = x if recipe.prepare is None else recipe.prepare(self, x)
        routing, product = self._apply_rule(tokens, autocasting, options)
        weights, logits = self.observe(routing).weights, routing.logits
        assert logits is not None
        if recipe.weights == "float32":
            weights = weights.float()
        else:
            weights = weights.to(dtype=product if recipe.weights == "product" else x.dtype)
        if recipe.finish is not None:
            weights = recipe.finish(self, weights, routing.indices)
        logits = logits.to(dtype=product) if recipe.logits == "product" else logits.float()
        return Routing(weights, routing.indices, routing.num_experts, None, logits)

    def _options(self, x: Tensor, argument: Tensor | None) -> dict[str, Any]:
        recipe = self.recipe
        indices = self.replayed(x)
        if indices is None and recipe.choose is not None:
            indices = recipe.choose(self, x, argument)
        options: dict[str, Any] = {"indices": indices, "return_logits": True, "backend": self.backend}
        if recipe.selection_bias is not None:
            options["selection_bias"] = recipe.selection_bias(self, x)
        elif recipe.argument == "selection_bias":
            options["selection_bias"] = argument
        options.update(recipe.rule(self))
        return options

    def _apply_rule(self, x: Tensor, autocasting: bool, options: dict[str, Any]) -> tuple[Routing, torch.dtype]:
        """The routing, and the dtype of the original's matrix product."""
        recipe = self.recipe
        if recipe.linear is None:
            weight, bias = recipe.weight(self), self.bias if recipe.bias else None
        else:
            linear = getattr(self, recipe.linear)
            if self.is_given_logits():
                logits = linear(x)
                return select(logits, **options), logits.dtype
            weight, bias = linear.weight, linear.bias

        if autocasting:
            product = torch.get_autocast_dtype(x.device.type)
        else:
            product = weight.dtype if recipe.product == "native" else torch.float32
        narrow = product.itemsize < 4
        if narrow and x.dtype != product:
            x = x.to(product)
        return route(x, weight, bias=bias, round_logits=narrow and self.round_logits, **options), product


class PatchedDbrx(RecipeRouter):
    """DBRX's router stops at the logits, and its block chooses from them."""

    def is_given_logits(self) -> bool:
        return True

    def route_tokens_to_experts(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        indices = self.replayed(router_logits)
        routing = self.observe(select(router_logits, indices=indices, backend=self.backend, **self.recipe.rule(self)))
        return routing.weights.to(router_logits.dtype), routing.indices


class PatchedJetMoeGating(PatchedRouter):
    """JetMoE's router also sorts the slots by expert."""

    def forward(self, hidden_states: Tensor, sort: bool = True) -> tuple[Any, ...]:
        """Without `sort`, the routing comes first. The logits keep their place, where transformers records them."""
        routing = self._route(hidden_states)
        if not sort:
            return routing, None, None, None, routing.logits
        experts = routing.indices.flatten()
        slots = experts.argsort(stable=True)
        sizes = experts.bincount(minlength=routing.num_experts).tolist()
        return slots, slots // routing.indices.shape[-1], routing.weights.flatten()[slots], sizes, routing.logits


def router_mixin(original: type[nn.Module]) -> type[RecipeRouter]:
    adapters: dict[str, type[RecipeRouter]] = {"DbrxFFN": PatchedDbrx, "JetMoeTopKGating": PatchedJetMoeGating}
    return adapters.get(original.__name__, PatchedRouter)
