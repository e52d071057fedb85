"""`KeyValueCache`: what an attention layer remembers between the steps of generation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate import stored
from moe_gate.interop.torch_internals import assert_on_device
from moe_gate.operators import is_capturing
from moe_gate.ops.checks import INDEX_DTYPES, check_operand
from moe_gate.settings import check_integer


class KeyValueCache:
    """For one layer and one batch. Its memory is allocated at first use, with that call's dtype and device.

    Args:
        max_length: The most tokens of a sequence, padding included, over all calls.
    """

    # A segment is a sequence, or one expert's part of it, and they lie as [experts or 1, batch]. Each has `max_length`
    # rows, and after them all comes a spare one. A token's column is its place in the sequence, padding included.
    # The counts are kept on the device, because replaying a CUDA graph runs nothing on the host.
    _keys: Tensor
    _values: Tensor
    _columns: Tensor  # of each row
    _used: Tensor  # [segments + 1]: how many rows
    _extended: Tensor  # what `_used` becomes if the call succeeds
    _real: Tensor  # [batch, max_length], false for padding and for what is yet to come
    _next_column: Tensor
    # At least the length, so that a call with room to spare need not wait for the device. None once a CUDA graph holds
    # a call, since its replays add any number of tokens.
    _length_bound: int | None

    def __init__(self, max_length: int) -> None:
        self.max_length = check_integer("max_length", max_length, 1)
        self.reset()

    def reset(self) -> None:
        """Forgets everything, so that the cache can serve another layer or batch."""
        self._length_bound = self._unknown_columns = 0
        self._user: tuple[int | None, int] | None = None  # The layer's id, and the batch size.
        self._keys = self._values = self._columns = self._used = self._extended = torch.empty(0)
        self._real = self._next_column = torch.empty(0)

    @property
    def length(self) -> int:
        """The tokens of each sequence so far, padding included. Reading it waits for the device."""
        return 0 if self._user is None else int(self._next_column)

    def reorder(self, batch_indices: Tensor | Sequence[int]) -> None:
        """Sequence `i` becomes what sequence `batch_indices[i]` was, as beam search needs. Their number may change."""
        if self._user is None:
            return
        try:
            (layer, batch), indices = self._user, torch.as_tensor(batch_indices)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"batch_indices must be a tensor or a list of integers: {error}") from error
        if indices.ndim != 1 or len(indices) == 0:
            raise ValueError(f"batch_indices has shape {list(indices.shape)}, but must be [sequences], at least one")
        check_operand("batch_indices", indices, INDEX_DTYPES, indices.device)
        if indices.is_cpu and not (0 <= indices.min() <= indices.max() < batch):
            raise ValueError(f"batch_indices is {indices.tolist()}, but the cache has sequences 0 to {batch - 1}")
        indices = indices.to(self._real.device)

        def replaced(old: Tensor, new: Tensor) -> Tensor:
            return old.copy_(new) if old.shape == new.shape else new  # In place, a captured graph goes on working.

        def by_segment(old: Tensor, rows: int) -> Tensor:
            chosen = old[:-1].unflatten(0, (-1, batch, rows)).index_select(1, indices)
            return replaced(old, torch.cat([chosen.flatten(0, 2), old[-1:]]))

        rows = self._keys, self._values, self._columns
        self._keys, self._values, self._columns = (by_segment(each, self.max_length) for each in rows)
        self._used, self._real = by_segment(self._used, 1), replaced(self._real, self._real.index_select(0, indices))
        self._user = layer, len(indices)

    def crop(self, length: int) -> None:
        """Keeps each sequence's first `length` tokens, padding included. A negative one drops so many from the end."""
        length = check_integer("length", length, -self.max_length)
        if length < 0:
            held = self.length
            length = held + check_integer("length", length, -held)
        length = min(length, self.max_length)
        if length < self._unknown_columns:
            raise ValueError(f"the first {self._unknown_columns} tokens are from an old pickle, and cannot be cropped")
        if self._user is None:
            return
        in_use = torch.arange(self.max_length, device=self._used.device) < self._used[:-1, None]
        self._used[:-1] = (in_use & (self._columns[:-1].view_as(in_use) < length)).sum(1)
        self._real[:, length:] = False
        self._next_column.clamp_(max=length)
        if self._length_bound is not None and not is_capturing(self._real):
            self._length_bound = min(self._length_bound, length)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A layer's id does not survive a pickle, so a copy goes to the first layer that uses it.
        self.reset()
        vars(self).update(stored.upgrade_cache(state), _user=state["_user"] and (None, state["_user"][1]))
        self._length_bound = self.length

    def __repr__(self) -> str:
        return f"KeyValueCache(max_length={self.max_length}, length={self.length})"

    # A layer calls `_admit`, `_extend` and `_commit` in order. Only the last changes what the cache holds, so a call
    # may fail before it.

    def _admit(self, layer: torch.nn.Module, real: Tensor) -> Tensor:
        """Checks for room for `[batch, length]` tokens, and returns each sequence's number of real ones before them."""
        batch, length = real.shape
        if torch.is_grad_enabled():
            raise RuntimeError("a cache keeps no gradients: use it under torch.no_grad()")
        if self._user not in (None, (None, batch), (id(layer), batch)):
            raise ValueError("cache is in use by another layer or batch size: give each its own, or reset() it")
        self._check_room(length, real)
        if self._user is None:
            self._real, self._next_column = real.new_zeros(batch, self.max_length), real.new_zeros((), dtype=torch.long)
        assert_on_device(self._next_column <= self.max_length - length, "a KeyValueCache has overflowed")
        return self._real.sum(1)

    def _check_room(self, length: int, real: Tensor) -> None:
        """Raises before the device would, which ends the process."""
        if is_capturing(real):
            self._length_bound = None
        elif self._length_bound is None or self._length_bound + length > self.max_length:
            if self._length_bound is None and is_compiling():
                return
            if (held := self.length) + length > self.max_length:
                raise ValueError(f"cache holds {held} of max_length={self.max_length} tokens: no room for {length}")
            if self._length_bound is not None:
                self._length_bound = held

    def _extend(self, k: Tensor, v: Tensor, bounds: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Appends packed rows to their segments. `columns` count from this call's first.

        Returns all keys and values, their `cu_seqlens` and `seqused`.
        """
        segments = bounds.shape[0] - 1
        spare = segments * self.max_length  # Written by the rows that belong to no segment.
        if self._user is None:
            self._keys, self._values = k.new_empty(spare + 1, *k.shape[1:]), v.new_empty(spare + 1, *v.shape[1:])
            self._columns, self._used = columns.new_zeros(spare + 1), bounds.new_zeros(segments + 1)
        starts = torch.arange(segments + 1, device=k.device) * self.max_length
        rows = torch.arange(k.shape[0], device=k.device, dtype=bounds.dtype)
        segment = torch.searchsorted(bounds[1:], rows, right=True)
        places = (rows + (starts + self._used - bounds)[segment]).clamp(max=spare)
        self._keys.index_copy_(0, places, k)
        self._values.index_copy_(0, places, v)
        self._columns.index_copy_(0, places, self._next_column + columns)
        self._extended = self._used[:-1] + bounds.diff()
        return self._keys, self._values, starts, self._extended

    def _commit(self, layer: torch.nn.Module, real: Tensor) -> None:
        batch, length = real.shape
        self._real.index_copy_(1, self._next_column + torch.arange(length, device=real.device), real)
        self._used[:-1] = self._extended
        self._next_column += length
        self._user = id(layer), batch
        if self._length_bound is not None:
            self._length_bound += length
