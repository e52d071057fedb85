"""A model of transformers from its configuration alone."""

import re
from typing import Any

import torch
from torch import nn

from moe_gate.hf.patching import check_transformers
from moe_gate.hf.quantizing import quantize_experts
from moe_gate.ops.checks import FLOATS


def empty_model(name_or_folder: str, dtype: torch.dtype | None) -> nn.Module:
    """On the meta device, with the dtypes that `from_pretrained` would give it. No code from the hub is run."""
    check_transformers()
    import transformers

    settings, _ = transformers.PreTrainedConfig.get_config_dict(name_or_folder)
    named = [getattr(transformers, name) for name in settings.get("architectures") or () if hasattr(transformers, name)]
    if not settings or settings.get("model_type") in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.from_pretrained(name_or_folder, trust_remote_code=False)
    elif named:  # Kimi K2 has a model type of its own, and the architecture of DeepSeek-V3.
        config = named[0].config_class.from_dict(settings)
    else:
        raise ValueError(
            f"transformers {transformers.__version__} has no class for {name_or_folder}, and patch serves only its "
            "own classes: upgrade transformers, or describe the gate with --preset or by its sizes"
        )
    dtype = dtype or config.dtype or config.get_text_config().dtype
    if dtype is None:
        raise ValueError(f"the configuration of {name_or_folder} names no dtype: give one with --dtype")
    make = named[0]._from_config if named else transformers.AutoModel.from_config
    try:
        with torch.device("meta"):
            model = make(config, dtype=dtype)
        _quantize_as_configured(model, dtype)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"transformers cannot make a model of {name_or_folder}'s configuration: {error!r}") from error

    # Some families keep their routers in float32, and only `from_pretrained` sees to that.
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.dtype in FLOATS and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    return model


def _quantize_as_configured(model: Any, dtype: torch.dtype) -> None:
    """Gives the model the modules that a quantised checkpoint gets on a GPU."""
    from transformers.quantizers import AutoHfQuantizer

    from moe_gate.hf.quantizer import make_room_for_mxfp4

    configs = model.config, model.config.get_text_config()
    settings: Any = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), {})
    if settings.get("quant_method") == "fp8":
        quantizer: Any = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.preprocess_model(model, dtype=dtype)
    elif settings.get("quant_method") == "mxfp4":
        make_room_for_mxfp4(model)
    elif settings.get("quant_method") == "moe_gate" and settings.get("formats"):
        quantize_experts(model, settings["formats"][0])
