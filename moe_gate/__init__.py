"""Mixture-of-experts layers, with a router that fuses its GEMM, top-K and softmax."""

from moe_gate import stored
from moe_gate.cuda.router import share_workspaces
from moe_gate.hf import PatchReport, patch, quantize_experts
from moe_gate.low_rank import LowRank
from moe_gate.nn import (
    ExpertChoiceGate,
    GradScaler,
    KeyValueCache,
    LoadStats,
    MixtureOfAttention,
    MixtureOfBlockAttention,
    MoE,
    Recording,
    RoutedAttention,
    SwiGLUExperts,
    TopKGate,
    add_auxiliary_losses,
    auxiliary_losses,
    clip_grad_norm_,
    expert_load,
    global_balance_loss,
    limit_capacity,
    load_stats,
    plot_load,
    record,
    replay,
    selective_checkpoint_contexts,
    sequence_balance_loss,
    set_auxiliary_loss_scale,
    update_selection_bias,
)
from moe_gate.ops import (
    Activation,
    DispatchPlan,
    apply_experts,
    attend,
    combine,
    dispatch,
    grouped_linear,
    route,
    route_blocks,
    select,
    swiglu_experts,
)
from moe_gate.prebuilding import prebuild
from moe_gate.presets import PRESETS, Preset
from moe_gate.quantized import QuantizedWeight
from moe_gate.routing import Routing
from moe_gate.rule import Rule

__all__ = [
    "PRESETS",
    "Activation",
    "DispatchPlan",
    "ExpertChoiceGate",
    "GradScaler",
    "KeyValueCache",
    "LoadStats",
    "LowRank",
    "MixtureOfAttention",
    "MixtureOfBlockAttention",
    "MoE",
    "PatchReport",
    "Preset",
    "QuantizedWeight",
    "Recording",
    "RoutedAttention",
    "Routing",
    "Rule",
    "SwiGLUExperts",
    "TopKGate",
    "add_auxiliary_losses",
    "apply_experts",
    "attend",
    "auxiliary_losses",
    "clip_grad_norm_",
    "combine",
    "dispatch",
    "expert_load",
    "global_balance_loss",
    "grouped_linear",
    "limit_capacity",
    "load_stats",
    "patch",
    "plot_load",
    "prebuild",
    "quantize_experts",
    "record",
    "replay",
    "route",
    "route_blocks",
    "select",
    "selective_checkpoint_contexts",
    "sequence_balance_loss",
    "set_auxiliary_loss_scale",
    "share_workspaces",
    "swiglu_experts",
    "update_selection_bias",
]

stored.register_moved_names()
