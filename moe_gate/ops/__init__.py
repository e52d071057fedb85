"""The verbs: argument checks, choice of backend, autograd and `torch.library` registration."""

from moe_gate.ops.attention import attend, route_blocks
from moe_gate.ops.experts import Activation, apply_experts, grouped_linear, swiglu_experts
from moe_gate.ops.permute import DispatchPlan, combine, dispatch
from moe_gate.ops.router import route, select
