"""`attend`, `route_blocks`, and the steps around them in expert attention."""

from moe_gate.ops.attention.route import route_blocks
from moe_gate.ops.attention.verbs import attend
