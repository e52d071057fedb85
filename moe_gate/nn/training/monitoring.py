"""Summaries and pictures of the experts' load."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from moe_gate.settings import check_type

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_LABELS = 64


class LoadStats(NamedTuple):
    """How evenly the experts are used. Each field has one value per layer; with no tokens, the first two are 0."""

    max_over_mean: Tensor
    """The largest load over the mean: 1 at perfect balance."""
    entropy: Tensor
    """The entropy of the load over `log(experts)`: 1 at perfect balance, and 0 if one expert gets everything."""
    idle: Tensor
    """The number of experts that got no token."""


def load_stats(load: Tensor | Mapping[str, Tensor]) -> LoadStats:
    """Summarises `[..., experts]` counts, or counts by layer name. The results stay on the device."""
    if not isinstance(load, Tensor):
        layers = [load_stats(counts) for counts in _layers(load).values()]
        device = layers[0].idle.device
        return LoadStats(*(torch.stack([value.to(device) for value in field]) for field in zip(*layers, strict=True)))
    if load.ndim == 0 or load.shape[-1] == 0:
        raise ValueError(f"load has shape {list(load.shape)}, but must be [..., experts]")
    experts = load.shape[-1]
    fractions = _fractions(load)
    entropy = torch.special.entr(fractions).sum(-1) / math.log(experts) if experts > 1 else fractions.sum(-1)
    return LoadStats(fractions.amax(-1) * experts, entropy, (load == 0).sum(-1))


def plot_load(load: Tensor | Mapping[str, Tensor], path: str | os.PathLike[str] | None = None) -> "Figure":
    """A heat map of layer by expert, in multiples of each layer's mean load.

    Args:
        load: `[layers, experts]` counts, or counts by layer name.
        path: Where to save it, in the format that the suffix names.
    """
    try:
        from matplotlib.colors import TwoSlopeNorm
        from matplotlib.figure import Figure  # Not pyplot, which wants a display and keeps every figure alive.
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError("plot_load() needs matplotlib, from the `plot` extra: pip install matplotlib") from error

    layers = _layers(load)
    if not hasattr(path, "write"):
        check_type("path", path, str | os.PathLike | None, "a file's name, or None")
    if any(counts.is_meta for counts in layers.values()):
        raise ValueError("load is on the meta device, but must have values to draw")
    rows = [_fractions(counts.detach().cpu()) * len(counts) for counts in layers.values()]
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=math.nan)
    step = math.ceil(len(rows) / MOST_LABELS)

    figure = Figure(figsize=(10, 1.8 + 0.2 * min(len(rows), MOST_LABELS)), layout="constrained")
    axes = figure.subplots()
    norm = TwoSlopeNorm(vmin=0, vcenter=1, vmax=max(2.0, table.nan_to_num().max().item()))
    image = axes.imshow(table.tolist(), cmap="coolwarm", norm=norm, aspect="auto", interpolation="nearest")
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_yticks(range(0, len(rows), step), list(layers)[::step])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="load / mean load")
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def _fractions(load: Tensor) -> Tensor:
    total = load.sum(-1, keepdim=True).float()
    return load.float() / total.masked_fill(total == 0, 1)


def _layers(load: Tensor | Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if isinstance(load, Tensor):
        load = {str(layer): counts for layer, counts in enumerate(torch.atleast_2d(load))}
    check_type("load", load, Mapping, "a tensor or a mapping of names to tensors")
    if not load:
        raise ValueError("load has no layers: was the model called?")
    for name, counts in load.items():
        check_type(f"the load of layer {name!r}", counts, Tensor, "a tensor")
        if counts.ndim != 1 or len(counts) == 0:
            raise ValueError(f"the load of layer {name!r} has shape {list(counts.shape)}, but must be [experts]")
    return load
