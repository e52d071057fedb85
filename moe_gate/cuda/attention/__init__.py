"""The host side of `kernels/attention/`."""

from moe_gate.cuda.attention import forward, heads
from moe_gate.cuda.attention.forward import MAX_HEAD_DIM, builds, obstacle
from moe_gate.cuda.attention.schedule import SCHEDULERS, force_attention_schedule

__all__ = ["MAX_HEAD_DIM", "SCHEDULERS", "builds", "force_attention_schedule", "forward", "heads", "obstacle"]
