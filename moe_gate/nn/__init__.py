"""Gates, the MoE layer, expert attention, and what it takes to train, balance and watch them."""

from moe_gate.nn.attention.blocks import MixtureOfBlockAttention
from moe_gate.nn.attention.cache import KeyValueCache
from moe_gate.nn.attention.mixture import MixtureOfAttention
from moe_gate.nn.attention.routed import RoutedAttention
from moe_gate.nn.gates.capacity import limit_capacity
from moe_gate.nn.gates.expert_choice import ExpertChoiceGate
from moe_gate.nn.gates.losses import global_balance_loss, sequence_balance_loss
from moe_gate.nn.gates.top_k import TopKGate
from moe_gate.nn.moe.experts import SwiGLUExperts
from moe_gate.nn.moe.layer import MoE
from moe_gate.nn.parallel.checkpointing import selective_checkpoint_contexts
from moe_gate.nn.parallel.gradients import GradScaler, clip_grad_norm_
from moe_gate.nn.training.auxiliary import add_auxiliary_losses, auxiliary_losses, set_auxiliary_loss_scale
from moe_gate.nn.training.balancing import expert_load, update_selection_bias
from moe_gate.nn.training.monitoring import LoadStats, load_stats, plot_load
from moe_gate.nn.training.recording import Recording, record, replay
