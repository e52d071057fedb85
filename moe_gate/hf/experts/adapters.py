"""Makes PEFT's `target_parameters` hand its factors to experts that run on `apply_experts`.

PEFT would add their product to every expert's weights in each call. Its modules, their names and its files stay as they
are, and so does all that it does to other modules.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.hf.experts.call import fp8_weights, is_fp8_experts
from moe_gate.hf.experts.implementation import names_us
from moe_gate.hf.experts.stacked import PatchedExperts
from moe_gate.hf.models.llama4 import PatchedLlama4Experts
from moe_gate.interop.bypass import HOOKS, may_bypass
from moe_gate.interop.lora import factors_in_use, is_plain_lora, is_taken_over
from moe_gate.interop.methods import wrap_method
from moe_gate.interop.torch_internals import own_parameters
from moe_gate.interop.wrappers import is_parameter_adapter
from moe_gate.low_rank import LowRank
from moe_gate.nn import SwiGLUExperts
from moe_gate.nn.moe.quantizable import PROJECTIONS, QuantizableExperts, quantized_experts
from moe_gate.nn.parallel.dtensors import is_dtensor


def wrap_peft(module: ModuleType) -> None:
    """`module` is `peft.tuners.lora.model`."""
    if "ParamWrapper" in vars(module):  # Old releases have no `target_parameters`.
        wrap_method(module.ParamWrapper, "forward", _forward)
        wrap_method(module.ParamWrapper, "get_param", _get_param)
        wrap_method(module.BaseTuner, "inject_adapter", _inject)
        wrap_method(module.LoraModel, "merge_adapter", _merge)
        wrap_method(module.LoraModel, "merge_and_unload", _merge)


def _forward(stock: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrappers of one module are nested, and each adds its projection to the keyword `adapters`."""
    if is_taken_over(wrapper):
        return wrapper.base_layer(*args, **kwargs)
    name, experts = wrapper.parameter_name, wrapper.get_base_layer()
    if name in PROJECTIONS and "adapter_names" not in kwargs:
        if not (is_plain_lora(wrapper) and _takes_adapters(experts)):
            _check_may_add_to_weights(wrapper)
        elif (factors := factors_in_use(wrapper)) is not None:
            kwargs["adapters"] = {**kwargs.get("adapters", {}), name: LowRank(*factors)}
            return wrapper.base_layer(*args, **kwargs)
    return stock(wrapper, *args, **kwargs)


def _takes_adapters(experts: nn.Module) -> bool:
    """Whether a call of the module ends in our code. Anything else would read the weights without the adapters."""
    if isinstance(experts, PatchedExperts | PatchedLlama4Experts):
        return not experts.is_superseded() and may_bypass(experts, allow=HOOKS)
    return may_bypass(experts, SwiGLUExperts, allow=HOOKS) or names_us(experts)


def _check_may_add_to_weights(wrapper: Any) -> None:
    if _is_quantised(wrapper.get_base_layer(), wrapper.parameter_name) and not wrapper.disable_adapters:
        raise ValueError(
            f"{wrapper.parameter_name} is quantised, so its adapter must be plain LoRA, and the experts' forward must "
            "not be replaced"
        )


def _is_quantised(experts: nn.Module, name: str) -> bool:
    """Whether it is a projection that we read as a `QuantizedWeight`."""
    if isinstance(experts, QuantizableExperts):
        return name in experts.packings
    return name in PROJECTIONS and is_fp8_experts(experts) and _takes_adapters(experts)


def _get_param(stock: Callable[..., Any], wrapper: Any) -> Tensor:
    """PEFT gives an adapter the sizes, the dtype and the device of this tensor."""
    name, experts = wrapper.parameter_name, wrapper.get_base_layer()
    return _placeholder(experts, name) if _is_quantised(experts, name) else stock(wrapper)


def _placeholder(experts: Any, name: str) -> nn.Parameter:
    """Looks like the projection before it was quantised, and holds one element."""
    if isinstance(experts, QuantizableExperts):
        shape, dtype, device = experts.unquantized_shape(name), experts.token_dtype, experts.stored(name)[0].device
    else:
        weight = fp8_weights(experts)[name == "down_proj"]
        shape, dtype, device = weight.shape, torch.float32, weight.device
    return nn.Parameter(torch.empty((), dtype=dtype, device=device).expand(shape), requires_grad=False)


def _inject(stock: Callable[..., Any], tuner: Any, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """PEFT looks for its targets among the parameters, where a quantised projection has other names.

    Their order decides how the wrappers nest, and so the keys in an adapter's file. It must be the original order.
    """
    for experts in quantized_experts(model):
        own = own_parameters(experts)
        own |= {name: _placeholder(experts, name) for name in experts.packings}
        own |= {name: own.pop(name) for name in experts.unquantized_order if name in own}
    try:
        return stock(tuner, model, *args, **kwargs)
    finally:
        for experts in quantized_experts(model):  # PEFT's `layer_replication` has made copies.
            for name in experts.packings:
                own_parameters(experts).pop(name, None)


def _merge(stock: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Rounding to a quantised format would erase most of an update, so such experts are expanded first."""
    wrappers: list[Any] = [each for each in tuner.modules() if is_parameter_adapter(each)]
    adapted = [each.get_base_layer() for each in wrappers if _is_quantised(each.get_base_layer(), each.parameter_name)]
    is_sharded = any(map(_is_sharded, wrappers))
    if is_sharded or any(map(is_fp8_experts, adapted)):
        raise ValueError(
            f"an adapter cannot be merged into {'sharded experts' if is_sharded else 'FP8Experts'}: "
            "save it, load it into the whole model in 16 bits, and merge it there"
        )
    if adapted:
        for experts in quantized_experts(tuner):  # Also those without an adapter, so that it saves as a stock model.
            experts.dequantize_()
    return stock(tuner, *args, **kwargs)


def _is_sharded(wrapper: Any) -> bool:
    """In a way that rules out a merge. PEFT itself looks after floats that FSDP has sharded along with the factors."""
    experts = wrapper.get_base_layer()
    if not any(map(is_dtensor, experts.parameters(recurse=False))):
        return False
    has_expert_group = is_taken_over(wrapper) or not all(map(is_dtensor, wrapper.lora_A.parameters()))
    return has_expert_group or _is_quantised(experts, wrapper.parameter_name)
