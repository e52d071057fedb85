"""Our quantizer for transformers: it loads gpt-oss in MXFP4, and guards the saving of other quantised models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from moe_gate.hf.patching import patch
from moe_gate.hf.quantizing import quantizable_mixin
from moe_gate.hf.swap import Unsupported, swap
from moe_gate.nn.moe.packing import Packing

_METHOD = "moe_gate_mxfp4"
_LEFT_IN_FLOATS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
"""As gpt-oss's configuration names them."""


# transformers requires the name of the checkpoint's own class, and then takes over our loading attributes.
class Mxfp4Config(transformers.Mxfp4Config):
    """As `from_pretrained`'s `quantization_config`, it keeps gpt-oss's experts in MXFP4 and patches the model."""

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = _METHOD  # type: ignore[assignment]

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "dequantize": False}


class _Quantizer(HfQuantizer):
    """All but the quantised weights can be trained, with or without adapters."""

    is_trainable = is_qat_trainable = is_compileable = True  # type: ignore[assignment]

    def is_serializable(self) -> bool:
        return True


@register_quantizer(_METHOD)
class Mxfp4Quantizer(_Quantizer):
    """The experts' parameters get the checkpoint's names and shapes, so it loads and saves with no conversion."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            raise ValueError(
                "this checkpoint is not in MXFP4: load it without quantization_config, and call "
                "moe_gate.quantize_experts(model, 'mxfp4')"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.quantization_config.quant_method = QuantizationMethod.MXFP4  # As the model is to be saved.
        if files := [file for file in kwargs.get("checkpoint_files") or () if str(file).endswith(".safetensors")]:
            _check_checkpoint(make_room_for_mxfp4(model), files)
        else:
            raise ValueError("moe_gate.hf.Mxfp4Config needs a checkpoint in safetensors files")

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        patch(model, experts=True)


def make_room_for_mxfp4(model: nn.Module) -> dict[str, Tensor]:
    """Gives gpt-oss's experts on the meta device the parameters of an MXFP4 checkpoint, and returns those by name."""
    found: dict[str, Any] = {name: m for name, m in model.named_modules() if type(m).__name__ == "GptOssExperts"}
    if not found:
        raise ValueError(f"MXFP4 checkpoints are served for gpt-oss, and this is a {type(model).__name__}")
    for name, experts in found.items():
        try:
            mixin, settings = quantizable_mixin(experts)
        except Unsupported as reason:
            raise ValueError(f"cannot keep {name} in MXFP4: {reason}") from None
        swap(experts, mixin, **settings)
        experts._is_hf_initialized = True  # transformers cannot draw quantised weights.
        for projection in experts.projection_names():
            setattr(experts, projection, Packing("mxfp4", "e8m0").empty(experts.projection_shape(projection), "meta"))
            bias = getattr(experts, f"{projection}_bias")
            setattr(experts, f"{projection}_bias", nn.Parameter(bias.to(torch.float32)))
    return {key: each for name, experts in found.items() for key, each in experts.named_parameters(name)}


def _check_checkpoint(expected: Mapping[str, Tensor], files: Sequence[str]) -> None:
    """transformers would only log a missing tensor, and some of its releases ignore a quantised one's shape."""
    shapes: dict[str, list[int]] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            shapes |= {key.removeprefix("model."): tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
    for key, tensor in expected.items():
        if (shape := shapes.get(key.removeprefix("model."))) != list(tensor.shape):
            found = "is not in the checkpoint" if shape is None else f"has shape {shape} in the checkpoint"
            raise ValueError(f"{key} {found}, but MXFP4 experts need it with shape {list(tensor.shape)}")


class QuantizedInMemory(QuantizationConfigMixin):
    """Marks the configuration of a model after `quantize_experts`.

    It is written without a `quant_method`, which makes `from_pretrained` raise. With an unknown one it would go on,
    and draw the experts at random.
    """

    quant_method = "moe_gate"  # type: ignore[assignment]

    def __init__(self, format: str) -> None:
        self.moe_gate_experts = format


class _RefusesToSave(_Quantizer):
    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, Any]]:
        """`save_pretrained` calls this before it writes anything. With an adapter, it writes only that."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        raise ValueError(
            "from_pretrained could not load the experts that moe_gate.quantize_experts made. Save model.state_dict(), "
            "and load it into a model whose experts were quantised the same way"
        )


def mark_as_quantized(model: nn.Module, format: str, experts: Iterable[nn.Module]) -> None:
    """A whole gpt-oss in MXFP4 is then saved as the published one is. For any other model, `save_pretrained` raises.

    A model around `model` can still be saved, but its checkpoint refuses to load.
    """
    if not (owners := _configured(model)):
        raise ValueError(f"this {type(model).__name__} has no configuration to mark as quantised: pass the whole model")
    layers = sum(type(each).__name__ == "GptOssExperts" for each in experts)
    is_as_published = (
        format == "mxfp4" and layers > 0 and layers == owners[0].config.get_text_config().num_hidden_layers
    )
    mark = transformers.Mxfp4Config(list(_LEFT_IN_FLOATS)) if is_as_published else QuantizedInMemory(format)
    for owner in owners:
        owner.config.quantization_config = mark
        if isinstance(owner, transformers.PreTrainedModel):
            owner.hf_quantizer = (Mxfp4Quantizer if is_as_published else _RefusesToSave)(mark)  # type: ignore[assignment]


def allow_save_pretrained(model: nn.Module) -> None:
    """Removes our marks from a model whose experts were expanded, unless another library has quantised other layers."""
    owners = _configured(model)
    loaded = [each for each in owners if isinstance(vars(each).get("hf_quantizer"), Mxfp4Quantizer)]
    for owner in loaded:
        owner.hf_quantizer.remove_quantization_config(owner)
    if not any(vars(each).get("is_quantized") for each in owners):
        for owner in owners:
            vars(owner).pop("hf_quantizer", None)
            vars(owner.config).pop("quantization_config", None)


def _configured(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(vars(each).get("config"), transformers.PreTrainedConfig)]
