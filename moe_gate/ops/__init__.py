"""The verbs: argument checks, choice of backend, autograd and `torch.library` registration."""

from moe_gate.ops.verbs import route, select

__all__ = ["route", "select"]
