"""What the commands share: the device, and a progress bar."""

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from moe_gate import cuda


def find_device(*, cpu: bool = False) -> torch.device:
    if cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({cuda.device_arch(device)})"
    return "CPU: PyTorch sees no GPU" if torch.version.cuda else "CPU: this PyTorch was built without CUDA"


def progress_bar(*, auto_refresh: bool = True) -> Progress:
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(
        *columns, console=console, auto_refresh=auto_refresh, transient=True, disable=not console.is_terminal
    )
