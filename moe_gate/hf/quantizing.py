"""`quantize_experts`: rounds the experts of a loaded model to a quantised format, in place."""

import importlib
from typing import Any

import torch
from torch import nn

from moe_gate.formats import FORMATS, GROUP
from moe_gate.hf.experts.stacked import QuantizedExperts, is_stacked_experts, probe_experts
from moe_gate.hf.models.llama4 import PatchedLlama4Block, QuantizedLlama4Experts, probe_llama4
from moe_gate.hf.patching import check_stock, check_transformers, is_experts, is_quantised
from moe_gate.hf.swap import Patched, Unsupported, stock_class, swap
from moe_gate.interop.torch_internals import is_fsdp_managed
from moe_gate.interop.wrappers import is_parameter_adapter, unwrapped
from moe_gate.nn import MoE, SwiGLUExperts
from moe_gate.nn.moe.quantizable import PROJECTIONS, QuantizableExperts
from moe_gate.nn.parallel.dtensors import local_part
from moe_gate.quantized import QuantizedWeight
from moe_gate.settings import check_choice, check_type


@torch.inference_mode(False)  # Routers and adapters may be trained through the new weights.
def quantize_experts(model: nn.Module, format: str) -> list[str]:
    """Rounds the routed experts' weights to the nearest of a format, and returns the names of those modules.

    It works in place, one expert at a time, and frees each 16-bit projection when it is done. Routers, biases and
    shared experts stay as they are. If any experts cannot be quantised, it raises `ValueError` and changes nothing.

    Args:
        model: A model of transformers, an `MoE`, or any module that holds such.
        format: "fp8", "mxfp4" or "int4".
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    check_choice("format", format, tuple(FORMATS))
    found, mixins = _find(model, format)
    for module, mixin in mixins.items():
        swap(module, mixin)
    for experts in found.values():
        for name in experts.projection_names():
            if name not in experts.packings:
                floats = local_part(getattr(experts, name).detach())
                floats = floats.mT if experts.stores_transposed() else floats
                setattr(experts, name, QuantizedWeight.quantize(floats, format, halves=experts.stacks_halves(name)))
    return list(found)


def quantizable_mixin(experts: nn.Module) -> type[Patched]:
    """What lets these experts of transformers hold quantised weights. Raises `Unsupported`."""
    check_transformers()
    importlib.import_module("moe_gate.hf.quantizer")  # Raises if the model could not be saved and loaded again.
    is_llama4 = stock_class(experts).__name__.startswith("Llama4")
    if not (is_llama4 or is_stacked_experts(experts)):
        raise Unsupported(f"{type(experts).__name__} does not use the experts interface of transformers")
    check_stock(experts)
    if not is_llama4:
        probe_experts(experts)
        return QuantizedExperts
    probe_llama4(experts)
    return PatchedLlama4Block if hasattr(experts, "experts") else QuantizedLlama4Experts


def _find(model: nn.Module, format: str) -> tuple[dict[str, Any], dict[nn.Module, type[Patched]]]:
    """The experts by name, and the mixins that those of transformers need first."""
    modules, found, mixins = dict(model.named_modules()), {}, {}
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0]]
        try:
            if isinstance(module, MoE) and not isinstance(unwrapped(module.experts), SwiGLUExperts):
                raise Unsupported(f"its experts are a {type(module.experts).__name__}, and not SwiGLUExperts")
            if not (isinstance(module, QuantizableExperts) or is_experts(module, name, parent)):
                continue
            if not hasattr(module, "experts"):  # Llama 4's block only has to hand its experts the routing.
                _check(module, parent, format)
                found[name] = module
            if not isinstance(module, QuantizableExperts | PatchedLlama4Block):
                mixins[module] = quantizable_mixin(module)
        except Unsupported as reason:
            raise ValueError(f"cannot quantise {name or type(model).__name__}: {reason}") from None
    if not found:
        raise ValueError(f"this {type(model).__name__} has no experts to quantise")
    return found, mixins


def _check(experts: nn.Module, parent: nn.Module, format: str) -> None:
    if is_parameter_adapter(parent) and parent.merged:
        raise Unsupported("an adapter is merged into it, and could not be taken out again: unmerge or unload it first")
    if is_fsdp_managed(experts):
        raise Unsupported("FSDP has sharded it: quantise first")
    if any(each.is_meta for each in experts.parameters()) and "_hf_hook" in vars(experts):
        raise Unsupported("its weights are offloaded")
    for name, packing in getattr(experts, "packings", {}).items():
        if packing.format != format:
            raise Unsupported(f"{name} is {packing.format} already")
    parameters = dict(experts.named_parameters())
    for name in PROJECTIONS:
        if not isinstance(weight := getattr(experts, name, None), torch.Tensor):
            continue
        if name not in parameters:
            raise Unsupported(f"{name} is computed from other parameters: remove its pruning or parametrisation first")
        if is_quantised(weight):
            raise Unsupported(f"{name} is quantised already: a {type(weight).__name__} of {weight.dtype}")
        if weight.ndim != 3:
            raise Unsupported(f"{name} has shape {list(weight.shape)}, and not one matrix for each expert")
        # A gated projection's halves are each the inputs of the down projection, so this checks them too.
        if weight.shape[1] % GROUP or weight.shape[2] % GROUP:
            raise Unsupported(f"{name} has shape {list(weight.shape)}, and its sizes must be multiples of {GROUP}")
        if not (weight.is_meta or torch.stack(local_part(weight.detach()).aminmax()).isfinite().all()):
            raise Unsupported(f"{name} holds NaN or an infinity")
