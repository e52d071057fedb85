"""What runs between `dispatch` and `combine`."""

from moe_gate.ops.experts.verbs import swiglu_experts

__all__ = ["swiglu_experts"]
