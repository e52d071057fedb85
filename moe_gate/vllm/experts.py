"""Runs a layer's experts on the parameters that vLLM's own quantisation method made and its loaders fill."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moe_gate import jit
from moe_gate.formats import BLOCK, GROUP
from moe_gate.ops.experts import Activation, apply_experts, plan
from moe_gate.projection import Weight, as_projection
from moe_gate.quantized import QuantizedWeight
from moe_gate.routing import Routing
from moe_gate.vllm import Unsupported


class Format(NamedTuple):
    """`data` and `scales` name the parameters, after "w13_" or "w2_"."""

    name: str
    data: str = "weight"
    scales: str | None = None


_MXFP4, _INT4 = Format("mxfp4", scales="weight_scale"), Format("int4", "weight_packed", "weight_scale")
_FORMATS = {
    "UnquantizedFusedMoEMethod": Format("16 bits"),
    "Fp8MoEMethod": Format("fp8", scales="weight_scale_inv"),
    "CompressedTensorsW8A8Fp8MoEMethod": Format("fp8", scales="weight_scale"),
    "GptOssMxfp4MoEMethod": _MXFP4,
    "Mxfp4MoEMethod": _MXFP4,
    "CompressedTensorsWNA16MoEMethod": _INT4,
    "CompressedTensorsWNA16MarlinMoEMethod": _INT4,
}
"""By the name of the stock method's class."""

_GPT_OSS = Activation("silu", alpha=1.702, limit=7.0, shift=1.0, interleaved=True)


class ExpertsMethod(FusedMoEMethodBase):
    """The weights keep the checkpoint's layout, and each call reads them from the layer.

    So whatever rewrites them, such as EPLB or a trainer, has nothing else to bring up to date.
    """

    supports_eplb = True

    def __init__(self, layer: Any, arch: str, on_loaded: Callable[[], None]) -> None:
        """Raises `Unsupported` unless our grouped GEMMs can run the layer. It leaves the layer as it was."""
        super().__init__(layer.moe_config)
        self._format, self._activation = _read_format(layer), _read_activation(layer)
        self._on_loaded: Callable[[], None] | None = on_loaded
        self._quantized: dict[str, QuantizedWeight] = {}
        self.may_get_padding = True
        """Whether an id may be -1, as a stock router makes it for padding. `apply_experts` then needs a map."""
        self.format_name = self._format.name
        self.weight_dtype = getattr(layer.quant_method, "weight_dtype", "")  # gpt-oss's loader asks for it.

        try:
            up, down = (as_projection(self._weight(layer, stem)).layout for stem in ("w13", "w2"))
        except ValueError as error:
            raise Unsupported(f"its weights are not {self.format_name} as our kernels take it: {error}") from error
        if up.outputs != down.inputs * (1 + self._activation.gated):
            raise Unsupported(f"its first projection has {up.outputs} outputs, and its second {down.inputs} inputs")
        problem = plan.Problem(arch, self.moe.in_dtype, (up, down))
        if reason := plan.FUSED.obstacle(problem) or jit.obstacle(plan.FUSED.builds(problem)):
            raise Unsupported(reason)
        self.builds = plan.FUSED.builds(problem)

    def take_over(self, layer: Any) -> None:
        """Before the weights load. For int4, vLLM 0.26 has made parameters for Marlin, which we turn into ours."""
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if "g_idx" in name:
                delattr(layer, name)
            elif getattr(parameter, "is_transposed", False):
                parameter.data, parameter.is_transposed = _as_in_checkpoint(parameter).contiguous(), False
        del layer.quant_method  # It may be a submodule, which only a module can replace.
        layer.quant_method = self

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("the layer's stock method has made its weights already")

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._on_loaded:  # A reload changes nothing.
            self._on_loaded()
            self._on_loaded = None

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """Every rank has every token, so there is nothing to exchange."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """The runner runs the shared experts. They may be reading `x` on another stream, so it is not overwritten."""
        up, down = self._weight(layer, "w13"), self._weight(layer, "w2")
        if (expert_map := layer.expert_map) is None and self.may_get_padding:
            expert_map = _identity_map(down.shape[0], x.device)
        experts = (down if expert_map is None else expert_map).shape[0]
        return apply_experts(
            x,
            Routing(topk_weights, topk_ids, experts, _real_slots(layer, topk_ids)),
            up,
            down,
            activation=self._activation,
            up_bias=layer.w13_bias if self.moe.has_bias else None,
            down_bias=layer.w2_bias if self.moe.has_bias else None,
            weigh_inputs=layer.apply_router_weight_on_input,
            expert_map=expert_map,
        )

    def _weight(self, layer: Any, stem: str) -> Weight:
        data = getattr(layer, f"{stem}_{self._format.data}")
        if self._format.scales is None:
            return data
        scales = getattr(layer, f"{stem}_{self._format.scales}")
        weight = self._quantized.get(stem)  # Making one checks it, which takes longer than a launch.
        if weight is None or weight.data is not data or weight.scales is not scales:
            weight = self._quantized[stem] = QuantizedWeight(_as_in_checkpoint(data), _as_in_checkpoint(scales))
        return weight


def _real_slots(layer: Any, ids: Tensor) -> Tensor | None:
    """False for the rows that pad a batch to the size of a captured graph, so that no weights are read for them.

    The first layer of each forward pass makes the mask for all the others.
    """
    context = get_forward_context()
    if not envs.VLLM_MOE_SKIP_PADDING or context.is_padding is None or not 1 < len(ids) <= len(context.is_padding):
        return None
    first_layer, kept = context.additional_kwargs.get("moe_gate", (layer, None))
    if first_layer is layer or kept.shape != ids.shape:
        kept = torch.empty_like(ids, dtype=torch.bool)
        torch.logical_not(context.is_padding[: len(ids), None].expand_as(ids), out=kept)
        context.additional_kwargs["moe_gate"] = layer, kept
    return kept


@functools.cache
def _identity_map(experts: int, device: torch.device) -> Tensor:
    """Made in the first call, which is vLLM's warm-up. What is made with the weights is discarded in sleep mode."""
    return torch.arange(experts, dtype=torch.int32, device=device)


def _as_in_checkpoint(parameter: Tensor) -> Tensor:
    return parameter.mT if getattr(parameter, "is_transposed", False) and parameter.ndim == 3 else parameter


def _read_format(layer: Any) -> Format:
    stock, moe = layer.quant_method, layer.moe_config
    name = type(stock).__name__
    if (format := _FORMATS.get(name)) is None:
        raise Unsupported(f"{name} is not a format of ours")
    for method in "forward_modular", "forward_monolithic":
        if any(method in vars(kind) for kind in type(layer).__mro__ if kind.__name__ != "RoutedExperts"):
            raise Unsupported(f"its {type(layer).__name__} runs the experts in a way of its own")
    if format.name == "fp8" and list(stock.weight_block_size or ()) != [BLOCK, BLOCK]:
        raise Unsupported(f"its fp8 weights do not have a scale for each block of {BLOCK} by {BLOCK}")
    if format is _INT4:
        codes = stock.weight_quant
        is_reordered = getattr(codes, "actorder", None) in ("group", "dynamic")
        if (codes.num_bits, codes.group_size) != (4, GROUP) or not codes.symmetric or is_reordered or moe.has_bias:
            raise Unsupported(f"its weights are not symmetric int4 in groups of {GROUP}, in order and without a bias")
    if format is _MXFP4 and (name == "GptOssMxfp4MoEMethod") != (layer.activation.value == "swigluoai"):
        raise Unsupported(f"vLLM's back ends differ on what {layer.activation.value} means in {name}")
    # The runner pads the tokens to match padded weights. Only MXFP4's methods fill the padding with zeros.
    unpadded = moe.hidden_dim_unpadded, moe.intermediate_size // moe.tp_size
    if format is not _MXFP4 and (moe.hidden_dim, moe.intermediate_size_per_partition) != unpadded:
        raise Unsupported("vLLM has padded its weights for another kernel")
    if format.scales is None and layer.w13_weight.dtype != moe.in_dtype:
        raise Unsupported(f"its weights are {layer.w13_weight.dtype}, and its tokens {moe.in_dtype}")
    return format


def _read_activation(layer: Any) -> Activation:
    name, limit, alpha, shift = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    try:
        if name == "swigluoai":
            activation = _GPT_OSS
        elif name == "swigluoai_uninterleave":
            activation = Activation(alpha=1.0 if alpha is None else alpha, limit=limit, shift=shift or 0.0)
        elif name == "swiglustep":
            activation = Activation(limit=7.0, limit_after=True)
        elif name == "silu":
            activation = Activation(limit=limit)
        else:
            activation = Activation(name.removesuffix("_no_mul"), gated=layer.activation.is_gated)
    except ValueError as error:
        raise Unsupported(f"its activation is {name}: {error}") from error
    # Some of vLLM's back ends ignore such a setting, and others apply it.
    for given, ours in (limit, activation.limit), (alpha, activation.alpha), (shift, activation.shift):
        if given not in (None, ours):
            raise Unsupported(f"its activation is {name} with the limit {limit}, alpha {alpha} and beta {shift}")
    return activation
