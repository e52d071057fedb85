"""Checks of the modules' settings. Each error names the argument, its value and what is allowed."""

from typing import Any

import torch
import torch.distributed as dist

from moe_gate.ops.checks import FLOATS
from moe_gate.settings import check_choice, named


def check_placement(device: Any, dtype: Any) -> None:
    """A module's `device=` and `dtype=`."""
    if dtype is not None:
        check_choice("dtype", dtype, FLOATS)
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:  # It varies with the device.
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{named('device', device)} must be a device of this machine: {reason}") from error


def check_group(name: str, group: Any) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(f"{named(name, group)} must be a process group that this rank is in, or None")
