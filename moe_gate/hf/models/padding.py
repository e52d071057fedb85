"""Attention under one of transformers' masks, as packed sequences for `attend`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moe_gate.interop.torch_internals import outside_dispatch_modes, tensor_version
from moe_gate.operators import is_capturing, is_eager
from moe_gate.ops import attend


class _Packed(NamedTuple):
    """Some positions of `[batch, length]` as packed sequences: their indices, and their `cu_seqlens`."""

    places: tuple[Tensor, ...]
    bounds: Tensor

    @classmethod
    def where(cls, chosen: Tensor) -> "_Packed":
        return cls(chosen.nonzero(as_tuple=True), F.pad(chosen.sum(1).cumsum(0), (1, 0)).int())


class Padding(NamedTuple):
    """A causal mask over the keys that are not padding."""

    length: int
    """The number of keys, padding included."""
    keys: _Packed
    queries: _Packed
    trailing: _Packed
    """Padding after a sequence's end, whose queries see all of its keys."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
        """Attention on `[batch, length, heads, head_dim]`. A query that sees no key gets zeros."""
        if k.shape[1] != self.length:
            raise ValueError(f"the attention mask covers {self.length} keys, but there are {k.shape[1]}")
        k, v, result = k[self.keys.places], v[self.keys.places], torch.zeros_like(q)
        for queries, causal in (self.queries, True), (self.trailing, False):
            if len(queries.places[0]):
                bounds: dict[str, Any] = {"cu_seqlens_q": queries.bounds, "cu_seqlens_k": self.keys.bounds}
                heads = attend(q[queries.places], k, v, causal=causal, scale=scale, backend=backend, **bounds)
                result[queries.places] = heads.to(result.dtype)
        return result


def read_padding(mask: Tensor, x: Tensor, layer: nn.Module) -> Padding | None:
    """None for any other kind of mask, and where the host may not wait for the device."""
    batch, length, _ = x.shape
    if not may_read(mask):
        return None
    if mask.dtype != torch.bool or mask.shape[:-1] != (batch, 1, length) or not mask.numel() or mask.shape[-1] == 1:
        return None  # A mask of one column may be broadcast over the keys.
    return read_once(mask, layer, lambda: _read(mask[:, 0]))


def may_read(mask: Tensor) -> bool:
    """Whether the host may wait for the device, to look at its values."""
    return is_eager(mask) and not mask.is_meta and not is_capturing(mask)


Reading = TypeVar("Reading")
# For each living mask: its version, what it was found to be, and the ids of the layers that have asked since.
_readings = WeakIdKeyDictionary()


def read_once(mask: Tensor, layer: nn.Module, read: Callable[[], Reading]) -> Reading:
    """A model's layers share one reading. A layer that asks twice is in a new pass, and the mask may have changed."""
    version = 0 if mask.is_inference() else tensor_version(mask)
    reading = _readings.get(mask)
    if reading is None or reading[0] != version or id(layer) in reading[2]:
        with outside_dispatch_modes():  # Which layer reads it differs between the two passes of a checkpoint.
            reading = _readings[mask] = version, read(), set()
    reading[2].add(id(layer))
    return reading[1]


def _read(seen: Tensor) -> Padding | None:
    """`seen` is `[batch, queries, keys]`."""
    real, reach = seen[:, -1], seen.sum(-1)
    total, advances = reach[:, -1:], reach > F.pad(reach[:, :-1], (1, 0))
    causal_reach = total - advances.sum(1, keepdim=True) + advances.cumsum(1)
    trailing = ~advances & (reach > 0)
    expected = torch.where(advances, causal_reach, total * trailing)
    if not real.any():  # Nothing would attend, and the projections would get no gradient.
        return None
    if not torch.equal(seen, real[:, None] & (real.cumsum(1)[:, None] <= expected[..., None])):
        return None
    return Padding(seen.shape[-1], _Packed.where(real), _Packed.where(advances), _Packed.where(trailing))
