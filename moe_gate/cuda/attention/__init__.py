"""The host side of `kernels/attention/`."""

from moe_gate.cuda.attention import backward, blocks, forward, heads, route
from moe_gate.cuda.attention.support import MAX_HEAD_DIM, block_builds, builds, limit_obstacle, obstacle
