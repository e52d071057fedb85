"""Where a whole CTA can route one token, in the decode and tiled kernels: see kernels/router/team.cuh."""

from moe_gate.cuda.router.call import Call
from moe_gate.rule import Rule


def may_serve(rule: Rule) -> bool:
    """Whether a schedule may ask for teams. On a row of 256 experts or fewer, a lone warp is as fast."""
    return _takes(rule) and (rule.renormalize or rule.score != "softmax")


def is_built(call: Call) -> bool:
    """Where it is not, and in training, the kernels give each token a warp instead. The results have the same bits."""
    return _takes(call.rule) and not call.histogram and not (call.rule.score == "softmax" and call.selection_bias)


def _takes(rule: Rule) -> bool:
    return rule.experts > 256 and not rule.grouped
