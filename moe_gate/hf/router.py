"""The `forward` of a patched router, which follows its recipe."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moe_gate.hf.families import RECIPES
from moe_gate.hf.recipe import Layout, Recipe
from moe_gate.hf.swap import Patched, is_hooked
from moe_gate.nn.recording import Router
from moe_gate.ops import route, select
from moe_gate.routing import Routing


class RecipeRouter(Patched, Router):
    """What all patched routers share."""

    recipe: ClassVar[Recipe]
    layout: Layout
    round_logits: bool

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "original" in vars(cls):
            cls.recipe = RECIPES[cls.original.__name__]


class PatchedRouter(RecipeRouter):
    """A router that takes tokens."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Families name their second argument differently.
        argument = args[0] if args else next(iter(kwargs.values()), None)
        routing = self._route(hidden_states, argument)
        return tuple([_output(name, routing) for name in self.layout])

    def _route(self, x: Tensor, argument: Tensor | None = None) -> Routing:
        """The routing, with its logits and weights in the dtypes that the original returns."""
        recipe = self.recipe
        if recipe.flattens and x.ndim != 2:
            x = x.reshape(-1, x.shape[-1])
        if recipe.product == "float32_always" and _autocasting(x):
            with torch.autocast(x.device.type, enabled=False):
                return self._route(x, argument)

        options = self._options(x, argument)
        routing, product = self._apply_rule(x if recipe.prepare is None else recipe.prepare(self, x), options)
        self.observe(routing)
        assert routing.logits is not None
        dtypes = {"product": product, "float32": torch.float32, "input": x.dtype}
        weights = routing.weights.to(dtypes[recipe.weights])
        if recipe.finish is not None:
            weights = recipe.finish(self, weights, routing.indices)
        return Routing(weights, routing.indices, routing.num_experts, None, routing.logits.to(dtypes[recipe.logits]))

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

    def _apply_rule(self, x: Tensor, options: dict[str, Any]) -> tuple[Routing, torch.dtype]:
        """The routing, and the dtype of the original's matrix product."""
        recipe = self.recipe
        if recipe.linear is None:
            weight, bias = recipe.weight(self), getattr(self, "bias", None)
        else:
            linear = getattr(self, recipe.linear)
            if type(linear) is not nn.Linear or is_hooked(linear):  # An adapter, say, or offloaded.
                logits = linear(x)
                return select(logits, **options), logits.dtype
            weight, bias = linear.weight, linear.bias

        if _autocasting(x):
            product = torch.get_autocast_dtype(x.device.type)
        else:
            product = weight.dtype if recipe.product == "native" else torch.float32
        narrow = product.itemsize < 4
        if narrow and x.dtype != product:
            x = x.to(product)
        return route(x, weight, bias=bias, round_logits=narrow and self.round_logits, **options), product


class PatchedDbrx(RecipeRouter):
    """DBRX's router stops at the logits, and its block chooses from them."""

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


def _output(name: str, routing: Routing) -> Tensor:
    if name == "probabilities":
        assert routing.logits is not None
        return routing.logits.softmax(-1, dtype=torch.float32)
    return routing.dense() if name == "dense" else getattr(routing, name)


def _autocasting(x: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)
