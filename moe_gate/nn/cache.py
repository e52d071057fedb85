"""`KeyValueCache`: what an attention layer remembers between the steps of generation."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.nn.checks import check_integer
from moe_gate.torch_internals import assert_on_device


class KeyValueCache:
    """For one layer and one batch. Its memory is allocated at first use, with that call's dtype and device.

    Args:
        max_length: The most tokens of a sequence, padding included, over all calls.
    """

    def __init__(self, max_length: int) -> None:
        check_integer("max_length", max_length, 1)
        self.max_length = max_length
        self.reset()

    def reset(self) -> None:
        """Forgets everything, so that the cache can serve another layer or batch."""
        self._length = 0
        self._user: tuple[int | None, int] | None = None  # The layer's id, and the batch size.
        self._real_tokens = self._used = self._keys = self._values = torch.empty(0)

    @property
    def length(self) -> int:
        """The tokens of each sequence so far, padding included."""
        return self._length

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A layer's id does not survive a pickle, so a copy goes to the first layer that uses it.
        vars(self).update(state, _user=state["_user"] and (None, state["_user"][1]))

    def __repr__(self) -> str:
        return f"KeyValueCache(max_length={self.max_length}, length={self.length})"

    def _admit(self, layer: torch.nn.Module, real: Tensor) -> Tensor:
        """Counts `[batch, length]` more tokens, and returns each sequence's number of real ones before them."""
        batch, length = real.shape
        if torch.is_grad_enabled():
            raise RuntimeError("a cache keeps no gradients: use it under torch.no_grad()")
        if self._user not in (None, (None, batch), (id(layer), batch)):
            raise ValueError("cache is in use by another layer or batch size: give each its own, or reset() it")
        if self._length + length > self.max_length:
            raise ValueError(f"cache holds {self._length} of max_length={self.max_length} tokens: no room for {length}")
        if self._user is None:
            self._real_tokens = real.new_zeros(batch, dtype=torch.int64)
        self._user = id(layer), batch
        before = self._real_tokens.clone()
        self._length += length
        self._real_tokens += real.sum(1)
        # Checked on the device too, because replaying a CUDA graph skips the host's check.
        assert_on_device((self._real_tokens <= self.max_length).all(), "a KeyValueCache has overflowed")
        return before

    def _extend(self, k: Tensor, v: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Appends packed rows to their segments. Returns all keys and values, their `cu_seqlens` and `seqused`."""
        segments = bounds.shape[0] - 1
        spare = segments * self.max_length  # A last row, written by the rows that belong to no segment.
        if self._keys.numel() == 0:
            self._keys, self._values = k.new_empty(spare + 1, *k.shape[1:]), v.new_empty(spare + 1, *v.shape[1:])
            self._used = bounds.new_zeros(segments + 1)
        starts = torch.arange(segments + 1, device=k.device) * self.max_length
        rows = torch.arange(k.shape[0], device=k.device, dtype=bounds.dtype)
        segment = torch.searchsorted(bounds[1:], rows, right=True)
        places = (rows + (starts + self._used - bounds)[segment]).clamp(max=spare)
        self._keys.index_copy_(0, places, k)
        self._values.index_copy_(0, places, v)
        self._used[:-1] += bounds.diff()
        return self._keys, self._values, starts, self._used[:-1]
