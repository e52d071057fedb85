"""`dispatch` and `combine`."""

from moe_gate.ops.permute.verbs import DispatchPlan, combine, dispatch

__all__ = ["DispatchPlan", "combine", "dispatch"]
