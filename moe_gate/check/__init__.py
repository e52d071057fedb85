"""`moe-gate check`: every kernel against the reference in float64, on the user's own card.

A new row is a comparison, which is a function from a `Target` to its `Gap`s, and a `Case` that lists it.
"""

import torch

from moe_gate import jit
from moe_gate.check import attention, experts, permute, route_blocks, router
from moe_gate.check.case import Case, Outcome, Target
from moe_gate.check.runner import build, run
from moe_gate.presets import Preset


def cases(
    gates: dict[str, Preset], dtype: torch.dtype, arch: str, weight_dtype: torch.dtype | None = None
) -> list[Case]:
    """The rows of the table, those of kernels that `arch` does not get included. It needs no GPU."""
    rows = [case for name, gate in gates.items() for case in router.cases(name, gate, dtype, arch, weight_dtype)]
    rows += permute.cases(arch)
    return rows + [case for kernels in (experts, attention, route_blocks) for case in kernels.cases(dtype, arch)]


def builds(rows: list[Case]) -> list[jit.Build]:
    return list(dict.fromkeys(each for case in rows for each in case.builds))
