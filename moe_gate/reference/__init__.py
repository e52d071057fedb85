"""The verbs in plain PyTorch: the definition that the kernels are held to, and the path for CPU and MPS."""

from moe_gate.reference.router import linear, route, select
from moe_gate.reference.scores import log_scores

__all__ = ["linear", "log_scores", "route", "select"]
