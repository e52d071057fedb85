"""The host side of `kernels/attention/`."""

from moe_gate.cuda.attention import backward, forward, heads
from moe_gate.cuda.attention.schedule import SCHEDULERS, force_attention_schedule
from moe_gate.cuda.attention.support import MAX_HEAD_DIM, builds, obstacle

__all__ = [
    "MAX_HEAD_DIM",
    "SCHEDULERS",
    "backward",
    "builds",
    "force_attention_schedule",
    "forward",
    "heads",
    "obstacle",
]
