"""Every kind of kernel that the routing tests may build. Each costs a compile, so they are few and can be built ahead.

The hidden size, the token count, `renormalize`, `scale`, the mask, replay, the statistics, the returned logits and the
dtype of the ids are all settled at run time. Above 128 experts, a linear bias or `round_logits` costs one more build.
"""

from typing import NamedTuple

import torch

from moe_gate.rule import Rule


class Variant(NamedTuple):
    rule: Rule
    dtype: torch.dtype = torch.bfloat16
    """Of the GEMM's operands (float32 where they differ), or of the logits given to `select`."""
    selection_bias: bool = False

    @property
    def key(self):
        """What the compiled code depends on."""
        rule = self.rule
        groups = (rule.num_groups, rule.top_groups, rule.group_top) if rule.grouped else None
        return self.dtype, rule.experts, rule.top_k, rule.score, groups, self.selection_bias, rule.softcap is not None


_DEEPSEEK_V3 = Rule(256, 8, "sigmoid", scale=2.5, num_groups=8, top_groups=4)

VARIANTS: dict[str, Variant] = {
    # Published models.
    "mixtral": Variant(Rule(8, 2)),
    "olmoe": Variant(Rule(64, 8, renormalize=False)),
    "qwen3": Variant(Rule(128, 8)),
    "gpt_oss": Variant(Rule(128, 4)),
    "deepseek_v3": Variant(_DEEPSEEK_V3, selection_bias=True),
    "kimi_k2": Variant(Rule(384, 8, "sigmoid", scale=2.827), selection_bias=True),
    "qwen3_next": Variant(Rule(512, 10)),
    "nemotron_3": Variant(Rule(512, 22, "sigmoid", scale=5.0), selection_bias=True),
    # Plain softmax, from the smallest shape to the largest.
    "1_of_1": Variant(Rule(1, 1)),
    "1_of_2": Variant(Rule(2, 1)),
    "3_of_3": Variant(Rule(3, 3)),
    "2_of_4": Variant(Rule(4, 2)),
    "3_of_4": Variant(Rule(4, 3)),
    "3_of_8": Variant(Rule(8, 3)),
    "8_of_60": Variant(Rule(60, 8)),
    "8_of_384": Variant(Rule(384, 8)),
    "16_of_896": Variant(Rule(896, 16)),
    "32_of_1024": Variant(Rule(1024, 32)),
    "8_of_4096": Variant(Rule(4096, 8)),  # Past the fused kernels: every schedule falls to the select kernel.
    # The rest of the rule.
    "sigmoid": Variant(Rule(8, 2, "sigmoid")),
    "sqrt_softplus": Variant(Rule(256, 6, "sqrt_softplus", scale=1.5), selection_bias=True),
    "softcap": Variant(Rule(48, 4, softcap=5.0)),
    "capped_601": Variant(Rule(601, 7, "sigmoid", renormalize=False, softcap=5.0)),
    "biased_96": Variant(Rule(96, 32), selection_bias=True),
    "biased_257": Variant(Rule(257, 5), selection_bias=True),
    "two_groups": Variant(Rule(8, 2, "sigmoid", num_groups=2), selection_bias=True),
    "groups_of_20": Variant(Rule(160, 6, renormalize=False, scale=16.0, num_groups=8, top_groups=3, group_top=1)),
    "groups_of_96": Variant(Rule(768, 8, "sigmoid", num_groups=8, top_groups=3, group_top=4)),
    # Other operands.
    "fp16": Variant(Rule(64, 6), torch.float16),
    "float32": Variant(Rule(128, 8), torch.float32),
    "float32_mixtral": Variant(Rule(8, 2), torch.float32),
    "float32_biased_257": Variant(Rule(257, 5), torch.float32, selection_bias=True),
    "float32_deepseek_v3": Variant(_DEEPSEEK_V3, torch.float32, selection_bias=True),
}
