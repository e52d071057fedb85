"""The `forward` of a patched router, which follows its recipe."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_gate.hf.routers.families import RECIPES
from moe_gate.hf.routers.inputs import HOOKS_KEY, Inputs, Watcher
from moe_gate.hf.routers.recipe import Layout, Recipe
from moe_gate.hf.swap import Patched, runs_stock_code
from moe_gate.interop.bypass import HOOKS, may_bypass
from moe_gate.interop.torch_internals import may_autocast, module_attribute
from moe_gate.launch_cache import LaunchCache, Signature
from moe_gate.nn.gates.checkpointing import may_train
from moe_gate.nn.gates.float32_bias import attribute_at
from moe_gate.nn.gates.router import Router
from moe_gate.ops.autocast import is_autocasting
from moe_gate.ops.router.plan import Plan, cached_rule, fused_plan, make_rule
from moe_gate.ops.router.verbs import histogram_of, route_by_rule
from moe_gate.options import RouterOptions
from moe_gate.routing import Routing
from moe_gate.rule import Rule

# The tokens or logits, the weight, the bias and the selection bias.
Tensors = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# The tokens or logits, the weight, the bias, the rule and the selection bias.
Operands = tuple[Tensor, Tensor | None, Tensor | None, Rule, Tensor | None]

_OUTPUTS: dict[Layout, Callable[[Any], tuple[Tensor, ...]]] = {
    ("logits", "weights", "indices"): lambda r: (r.logits, r.weights, r.indices),
    ("indices", "weights", "logits"): lambda r: (r.indices, r.weights, r.logits),
    ("probabilities", "weights", "indices"): lambda r: (r.logits.softmax(-1, torch.float32), r.weights, r.indices),
    ("weights", "indices"): lambda r: (r.weights, r.indices),
    ("dense", "logits"): lambda r: (r.dense(), r.logits),
}
_USUAL_LAYOUT = "logits", "weights", "indices"
TWO_LOSSES = (
    "transformers' own balance loss is on beside moe_gate's, so the routers would be balanced twice. Turn it off with "
    "output_router_logits=False, or load the model with router_aux_loss_coef=0 (with TRL, set that in the trainer's "
    "configuration). To use it alone, patch with balance_coeff=0 and sequence_balance_coeff=0"
)
_plans: LaunchCache[Plan] = LaunchCache()


class RecipeRouter(Patched, Router):
    """What all patched routers share."""

    has_auxiliary_losses = True
    recipe: ClassVar[Recipe]
    layout: Layout
    round_logits: bool
    batch_invariant: bool = False
    _watcher: Watcher | None = None
    # `from_pretrained` returns a model in evaluation mode. A router that `patch` was asked to balance trains all the
    # same, until `train()` or `eval()` is called.
    _assumes_training = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "original" in vars(cls):
            cls.recipe = RECIPES[cls.original.__name__]

    def is_training(self) -> bool:
        return self.training or self._assumes_training

    def train(self, mode: bool = True) -> Any:
        vars(self).pop("_assumes_training", None)
        return super().train(mode)

    def is_bypassed(self, block: nn.Module | None) -> bool:
        return self.is_superseded() or not all(runs_stock_code(each) for each in (self, block) if each is not None)

    def check_may_run_unpatched(self) -> None:
        balances = (self.track_load or any(self.loss_coeffs)) and self.is_training() and may_train()
        if balances or self._recorder is not None or (self._replayer is not None and not self._replayer.finished):
            raise RuntimeError(
                f"the forward of {type(self).__name__} was replaced after moe_gate.patch, so it cannot balance, record "
                "or replay: leave the routers out of the other library's patch"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward" and HOOKS_KEY not in vars(self) and not may_bypass(self, allow=HOOKS):
            vars(self)[HOOKS_KEY] = None, self.register_forward_hook(_check_was_reached)

    def is_given_logits(self) -> bool:
        """Whether another module has to make the logits: one with an adapter, say, or offloaded or quantised."""
        return self.recipe.linear is not None and must_be_called(getattr(self, self.recipe.linear))

    def stored_selection_bias(self, block: nn.Module | None) -> Tensor | None:
        owner = block if self.recipe.argument == "selection_bias" else self
        if owner is None:
            raise ValueError(f"the selection bias of this {type(self).__name__} belongs to its block: pass the block")
        return attribute_at(owner, self.recipe.stored_bias)

    def experts_per_token(self) -> int:
        top_k, *_ = self.recipe.rule(self)
        return top_k

    def _why_no_selection_bias(self) -> str:
        has_option = self.recipe.selection_bias is not None
        lack = "is configured without one" if has_option else "is of a family that has no such bias"
        return f"{type(self).__name__} {lack}, so balance it with patch(model, balance_coeff=...)"

    def _replayed_ids(self, x: Tensor, experts: int, choose: Callable[[], Tensor]) -> Tensor | None:
        """Servers write ids such as -1 or 255 for padding. Padding is routed too, so it needs real ids."""
        if self._replayer is None:
            return None
        inputs = self._inputs_of(x)
        ids = self.replayed(x, None if inputs is None else tuple(inputs.tokens.shape[:2]), choose)
        if ids is None or inputs is None or ids.is_floating_point() or (real := inputs.real(x.device)) is None:
            return ids
        ids = ids.long()
        is_filler = ~real.reshape(*ids.shape[:-1], 1) & ((ids < 0) | (ids >= experts)).any(-1, keepdim=True)
        return torch.where(is_filler, torch.arange(ids.shape[-1], device=ids.device), ids)

    def _inputs_of(self, x: Tensor) -> Inputs | None:
        return None if self._watcher is None else self._watcher.inputs_of(x)

    def _route_and_balance(self, operands: Operands, indices: Tensor | None, options: RouterOptions) -> Routing:
        """Routes all tokens as the original does. The load, the recording and the losses come from the real ones."""
        if not is_compiling() and HOOKS_KEY in vars(self):
            vars(self)["_was_reached"] = True
        has_losses = any(self.loss_coeffs)
        trains = (has_losses or self.track_load) and self.is_training() and may_train()
        if not trains and self._recorder is None:
            return route_by_rule(*operands, None, indices, options=options)

        x, _, _, rule, selection_bias = operands
        inputs = self._inputs_of(x)
        real = None if inputs is None else inputs.real(x.device)
        mask = None if real is None else real.reshape(x.shape[:-1])
        batch = None if inputs is None else len(inputs.tokens)
        margins = trains and self.counts_margins and selection_bias is not None
        if not (trains and has_losses):
            options = options._replace(histogram=margins and mask is None)
            routing = counted = route_by_rule(*operands, None, indices, options=options)
            if mask is not None:
                histogram = histogram_of(*operands, mask, options=options) if margins else None
                counted = routing.replace(kept=mask.unsqueeze(-1).expand_as(routing.indices), histogram=histogram)
            self.observe(counted, batch)
            return routing

        if inputs is not None and inputs.own_loss and (self.balance_coeff or self.sequence_balance_coeff):
            raise ValueError(TWO_LOSSES)
        with_stats = RouterOptions(
            True, True, batch_invariant=options.batch_invariant, backend=self.backend, histogram=margins
        )
        counted = route_by_rule(*operands, mask, indices, options=with_stats)
        # A mask zeroes the results at padded places, and the original's not.
        routing = counted if mask is None else route_by_rule(*operands, None, indices, options=options)
        assert routing.logits is not None
        self.observe(counted if mask is None else counted.replace(indices=routing.indices), batch)
        documents = None
        if self.sequence_balance_coeff:
            counted = _in_rows(counted, batch or 1)
            documents = None if inputs is None else inputs.documents(real, x.device)
        weights = self._attach_losses(routing.weights.to(options.weights_dtype), counted, rule.score, documents)
        return routing.replace(weights=weights, logits=routing.logits.to(options.logits_dtype))

    def _float32_bias_name(self) -> str | None:
        # A block that holds the bias keeps it in float32 by itself.
        name = self.recipe.stored_bias
        return name if self.track_load and attribute_at(self, name) is not None else None

    def _device(self) -> torch.device:
        """Where the parameters are, or the CPU while they are offloaded or not loaded yet."""
        return next((each.device for each in self.parameters() if not each.is_meta), torch.device("cpu"))


class PatchedRouter(RecipeRouter):
    """A router that takes tokens."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Families name their second argument differently.
        argument = args[0] if args else kwargs.popitem()[1] if kwargs else None
        x, recipe = hidden_states, self.recipe
        if x.ndim != 2 and recipe.flattens:
            x = x.flatten(0, -2) if x.ndim > 2 else x[None]
        is_watched = self.training or self._recorder is not None
        if is_watched or is_compiling() or torch.is_grad_enabled() or may_autocast() or not recipe.is_direct:
            return _OUTPUTS[self.layout](self._route(x, argument))
        if self._replayer is not None and self._replayer.is_in_use:
            return _OUTPUTS[self.layout](self._route(x, argument))

        operands = self._operands(x, argument)
        signature, plan = _plans.find(
            operands, type(self), recipe.rule(self), self.round_logits, self.batch_invariant, self.backend
        )
        if plan is None:
            return _OUTPUTS[self.layout](self._route(x, argument, operands, signature))
        weights, indices, logits = plan.run_fused(operands)
        if self.layout == _USUAL_LAYOUT:
            return logits, weights, indices
        return _OUTPUTS[self.layout](Routing(weights, indices, plan.call.rule.experts, logits=logits))

    def _route(
        self,
        x: Tensor,
        argument: Tensor | None = None,
        given: Tensors | None = None,
        signature: Signature | None = None,
    ) -> Routing:
        """The routing, with its logits and weights in the dtypes that the original returns.

        `given` is the result of `_operands`, and with a `signature` the plan is kept for calls like this one.
        """
        recipe = self.recipe
        autocasting = may_autocast() and is_autocasting(x)
        if autocasting and recipe.product == "float32_always":
            with torch.autocast(x.device.type, enabled=False):
                return self._route(x, argument)

        tokens, weight, bias, selection_bias = given or self._operands(x, argument)

        # `product` is the dtype of the original's matrix product.
        if weight is None:
            experts, product, rounds = tokens.shape[-1], tokens.dtype, False
        else:
            autocast = torch.get_autocast_dtype(x.device.type) if autocasting else None
            product = recipe.product_dtype(weight.dtype, autocast)
            experts, narrow = weight.shape[0], product.itemsize < 4
            rounds = narrow and self.round_logits
            if narrow and tokens.dtype != product:
                tokens = tokens.to(product)
        kind = recipe.weights
        weights_dtype = product if kind == "product" else x.dtype if kind == "input" else torch.float32
        logits_dtype = product if recipe.logits == "product" else torch.float32

        rule = (make_rule if is_compiling() else cached_rule)(experts, *recipe.rule(self), rounds)
        invariant = self.batch_invariant and weight is not None  # Selection from given logits always is.
        options = RouterOptions(True, False, torch.int64, invariant, self.backend, weights_dtype, logits_dtype)

        def choose() -> Tensor:
            if recipe.choose is not None:
                return recipe.choose(self, x, argument)
            return route_by_rule(tokens, weight, bias, rule, selection_bias, options=options).indices

        indices = None if self._replayer is None else self._replayed_ids(x, experts, choose)
        if indices is None and recipe.choose is not None:
            indices = choose()
        is_watched = self.training or self._assumes_training or self._recorder is not None or self._replayer is not None
        if is_watched and signature is None:
            operands = tokens, weight, bias, rule, selection_bias
            routing = self._route_and_balance(operands, indices, options)
        else:
            routing = route_by_rule(tokens, weight, bias, rule, selection_bias, indices=indices, options=options)
            if signature and weight is not None and tokens is x and x.is_cuda and self.backend != "torch":
                plan = fused_plan((x, weight, bias, selection_bias), rule, options)
                if plan is not None:
                    _plans.add(signature, plan)
        if routing.weights.dtype != weights_dtype or x.dtype == torch.float64:  # Float64 operands give float64.
            assert routing.logits is not None
            routing = routing.replace(weights=routing.weights.to(weights_dtype), logits=routing.logits.to(logits_dtype))
        if recipe.finish is not None:
            routing = routing.replace(weights=recipe.finish(self, routing.weights, routing.indices))
        return routing

    def _operands(self, x: Tensor, argument: Tensor | None) -> Tensors:
        """Where a child has to make the logits, they take the tokens' place, with no weight and no bias."""
        recipe = self.recipe
        if recipe.selection_bias is not None:
            selection_bias = recipe.selection_bias(self, x, argument)
        else:
            selection_bias = argument if recipe.argument == "selection_bias" else None
        if recipe.prepare is not None:
            x = recipe.prepare(self, x)
        if recipe.linear is None:
            return x, recipe.weight(self), module_attribute(self, "bias") if recipe.bias else None, selection_bias
        linear = module_attribute(self, recipe.linear)
        if must_be_called(linear):
            logits = linear(x if recipe.before_linear is None else recipe.before_linear(self, x))
            return logits, None, None, selection_bias
        return x, module_attribute(linear, "weight"), module_attribute(linear, "bias"), selection_bias


class PatchedDbrx(RecipeRouter):
    """DBRX's router stops at the logits, and its block chooses from them."""

    def is_given_logits(self) -> bool:
        return True

    def route_tokens_to_experts(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        rule = make_rule(router_logits.shape[-1], *self.recipe.rule(self), False)
        operands = router_logits, None, None, rule, None
        options = RouterOptions(True, backend=self.backend, weights_dtype=router_logits.dtype)
        indices = self._replayed_ids(
            router_logits, rule.experts, lambda: route_by_rule(*operands, options=options).indices
        )
        return self._route_and_balance(operands, indices, options)[:2]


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


def _check_was_reached(router: Any, args: Any, output: Any) -> None:
    """A hook on a router that was assigned another `forward`, which may or may not go on to call ours."""
    if isinstance(router, RecipeRouter) and not is_compiling() and not vars(router).pop("_was_reached", False):
        router.check_may_run_unpatched()


def _in_rows(routing: Routing, batch: int) -> Routing:
    """With its tokens as `[batch, length]`."""
    fields = {"weights": routing.weights, "indices": routing.indices, "kept": routing.kept, "logits": routing.logits}
    return routing.replace(**{k: v.reshape(batch, -1, v.shape[-1]) for k, v in fields.items() if v is not None})


def must_be_called(linear: nn.Module) -> bool:
    if type(linear) is not nn.Linear or not may_bypass(linear):
        return True
    return type(module_attribute(linear, "weight")) not in (nn.Parameter, Tensor)


def router_mixin(original: type[nn.Module]) -> type[RecipeRouter]:
    adapters: dict[str, type[RecipeRouter]] = {"DbrxFFN": PatchedDbrx, "JetMoeTopKGating": PatchedJetMoeGating}
    return adapters.get(original.__name__, PatchedRouter)
