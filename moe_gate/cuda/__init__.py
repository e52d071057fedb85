"""The kernels' host side: problem -> config (`schedule`), config -> C++ text (`source`), allocate and launch."""

from moe_gate.cuda.backward import backward
from moe_gate.cuda.call import Call, Outputs, allocate_extras, operand_dtype
from moe_gate.cuda.forward import Forward, force_schedule
from moe_gate.cuda.source import builds
from moe_gate.cuda.support import describe, device_arch, obstacle

__all__ = [
    "Call",
    "Forward",
    "Outputs",
    "allocate_extras",
    "backward",
    "builds",
    "describe",
    "device_arch",
    "force_schedule",
    "obstacle",
    "operand_dtype",
]
