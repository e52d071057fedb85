"""`patch`: finds a model's routers and experts, and swaps those that pass their probes."""

import re
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from moe_gate.hf.experts import PatchedExperts, is_stacked_experts, probe_experts
from moe_gate.hf.families import OTHER_MATHEMATICS, RECIPES
from moe_gate.hf.jetmoe import JETMOE_MIXINS, probe_jetmoe
from moe_gate.hf.probe import probe_router
from moe_gate.hf.report import PatchReport
from moe_gate.hf.router import router_mixin
from moe_gate.hf.swap import Patched, Unsupported, runs_own_forward, stock_class, swap
from moe_gate.nn import MoE
from moe_gate.nn.checks import check_flag
from moe_gate.nn.recording import Router
from moe_gate.ops.checks import BACKENDS, check_choice

OLDEST_TRANSFORMERS = (5, 17)

_ROUTER_NAME = re.compile(r"(Router|Gating|(MoE|Moe|TopK)\w*Gate)$")


def patch(model: nn.Module, experts: bool = False, *, round_logits: bool = True, backend: str = "auto") -> PatchReport:
    """Makes the routers of a transformers model run on `route`, in place and on their own parameters.

    Each swap is first checked against the original. What is unknown or differs stays as it is, and the report says
    why. Patching again applies the new options.

    Args:
        model: A model, or any part of one.
        experts: Also run the experts through `dispatch` and `combine`, and JetMoE's attention through `attend`.
        round_logits: Round the logits where the original does. If false, experts are chosen from float32 logits.
        backend: "cutlass" runs the kernels or raises, "torch" is the definition, and "auto" prefers the kernels.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    check_flag("experts", experts)
    check_flag("round_logits", round_logits)
    check_choice("backend", backend, BACKENDS)
    _check_transformers()

    modules = dict(model.named_modules())
    found: set[str] = set()
    skipped: dict[str, str] = {}

    def attempt(name: str, change: Callable[..., None], *arguments: Any) -> None:
        found.add(name)
        try:
            change(modules[name], *arguments)
        except Unsupported as reason:
            skipped[name] = str(reason)

    for name, module in modules.items():
        if _is_router(module):
            attempt(name, _patch_router, modules[name.rpartition(".")[0]], round_logits, backend)
        elif _hides_its_router(module):
            found.add(name)
            skipped[name] = "it has experts, and no router module of a known kind"
    if experts:  # After the routers, on which JetMoE's experts depend.
        for name, module in modules.items():
            if _is_experts(module, name, modules[name.rpartition(".")[0]]):
                attempt(name, _patch_experts, backend)

    report = PatchReport({name: module for name, module in modules.items() if name in found}, skipped)
    if not report.patched:
        why = "; ".join(dict.fromkeys(skipped.values())) or "it has no mixture-of-experts router of transformers"
        warnings.warn(f"moe_gate.patch found nothing to patch in this {type(model).__name__}: {why}", stacklevel=2)
    return report


def _check_transformers() -> None:
    needs = "moe_gate.patch needs transformers {}.{} or newer".format(*OLDEST_TRANSFORMERS)
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"{needs}: pip install transformers") from error
    version = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRANSFORMERS:
        raise ImportError(f"{needs}, and {version} is installed: pip install --upgrade transformers")


def _is_router(module: nn.Module) -> bool:
    if isinstance(module, Router):
        return isinstance(module, Patched)  # Our own gates need no patch.
    name = type(module).__name__
    if name == "DbrxRouter":
        return False  # Its block makes the choice, and is patched in its place.
    known = any(base.__name__ in RECIPES for base in type(module).__mro__)
    return known or name in OTHER_MATHEMATICS or _ROUTER_NAME.search(name) is not None


def _hides_its_router(block: nn.Module) -> bool:
    return "experts" in block._modules and not any(_is_router(m) or isinstance(m, Router) for m in block.modules())


def _is_experts(module: nn.Module, name: str, parent: nn.Module) -> bool:
    if stock_class(module).__name__ in JETMOE_MIXINS or is_stacked_experts(module):
        return True
    # Any other kind is reported, unless it only wraps one of the above or belongs to our own layer.
    named_so = name.rpartition(".")[2] == "experts" and not isinstance(parent, MoE)
    return named_so and not any(map(is_stacked_experts, module.modules()))


def _patch_router(router: nn.Module, block: nn.Module, round_logits: bool, backend: str) -> None:
    original = stock_class(router)
    if original.__name__ not in RECIPES:
        raise Unsupported(OTHER_MATHEMATICS.get(original.__name__, f"{original.__name__} is not a known router"))
    _check_stock(router)
    if type(getattr(block, "experts", None)).__name__.startswith("Mxfp4"):
        raise Unsupported("MXFP4 blocks route from its parameters without calling it")
    if not runs_own_forward(block):
        raise Unsupported("the forward of its block was replaced, and might not call it")
    swap(router, router_mixin(original), layout=probe_router(router), round_logits=round_logits, backend=backend)


def _patch_experts(experts: nn.Module, backend: str) -> None:
    _check_stock(experts)
    if mixin := JETMOE_MIXINS.get(stock_class(experts).__name__):
        probe_jetmoe(experts)
        swap(experts, mixin, backend=backend)
    else:
        swap(experts, PatchedExperts, plain_swiglu=probe_experts(experts), backend=backend)


def _check_stock(module: nn.Module) -> None:
    original = stock_class(module)
    if not original.__module__.startswith("transformers.models."):
        raise Unsupported(f"{original.__module__}.{original.__name__} is not part of a model of transformers")
    if not runs_own_forward(module):
        raise Unsupported("its forward was replaced")
