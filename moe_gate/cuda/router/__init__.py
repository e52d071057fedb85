"""The host side of `kernels/router/`: problem -> config (`schedule`), config -> C++ (`source`), and the launches."""

from moe_gate.cuda.router.backward import backward
from moe_gate.cuda.router.call import Call, Outputs, allocate_extras, operand_dtype
from moe_gate.cuda.router.forward import Forward, force_schedule, forward_for
from moe_gate.cuda.router.sharing import share_workspaces
from moe_gate.cuda.router.source import builds
from moe_gate.cuda.router.support import describe, obstacle
