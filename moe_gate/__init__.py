"""A fused mixture-of-experts router: GEMM, top-K and softmax in one kernel."""

from moe_gate.hf import PatchReport, patch
from moe_gate.nn import (
    ExpertChoiceGate,
    KeyValueCache,
    LoadStats,
    MixtureOfAttention,
    MoE,
    Recording,
    RoutedAttention,
    SwiGLUExperts,
    TopKGate,
    add_auxiliary_losses,
    auxiliary_losses,
    expert_load,
    global_balance_loss,
    limit_capacity,
    load_stats,
    plot_load,
    record,
    replay,
    sequence_balance_loss,
    set_auxiliary_loss_scale,
    update_selection_bias,
)
from moe_gate.ops import DispatchPlan, attend, combine, dispatch, route, select, swiglu_experts
from moe_gate.prebuilding import prebuild
from moe_gate.presets import PRESETS, Preset
from moe_gate.routing import Routing
from moe_gate.rule import Rule

__all__ = [
    "PRESETS",
    "DispatchPlan",
    "ExpertChoiceGate",
    "KeyValueCache",
    "LoadStats",
    "MixtureOfAttention",
    "MoE",
    "PatchReport",
    "Preset",
    "Recording",
    "RoutedAttention",
    "Routing",
    "Rule",
    "SwiGLUExperts",
    "TopKGate",
    "add_auxiliary_losses",
    "attend",
    "auxiliary_losses",
    "combine",
    "dispatch",
    "expert_load",
    "global_balance_loss",
    "limit_capacity",
    "load_stats",
    "patch",
    "plot_load",
    "prebuild",
    "record",
    "replay",
    "route",
    "select",
    "sequence_balance_loss",
    "set_auxiliary_loss_scale",
    "swiglu_experts",
    "update_selection_bias",
]
