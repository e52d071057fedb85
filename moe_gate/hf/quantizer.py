"""`save_pretrained` and `from_pretrained` for quantised experts. Importing this module registers both.

A model in memory carries no mark of being quantised, since its configuration may be shared and its experts may change
again. The mark is made from the experts as the model is saved, and removed once it is loaded.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers.core_model_loading import WeightConverter
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_gate.hf.patching import is_experts, patch
from moe_gate.hf.quantizing import quantizable_mixin
from moe_gate.hf.swap import Unsupported, swap
from moe_gate.interop.methods import wrap_method
from moe_gate.nn.moe.packing import Packing, saved_packing
from moe_gate.nn.moe.quantizable import PROJECTIONS, QuantizableExperts, quantized_experts

_GPT_OSS = dict.fromkeys(["gate_up_proj", "down_proj"], Packing("mxfp4", "e8m0"))
_LEFT_IN_FLOATS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
"""As gpt-oss's configuration names them."""


@register_quantization_config("moe_gate")
class ExpertsConfig(QuantizationConfigMixin):
    """Marks a checkpoint whose keys are those of the model's `state_dict`. They say how each projection is stored."""

    def __init__(self, formats: Sequence[str] = (), quant_method: Any = "moe_gate") -> None:
        self.formats, self.quant_method = list(formats), quant_method


# transformers requires the name of the checkpoint's own class, and then takes over our loading attributes.
class Mxfp4Config(transformers.Mxfp4Config):
    """As `from_pretrained`'s `quantization_config`, it keeps gpt-oss's experts in MXFP4 and patches the model."""

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = "moe_gate_mxfp4"  # type: ignore[assignment]

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "dequantize": False}


@register_quantizer("moe_gate")
class ExpertsQuantizer(HfQuantizer):
    """The experts' parameters get the checkpoint's names and shapes, so it loads with no conversion."""

    is_trainable = True  # type: ignore[assignment]

    def is_serializable(self) -> bool:
        return True

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        """A family's converter for `gate_up_proj` would also match `gate_up_proj_fp8`."""
        return [each for each in weight_conversions if not isinstance(each, WeightConverter)]

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        base = f"{model.base_model_prefix}."  # Either the checkpoint or the model may have no head.
        saved = {key.removeprefix(base): each for key, each in _headers(kwargs.get("checkpoint_files") or ()).items()}
        for name, experts in _experts_in(model).items():
            prefix = f"{name.removeprefix(base)}."
            packings = {each: packing for each in PROJECTIONS if (packing := saved_packing(saved, prefix + each))}
            if packings:
                _make_room(model, name, packings)
            for key, parameter in experts.named_parameters(recurse=False):
                # transformers would only log a missing tensor, and some of its releases ignore a quantised one's shape.
                shape, dtype = saved.get(prefix + key, (None, None))
                if shape != list(parameter.shape):
                    found = "is not in the checkpoint" if shape is None else f"has shape {shape} in the checkpoint"
                    raise ValueError(f"{name}.{key} {found}, but the experts need it as {list(parameter.shape)}")
                if dtype == "F32" and key.removesuffix("_bias") in packings:
                    parameter.data = parameter.data.float()

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        ranks = getattr(model.config, "distributed_config", None)
        if (getattr(ranks, "ep_size", None) or 1) > 1 or getattr(ranks, "enable_expert_parallel", False):
            raise ValueError(
                "transformers' expert parallelism does not know the names of these quantised weights, and so cannot "
                "divide them: load the model without it"
            )
        self.remove_quantization_config(model)


@register_quantizer("moe_gate_mxfp4")
class Mxfp4Quantizer(ExpertsQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            raise ValueError(
                "this checkpoint is not in MXFP4: load it without quantization_config, and call "
                "moe_gate.quantize_experts(model, 'mxfp4')"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        make_room_for_mxfp4(model)
        super()._process_model_before_weight_loading(model, **kwargs)

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        super().postprocess_model(model)
        patch(model, experts=True)


def make_room_for_mxfp4(model: nn.Module) -> None:
    """Gives gpt-oss's experts on the meta device the parameters of the published checkpoints."""
    found = {name: each for name, each in _experts_in(model).items() if type(each).__name__ == "GptOssExperts"}
    if not found:
        raise ValueError(f"MXFP4 checkpoints are served for gpt-oss, and this is a {type(model).__name__}")
    for name, experts in found.items():
        _make_room(model, name, _GPT_OSS)
        for bias in experts.gate_up_proj_bias, experts.down_proj_bias:
            bias.data = bias.data.to(torch.float32)


def _make_room(model: nn.Module, name: str, packings: dict[str, Packing]) -> None:
    experts, block = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    try:
        for module in (experts, block) if type(block).__name__ == "Llama4TextMoe" else (experts,):
            if not isinstance(module, QuantizableExperts):
                swap(module, quantizable_mixin(module))
    except Unsupported as reason:
        raise ValueError(f"cannot keep {name} quantised: {reason}") from None
    # transformers cannot draw quantised weights. Qwen3-Omni draws them from the block.
    for module in (experts, block) if type(block).__name__.startswith("Qwen3Omni") else (experts,):
        vars(module)["_is_hf_initialized"] = True
    for projection, packing in packings.items():
        setattr(experts, projection, packing.empty(experts.projection_shape(projection), "meta"))  # type: ignore[operator]


def _experts_in(model: nn.Module) -> dict[str, Any]:
    modules = dict(model.named_modules())
    return {
        name: each
        for name, each in modules.items()
        if isinstance(each, QuantizableExperts) or is_experts(each, name, modules[name.rpartition(".")[0]])
    }


def _headers(files: Sequence[str]) -> dict[str, tuple[list[int], str]]:
    """The shape and the dtype of each tensor of a checkpoint."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError("quantised experts need a checkpoint in safetensors files")
    headers: dict[str, tuple[list[int], str]] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
            headers |= {key: (each.get_shape(), each.get_dtype()) for key, each in slices.items()}
    return headers


def _refuse_unmarked(stock: Callable[..., Any], model: Any, loading_info: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With a configuration that has no mark, transformers would only log the keys and draw the experts at random."""
    for key in loading_info.missing_keys:
        if key.endswith(PROJECTIONS) and saved_packing(loading_info.unexpected_keys, key):
            raise ValueError(
                f"{key} is quantised in the checkpoint, but not in the configuration: leave out `config=`, or if "
                'config.json was overwritten, add "quantization_config": {"quant_method": "moe_gate"} to it'
            )
    return stock(model, loading_info, *args, **kwargs)


def _save_pretrained(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Saves a model with a copy of its configuration that has the mark if its experts are quantised, and only then."""
    quantized, mark = quantized_experts(model), getattr(model.config, "quantization_config", None)
    is_marked = isinstance(mark, dict) and mark.get("quant_method") == "moe_gate"  # `from_config` leaves it there.
    if not (quantized or is_marked) or getattr(model, "_hf_peft_config_loaded", False):  # An adapter is saved alone.
        return stock(model, *args, **kwargs)
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "another library has quantised other layers of this model, and a checkpoint can name only one method. "
            "Save the model before quantize_experts, or save its state_dict"
        )
    own, marked = model.config, copy.copy(model.config)
    if not quantized:
        del marked.quantization_config
    elif all(map(_is_as_published, _experts_in(model).values())):
        marked.quantization_config = transformers.Mxfp4Config(list(_LEFT_IN_FLOATS))
    else:
        formats = {packing.format for each in quantized for packing in each.packings.values()}
        marked.quantization_config = ExpertsConfig(sorted(formats))
        # Without moe_gate, transformers would skip the unknown method and draw the experts at random. This it refuses.
        marked.experts_implementation = "moe_gate"
        kwargs["save_original_format"] = False  # The family's own layout has no place for the bytes.
    model.config = marked
    try:
        return stock(model, *args, **kwargs)
    finally:
        model.config = own


def _is_as_published(experts: nn.Module) -> bool:
    return type(experts).__name__ == "GptOssExperts" and vars(experts).get("packings") == _GPT_OSS


wrap_method(PreTrainedModel, "save_pretrained", _save_pretrained)
if hasattr(PreTrainedModel, "_adjust_missing_and_unexpected_keys"):
    wrap_method(PreTrainedModel, "_adjust_missing_and_unexpected_keys", _refuse_unmarked)
