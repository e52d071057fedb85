"""Tiny models with random weights, written out as their families' published checkpoints are."""

import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from moe_gate import QuantizedWeight

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, HEADS, HEAD, LAYERS = 128, 384, 256, 16, 4, 2, 128, 2

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_experts_per_tok": TOP_K,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
FAMILIES = {
    "qwen3": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": HEAD,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts": EXPERTS,
        "norm_topk_prob": True,
    },
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "moe_intermediate_size": INTERMEDIATE,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
        "num_nextn_predict_layers": 0,
        "q_lora_rank": None,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": HEAD // 2,
        "qk_rope_head_dim": HEAD // 2,
        "v_head_dim": HEAD,
    },
    "gpt-oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "head_dim": HEAD,
        "num_local_experts": EXPERTS,
        "sliding_window": 128,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
    },
    "mixtral": {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "head_dim": HEAD,
        "num_local_experts": EXPERTS,
    },
}


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*\.gate$"],
    }


def int4(**changes):
    codes = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    return compressed("pack-quantized", codes | changes)


_PLAIN = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "o", "kv_b")] + ["self_attn.kv_a_proj_with_mqa"]
_PLAIN += ["mlp.gate", *(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down"))]
QUANTIZATION = {
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.{name}" for layer in range(LAYERS) for name in _PLAIN],
    },
    "compressed-fp8": compressed(
        "float-quantized",
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
        {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "mxfp4": {"quant_method": "mxfp4"},
    "int4": int4(),
}
QUANTIZATION["v4-mxfp4"] = QUANTIZATION["fp8"] | {"store_dtype": "mxfp4"}  # It gets the method that DeepSeek-V4 gets.
_SUFFIXES = {
    "fp8": ("weight", "weight_scale_inv"),
    "compressed-fp8": ("weight", "weight_scale"),
    "v4-mxfp4": ("weight", "weight_scale"),
    "int4": ("weight_packed", "weight_scale"),
}


def write(folder, family, format=None, *, expand=False, seed=0, **changes):
    """With `expand`, the quantised experts are written in bfloat16. `changes` are to the configuration."""
    config = COMMON | FAMILIES[family]
    if format and not expand:
        config["quantization_config"] = QUANTIZATION[format]
    config |= changes
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = Tensors(config, format, expand, seed)
    tensors.add_model(family)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


class Tensors(dict):
    """The experts give most of each layer's output, so that a fault in them shows in the model's."""

    def __init__(self, config, format, expand, seed):
        self.config, self.format, self.expand, self.seed = config, format, expand, seed

    def random(self, name, *shape, deviation=None):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + self.seed)
        return (torch.randn(shape, generator=generator) * (deviation or shape[-1] ** -0.5)).bfloat16()

    def add(self, name, *shape, deviation=None):
        self[name] = self.random(name, *shape, deviation=deviation)

    def add_model(self, family):
        self.add("model.embed_tokens.weight", VOCABULARY, HIDDEN, deviation=0.3)
        self.add("lm_head.weight", VOCABULARY, HIDDEN)
        self["model.norm.weight"] = torch.ones(HIDDEN)
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            self[f"{layer}.input_layernorm.weight"] = torch.ones(HIDDEN)
            self[f"{layer}.post_attention_layernorm.weight"] = torch.ones(HIDDEN)
            self.add_attention(family, f"{layer}.self_attn")
            if family == "gpt-oss":
                self.add_gpt_oss_block(f"{layer}.mlp")
            elif family == "mixtral":
                self.add_block(f"{layer}.block_sparse_moe", ("w1", "w3", "w2"))
            else:
                self.add_block(f"{layer}.mlp", ("gate_proj", "up_proj", "down_proj"))

    def add_attention(self, family, at):
        width = HEADS * HEAD
        shapes = {"q_proj": (width, HIDDEN), "o_proj": (HIDDEN, width)}
        if family == "deepseek":
            shapes |= {"kv_a_proj_with_mqa": (128 + HEAD // 2, HIDDEN), "kv_b_proj": (width * 3 // 2, 128)}
            self[f"{at}.kv_a_layernorm.weight"] = torch.ones(128)
        else:
            shapes |= {"k_proj": (width, HIDDEN), "v_proj": (width, HIDDEN)}
        for name, shape in shapes.items():
            self.add(f"{at}.{name}.weight", *shape, deviation=0.02)
            if family == "gpt-oss":
                self.add(f"{at}.{name}.bias", shape[0])
        if family == "gpt-oss":
            self.add(f"{at}.sinks", HEADS)
        if family == "qwen3":
            self[f"{at}.q_norm.weight"] = self[f"{at}.k_norm.weight"] = torch.ones(HEAD)

    def add_block(self, at, names):
        inner = self.config.get("moe_intermediate_size", INTERMEDIATE)
        self.add(f"{at}.gate.weight", EXPERTS, HIDDEN)
        if self.config.get("topk_method") == "noaux_tc":
            self[f"{at}.gate.e_score_correction_bias"] = self.random(at, EXPERTS, deviation=0.1).float()
        for name, shape in zip(names, [(inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)], strict=True):
            if self.config.get("n_shared_experts"):
                self.add(f"{at}.shared_experts.{name}.weight", *shape)
            weight = self.experts(f"{at}.{name}", *shape)
            for expert in range(EXPERTS):
                stem = f"{at}.experts.{expert}.{name}"
                if isinstance(weight, QuantizedWeight):
                    data, scales = _SUFFIXES[self.format]
                    self[f"{stem}.{data}"], self[f"{stem}.{scales}"] = weight.data[expert], weight.scales[expert]
                    if self.format == "int4":
                        self[f"{stem}.weight_shape"] = torch.tensor(shape)
                else:
                    self[f"{stem}.weight"] = weight[expert]

    def add_gpt_oss_block(self, at):
        inner = self.config["intermediate_size"]
        self.add(f"{at}.router.weight", EXPERTS, HIDDEN)
        self.add(f"{at}.router.bias", EXPERTS)
        for name, shape in {"gate_up_proj": (2 * inner, HIDDEN), "down_proj": (HIDDEN, inner)}.items():
            stem = f"{at}.experts.{name}"
            self.add(f"{stem}_bias", EXPERTS, shape[0], deviation=0.5)
            weight = self.experts(stem, *shape, gain=3 if name == "gate_up_proj" else 0.25)  # Some reach the clamp.
            if isinstance(weight, QuantizedWeight):
                self[f"{stem}_blocks"] = weight.data.unflatten(-1, (-1, 16))
                self[f"{stem}_scales"] = weight.scales.view(torch.uint8)
            else:
                self[stem] = weight.mT

    def experts(self, name, outputs, inputs, gain=1):
        """Each block of 128 rows has a size of its own, so that a scale in the wrong place shows."""
        sizes = self.random(f"{name} sizes", EXPERTS, -(-outputs // 128), 1, deviation=0.3).exp()
        weight = self.random(name, EXPERTS, outputs, inputs) * sizes.repeat_interleave(128, 1)[:, :outputs] * gain
        if self.format is None:
            return weight
        weight = QuantizedWeight.quantize(weight, self.format.rpartition("-")[2])
        return weight.dequantize() if self.expand else weight
