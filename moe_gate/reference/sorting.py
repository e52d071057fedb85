"""A stable sort that ONNX export can translate, and the order of every selection."""

import torch
from torch import Tensor

from moe_gate.operators import is_exporting_onnx


def stable_argsort(keys: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """The order of `keys`, in which equal ones keep their places."""
    if is_exporting_onnx():  # The exporter knows only the plain sort. It becomes ONNX's TopK, which is stable.
        return keys.sort(dim=dim, descending=descending).indices
    return keys.sort(dim=dim, descending=descending, stable=True).indices


def best(keys: Tensor, count: int) -> Tensor:
    """The first `count` places of a stable descending sort in which NaN ranks first and -0.0 ties with 0.0."""
    # Devices and compilers differ on where NaN and -0.0 belong, so the sort sees neither. NaN takes infinity's place,
    # and infinity that of the largest float64, which is above every float32.
    keys = keys if keys.device.type == "mps" else keys.double()  # MPS has no float64.
    ranks = torch.where(keys.isnan(), torch.inf, keys.clamp(max=torch.finfo(keys.dtype).max)).masked_fill(keys == 0, 0)
    return stable_argsort(ranks, descending=True)[..., :count]
