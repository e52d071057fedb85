"""Inputs on which a router has one right answer, so that every token's ids can be compared with no tolerance.

Operands lie on a grid that makes the float32 GEMM exact in any order. Tokens whose choice hangs on the last bits of a
score are left out. Exact ties stay in.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gate.check.case import Target
from moe_gate.presets import Preset
from moe_gate.reference.router.scores import scores
from moe_gate.rule import Rule

_CANDIDATES = 2048


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    logits: Tensor
    """float64, and exact in float32. Rounded if the rule says so, and not yet capped."""
    options: dict[str, Any]
    """The keywords of `route` and `select`."""


def draw(
    target: Target, gate: Preset, tokens: int, *, integers: bool = False, masked: bool = False, wide: bool = False
) -> Inputs:
    """Logits of a few units, which with `integers` tie everywhere. Masked tokens hold NaN. `wide`: a float32 weight."""
    rule, hidden = gate.rule, gate.hidden_size

    def on_grid(step: float, spread: float, *shape: int) -> Tensor:
        return (torch.randn(shape) * spread).round().clamp(-127, 127).mul(step).to(target.device, target.dtype)

    step, spread = (1, 1) if integers else (1 / 32, 32)
    x, bias = on_grid(step, spread, _CANDIDATES, hidden), on_grid(step, spread / 2, rule.experts) if gate.bias else None
    if integers:
        weight = on_grid(1, 1, rule.experts, hidden) * (torch.rand(rule.experts, hidden) < 3 / hidden).to(x.device)
    else:
        weight = on_grid(2.0 ** -round(math.log2(12 * hidden**0.5)), 16, rule.experts, hidden)
    weight = weight.float() if wide else weight
    if wide and integers and hidden > 1:  # Two columns of 20 bits, which cancel only if every bit of both is used.
        x[:, 0] = x[:, 1] = x[:, 0].sign()
        large = torch.randint(2**19, 2**20, (rule.experts, 1)).to(weight)
        weight[:, :2] += torch.cat([large, -large], 1)
    # Not a round step, so that keys tie only where both the logit and the bias do.
    selection_bias = 0.0137 * on_grid(step, spread, rule.experts).float() if gate.selection_bias else None

    z = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    z = z.to(target.dtype).double() if rule.round_logits else z
    (clear,) = _has_one_answer(z, rule, selection_bias).nonzero(as_tuple=True)
    if not len(clear):
        raise ValueError("under this rule no token has a clear order of experts, so none can be compared")
    chosen = clear[torch.randint(len(clear), (tokens,)).to(x.device)]
    x, mask = x[chosen], None
    if masked:
        mask = torch.arange(tokens, device=x.device) % 5 != 3
        x = x.masked_fill_(~mask[:, None], torch.nan)
    options = dataclasses.asdict(rule) | {"selection_bias": selection_bias, "mask": mask}
    del options["experts"]
    return Inputs(x, weight, bias, z[chosen], options)


def cap_error(rule: Rule) -> float:
    """How far a float32 softcap may put a logit from the exact one."""
    return 2**-20 * (rule.softcap or 0)


def _has_one_answer(z: Tensor, rule: Rule, selection_bias: Tensor | None) -> Tensor:
    """`[tokens]`: whether float32 must choose the same experts as float64, in the same order."""
    z = z if rule.softcap is None else rule.softcap * (z / rule.softcap).tanh()
    s = scores(z, rule.score)
    biased = s if selection_bias is None else s + selection_bias
    slack = (s * (2e-5 + 2 * cap_error(rule)) + 2**-22 * biased.abs()).amax(-1, keepdim=True)
    keys, key_slack = (z, cap_error(rule)) if selection_bias is None else (biased, slack)
    if not rule.grouped:
        return _is_clear(keys[..., None], rule.top_k, key_slack)

    best = biased.unflatten(-1, (rule.num_groups, rule.group_size)).topk(rule.group_top).values
    losers = best.sum(-1).argsort(dim=-1, descending=True, stable=True)[:, rule.top_groups :]
    left_out = torch.zeros_like(best[..., 0], dtype=torch.bool).scatter(1, losers, True)
    keys = keys.masked_fill(left_out.repeat_interleave(rule.group_size, 1), -torch.inf)
    return _is_clear(best, rule.top_groups, rule.group_top * slack) & _is_clear(keys[..., None], rule.top_k, key_slack)


def _is_clear(terms: Tensor, count: int, slack: Tensor | float) -> Tensor:
    """Of keys that are sums of `[tokens, keys, terms]`: whether each of the best `count` is either well above the next,
    or made of the same terms."""
    keys, order = terms.sum(-1).sort(dim=-1, descending=True, stable=True)
    same = (terms.take_along_dim(order[..., None], 1).diff(dim=1) == 0).all(-1)
    matters = keys[:, :-1] >= keys[:, count - 1 : count]
    return ~(matters & ~same & (-keys.diff() <= 2 * slack)).any(-1)
