"""The host side of `kernels/attention/blocks/`: attention over chosen blocks of keys."""

from moe_gate.cuda.attention.blocks import backward, forward
