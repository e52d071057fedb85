"""`patch`: finds a model's routers and experts, and swaps those that pass their probes."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from moe_gate.hf.experts.call import is_fp8_experts
from moe_gate.hf.experts.stacked import PatchedExperts, is_stacked_experts, probe_experts
from moe_gate.hf.models.jetmoe import JETMOE_MIXINS, probe_jetmoe
from moe_gate.hf.models.llama4 import LLAMA4_MIXINS, probe_llama4
from moe_gate.hf.models.minimax import PatchedSparseAttention, is_sparse_attention, probe_minimax
from moe_gate.hf.probe import probe_router
from moe_gate.hf.report import PatchReport
from moe_gate.hf.routers.bias import BiasHolder, check_quantile_routers, keep_in_float32
from moe_gate.hf.routers.families import OTHER_MATHEMATICS, RECIPES
from moe_gate.hf.routers.inputs import any_head_has_loss, text_model, watch
from moe_gate.hf.routers.patched import PatchedDbrx, RecipeRouter, router_mixin
from moe_gate.hf.routers.recipe import Layout
from moe_gate.hf.swap import (
    Patched,
    Unsupported,
    configure,
    is_transformers,
    restore,
    runs_stock_code,
    stock_class,
    swap,
)
from moe_gate.interop.wrappers import block_name
from moe_gate.nn import MoE
from moe_gate.nn.gates.accumulators import Accumulators
from moe_gate.nn.gates.router import BALANCING, COEFFICIENTS, Router
from moe_gate.nn.training.adapters import tie_to_adapters
from moe_gate.ops.checks import BACKENDS, FLOATS
from moe_gate.settings import check_choice, check_flag, check_not_negative, check_type

OLDEST_TRANSFORMERS = (5, 17)

_DEFAULTS = {
    "round_logits": True,
    "batch_invariant": False,
    "track_load": False,
    "backend": "auto",
    "balancing": "sign",
    **dict.fromkeys(COEFFICIENTS, 0.0),
}
_ROUTER_NAME = re.compile(r"(Router|Gating|(MoE|Moe|TopK)\w*Gate)$")


def patch(
    model: nn.Module,
    experts: bool | None = None,
    *,
    round_logits: bool | None = None,
    batch_invariant: bool | None = None,
    track_load: bool | None = None,
    backend: str | None = None,
    balancing: str | None = None,
    balance_coeff: float | None = None,
    sequence_balance_coeff: float | None = None,
    z_coeff: float | None = None,
) -> PatchReport:
    """Makes the routers of a transformers model run on `route`, in place and on their own parameters.

    Each swap is first checked against the original. What is unknown or differs stays as it is, and the report says
    why. Patching again changes only the options that are given.

    Args:
        model: A model, or any part of one.
        experts: Also run the experts through `apply_experts`, and the attention of JetMoE and MiniMax-M3
            through `attend`. Off by default.
        round_logits: Round the logits where the original does, which is the default. If false, experts are chosen
            from float32 logits.
        batch_invariant: Make each router give a token the same bits in any batch. Off by default.
        track_load: In training, count each expert's tokens, for `expert_load` and `update_selection_bias`.
            Either balance coefficient implies it.
        backend: "cutlass" runs the kernels or raises, "torch" runs the reference, and "auto", the default, prefers
            the kernels.
        balancing: How `update_selection_bias` moves the bias, as in a `TopKGate`: "sign", the default, or "quantile",
            which implies `track_load`.
        balance_coeff: Train each router with this multiple of the balance loss, as a `TopKGate` does.
        sequence_balance_coeff: The same for the per-sequence balance loss. `position_ids` divide packed rows.
        z_coeff: The same for the z-loss.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    experts = None if experts is None else check_flag("experts", experts)
    flags = {"round_logits": round_logits, "batch_invariant": batch_invariant, "track_load": track_load}
    coeffs = dict(zip(COEFFICIENTS, (balance_coeff, sequence_balance_coeff, z_coeff), strict=True))
    given: dict[str, Any] = {name: check_flag(name, flag) for name, flag in flags.items() if flag is not None}
    given |= {name: check_not_negative(name, coeff) for name, coeff in coeffs.items() if coeff is not None}
    choices = ("backend", backend, BACKENDS), ("balancing", balancing, BALANCING)
    given |= {name: check_choice(name, value, allowed) for name, value, allowed in choices if value is not None}
    check_transformers()

    modules = dict(model.named_modules())
    if balancing == "quantile":
        check_quantile_routers(modules)
    trains = track_load or balancing == "quantile" or any(coeffs.values())
    if experts is False:
        restore({name: module for name, module in modules.items() if not isinstance(module, Router | BiasHolder)})
    # Experts that are patched now take the backend of the routers that were patched before.
    experts_backend = backend or next((m.backend for m in modules.values() if isinstance(m, RecipeRouter)), "auto")
    found: set[str] = set()
    skipped: dict[str, str] = {}

    def attempt(name: str, change: Callable[[], None], **options: Any) -> None:
        found.add(name)
        try:
            if not isinstance(modules[name], Patched):
                change()
            configure(modules[name], **options)
        except Unsupported as reason:
            skipped[name] = str(reason)

    for name, module in modules.items():
        if is_router(module):
            change = partial(_patch_router, module, modules[block_name(name) or ""])
            attempt(name, change, **given)
        elif _hides_its_router(module):
            found.add(name)
            skipped[name] = "it has experts, and no router module of a known kind"
    not_experts = set(found)
    for name, module in modules.items():  # After the routers, on which JetMoE's experts depend.
        if not (experts or isinstance(module, Patched)):
            continue
        options = {} if backend is None else {"backend": backend}
        if is_experts(module, name, modules[name.rpartition(".")[0]]):
            attempt(name, partial(_patch_experts, module, experts_backend), **options)
        elif is_sparse_attention(module):
            not_experts.add(name)
            attempt(name, partial(_patch_sparse_attention, module, experts_backend), **options)

    for name, router in modules.items():
        if isinstance(router, RecipeRouter):
            block, by_quantile = modules[block_name(name) or ""], router.balancing == "quantile"
            if router.track_load or by_quantile or router.balance_coeff or router.sequence_balance_coeff:
                _count_load(router, block)
            router.accumulators().keep_histogram(by_quantile and router.stored_selection_bias(block) is not None)
            if trains:
                configure(router, _assumes_training=True)
    if trains:
        tie_to_adapters(model)  # Even biases that stay fixed are saved with the adapter, which may have brought them.
    _watch_inputs(modules)

    report = PatchReport(model, {name: module for name, module in modules.items() if name in found}, skipped)
    if given.get("round_logits") is False:
        _warn_of_given_logits(modules, "round_logits=False", "in that layer's dtype")
    if given.get("batch_invariant"):
        _warn_of_given_logits(modules, "batch_invariant=True", "and whose rounding may depend on the batch")
    if not report.patched:
        why = "; ".join(dict.fromkeys(skipped.values())) or "it has no mixture-of-experts router of transformers"
        warnings.warn(f"moe_gate.patch found nothing to patch in this {type(model).__name__}: {why}", stacklevel=2)
    elif experts and not_experts.issuperset(report.patched):
        reasons = [reason for name, reason in skipped.items() if name not in not_experts]
        why = "; ".join(dict.fromkeys(reasons)) or "it has no experts of a known kind"
        warnings.warn(f"moe_gate.patch left all the experts of this {type(model).__name__} alone: {why}", stacklevel=2)
    return report


def count_load(model: nn.Module) -> None:
    """Makes all the patched routers count their load."""
    for name, router in list(model.named_modules()):
        if isinstance(router, RecipeRouter):
            _count_load(router, model.get_submodule(block_name(name) or ""))


def _count_load(router: RecipeRouter, block: nn.Module) -> None:
    configure(router, track_load=True)
    keep_in_float32(router, block)


def _watch_inputs(modules: dict[str, nn.Module]) -> None:
    """Shows each patched router the inputs of the model that it routes for."""
    head_has_loss = any_head_has_loss(modules.values())
    for name, router in modules.items():
        if isinstance(router, RecipeRouter) and (backbone := text_model(modules, name)) is not None:
            watcher = watch(backbone)
            watcher.head_has_loss = head_has_loss
            configure(router, _watcher=watcher)


def _warn_of_given_logits(modules: dict[str, nn.Module], option: str, effect: str) -> None:
    if names := [name for name, each in modules.items() if isinstance(each, RecipeRouter) and each.is_given_logits()]:
        warnings.warn(
            f"{option} does not reach {len(names)} routers, such as {names[0]!r}: "
            f"their logits come from a layer that has to be called, {effect}",
            stacklevel=3,
        )


def check_transformers() -> None:
    needs = "moe_gate.patch needs transformers {}.{} or newer".format(*OLDEST_TRANSFORMERS)
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"{needs}: pip install transformers") from error
    version = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRANSFORMERS:
        raise ImportError(f"{needs}, and {version} is installed: pip install --upgrade transformers")


def is_router(module: nn.Module) -> bool:
    if isinstance(module, Router):
        return isinstance(module, Patched)  # Our own gates need no patch.
    name = type(module).__name__
    if name == "DbrxRouter":
        return False  # Its block makes the choice, and is patched in its place.
    known = any(base.__name__ in RECIPES for base in type(module).__mro__)
    return known or name in OTHER_MATHEMATICS or _ROUTER_NAME.search(name) is not None


def _hides_its_router(block: nn.Module) -> bool:
    has_experts = "experts" in dict(block.named_children())
    return has_experts and not any(is_router(m) or isinstance(m, Router) for m in block.modules())


def is_experts(module: nn.Module, name: str, parent: nn.Module) -> bool:
    if _has_mixin(module):
        return True
    # Any other kind is reported, unless it only wraps one of the above or belongs to our own layer.
    named_so = name.rpartition(".")[2] == "experts" and not isinstance(parent, MoE)
    return named_so and not any(map(_has_mixin, module.modules()))


def _has_mixin(experts: nn.Module) -> bool:
    return stock_class(experts).__name__ in JETMOE_MIXINS | LLAMA4_MIXINS or is_stacked_experts(experts)


def _patch_router(router: nn.Module, block: nn.Module) -> None:
    layout, experts = check_router(router, block)
    swap(router, router_mixin(type(router)), layout=layout, **_DEFAULTS)
    assert isinstance(router, RecipeRouter)
    router._accumulators = Accumulators(experts, router._device())


def check_router(router: nn.Module, block: nn.Module) -> tuple[Layout, int]:
    """What the router returns and how many experts it has. Raises `Unsupported` if it cannot be patched."""
    original = stock_class(router)
    if original.__name__ not in RECIPES:
        raise Unsupported(OTHER_MATHEMATICS.get(original.__name__, f"{original.__name__} is not a known router"))
    check_stock(router)
    if type(getattr(block, "experts", None)).__name__.startswith("Mxfp4"):
        raise Unsupported("its MXFP4 block routes without calling it: load with moe_gate.hf.Mxfp4Config()")
    caller = router if router_mixin(original) is PatchedDbrx else block
    if not runs_stock_code(caller):
        raise Unsupported("the forward of its block was replaced, and might not call it")
    if (weight := dict(router.named_parameters(recurse=False)).get("weight")) is not None and is_quantised(weight):
        raise Unsupported(f"its weight is quantised: a {type(weight).__name__} of {weight.dtype}")
    return probe_router(router)


def is_quantised(weight: Tensor) -> bool:
    # FSDP makes a plain tensor of its shards for the length of a call.
    return weight.dtype not in FLOATS or type(weight).__name__ not in ("Parameter", "Tensor", "DTensor", "FakeTensor")


def _patch_experts(experts: nn.Module, backend: str) -> None:
    for name, parameter in experts.named_parameters():  # First, since a quantiser brings classes of its own.
        if is_quantised(parameter) and not is_fp8_experts(experts):
            raise Unsupported(f"{name} is quantised: a {type(parameter).__name__} of {parameter.dtype}")
    check_stock(experts)
    kind = stock_class(experts).__name__
    (probe_jetmoe if kind in JETMOE_MIXINS else probe_llama4 if kind in LLAMA4_MIXINS else probe_experts)(experts)
    swap(experts, (JETMOE_MIXINS | LLAMA4_MIXINS).get(kind, PatchedExperts), backend=backend)


def _patch_sparse_attention(attention: nn.Module, backend: str) -> None:
    check_stock(attention)
    probe_minimax(attention)
    swap(attention, PatchedSparseAttention, backend=backend)


def check_stock(module: nn.Module) -> None:
    original = stock_class(module)
    if not (is_transformers(original) or original.__module__ == "transformers.integrations.finegrained_fp8"):
        raise Unsupported(f"{original.__module__}.{original.__name__} is not part of a model of transformers")
    if not runs_stock_code(module):
        raise Unsupported("its forward was replaced")
