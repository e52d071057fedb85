"""The routers of well-known models."""

from dataclasses import dataclass

from moe_gate.rule import Rule
from moe_gate.settings import check_flag, check_integer, check_type, store_plain


@dataclass(frozen=True)
class Preset:
    """The shape and the rule of one model's router, and which of the two biases it has."""

    hidden_size: int
    rule: Rule
    bias: bool = False
    selection_bias: bool = False

    def __post_init__(self) -> None:
        check_type("rule", self.rule, Rule, "a Rule")
        store_plain(
            self,
            hidden_size=check_integer("hidden_size", self.hidden_size, 1),
            bias=check_flag("bias", self.bias),
            selection_bias=check_flag("selection_bias", self.selection_bias),
        )


PRESETS: dict[str, Preset] = {
    "mixtral": Preset(4096, Rule(8, 2)),
    "olmoe": Preset(2048, Rule(64, 8, renormalize=False)),
    "qwen3": Preset(2048, Rule(128, 8)),
    "gpt-oss": Preset(2880, Rule(128, 4), bias=True),
    "deepseek-v3": Preset(7168, Rule(256, 8, "sigmoid", scale=2.5, num_groups=8, top_groups=4), selection_bias=True),
    "kimi-k2": Preset(7168, Rule(384, 8, "sigmoid", scale=2.827), selection_bias=True),
    "qwen3-next": Preset(2048, Rule(512, 10)),
    "qwen3.5": Preset(2048, Rule(256, 8)),
    "glm-5": Preset(6144, Rule(256, 8, "sigmoid", scale=2.5), selection_bias=True),
    "deepseek-v4": Preset(4096, Rule(256, 6, "sqrt_softplus", scale=1.5), selection_bias=True),
    "nemotron-3": Preset(4096, Rule(512, 22, "sigmoid", scale=5.0), selection_bias=True),
    "kimi-k3": Preset(7168, Rule(896, 16, "sigmoid"), selection_bias=True),
}
