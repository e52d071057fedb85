"""Allocates and launches the forward kernels."""

import contextlib
import ctypes
import functools
import math
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda import binding, schedule, source
from moe_gate.cuda.binding import DTYPE_CODES, address, current_device, current_stream, empty
from moe_gate.cuda.call import Call, Outputs, allocate_extras, operand_dtype
from moe_gate.cuda.options import Card, Decode, Option, Problem, ceil_div
from moe_gate.cuda.support import MAX_TOKENS, device_arch

# `Arguments` in kernels/router/arguments.cuh, cut into operands, optional outputs, and the rest.
_OPERANDS = struct.Struct("PqPq6P")
_EXTRAS = struct.Struct("8P")
_SETTINGS = struct.Struct(f"{binding.QUEUE}6i{binding.WEIGHTING}")
_NO_EXTRAS = bytes(_EXTRAS.size)
_POOL_EXHAUSTED = b"device not ready"  # how `launch_decode` asks for a workspace
_REMEMBERED_SHAPES = 16384

_forced: str | None = None
_launchers: "weakref.WeakSet[Forward]" = weakref.WeakSet()


class _Launch(NamedTuple):
    """What is settled once for each shape of `x`."""

    run: binding.Run
    schedule: bytes
    option: Option | None
    """None for the select kernel."""
    records: int
    tokens: int
    slots: tuple[int, ...]
    slot_strides: tuple[int, ...]


class Forward:
    """Routes calls of one signature. A warm call is a dictionary hit, the allocations and one foreign call."""

    def __init__(self, call: Call, gemm: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`gemm(x, weight)` gives float32 logits where the GEMM is not fused."""
        self.call, self.gemm = call, gemm
        self.launches: dict[tuple[torch.Size, bool], _Launch] = {}
        self._device, self._width = call.device.index, call.width
        self._has_extras = call.logits or call.picked or call.stats
        rounding = DTYPE_CODES[call.x_dtype] if call.rule.round_logits else 0
        self._last_settings = (rounding, *binding.weighting(call.rule, call.index_dtype))
        _launchers.add(self)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        selection_bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
    ) -> Outputs:
        device, width = self._device, self._width
        if current_device() != device:
            with torch.cuda.device(device):
                return self(x, weight, bias, selection_bias, mask, replay)
        key = x.shape, replay is not None
        run, config, option, records, tokens, slots, strides = self.launches.get(key) or self._plan(*key)
        weights, ids = empty(slots, strides, torch.float32), empty(slots, strides, self.call.index_dtype)
        extras = allocate_extras(self.call, weights) if self._has_extras else (None,) * 6
        if not tokens:
            for total in extras[1:5] if self.call.stats else ():
                total.zero_()  # type: ignore[union-attr]
            return weights, ids, *extras

        # Every tensor stays in a variable until the launch, so that its memory is not handed out again.
        if weight is None or option is None:
            x = (x if weight is None else self.gemm(x, weight)).contiguous()
            rows = x.data_ptr(), self.call.rule.experts, 0, 0
        else:
            rows = x.data_ptr(), width, weight.data_ptr(), width
            if (rows[0] | rows[2] | 2 * width) % 16 or not (x.is_contiguous() and weight.is_contiguous()):
                x, weight = _aligned_rows(x), _aligned_rows(weight)
                rows = x.data_ptr(), x.stride(0), weight.data_ptr(), weight.stride(0)
        bias, bias_at, bias_dtype = (None, 0, 0) if bias is None else _vector(bias)
        selection_bias, selection_at, selection_dtype = (
            (None, 0, 0) if selection_bias is None else _vector(selection_bias)
        )
        mask_at = 0 if mask is None else (mask := mask.contiguous()).data_ptr()
        replay_at = 0 if replay is None else (replay := replay.long().contiguous()).data_ptr()
        optional = _NO_EXTRAS
        if self._has_extras:
            logits, *totals, picked = extras
            scratch = weights.new_empty(self._records_size(records)) if self.call.stats else None
            optional = _EXTRAS.pack(*map(address, (logits, picked, *totals, scratch)), 0)

        operands = _OPERANDS.pack(*rows, bias_at, selection_at, mask_at, replay_at, weights.data_ptr(), ids.data_ptr())
        dtypes = DTYPE_CODES[x.dtype], bias_dtype, selection_dtype
        settings = _SETTINGS.pack(current_stream(device), device, tokens, width, *dtypes, *self._last_settings)
        if error := run(operands + optional + settings, config):
            if error == _POOL_EXHAUSTED and isinstance(option, Decode):
                workspace = weights.new_zeros(option.workspace(tokens, self.call.rule.experts))
                error = run(operands + optional[:-8] + struct.pack("P", workspace.data_ptr()) + settings, config)
            binding.check(error)
        return weights, ids, *extras

    def use(self, option: Option | None, shape: torch.Size, replay: bool = False) -> _Launch:
        """From now on, routes an `x` of this shape by `option`, or by the select kernel if it is None."""
        tokens, experts, slots = math.prod(shape[:-1]), self.call.rule.experts, (*shape[:-1], self.call.rule.top_k)
        if option is None:
            ctas = schedule.SMALL_CTAS_PER_SM * binding.sm_count(self.call.device)
            run, config, records = self._select, binding.ints(ctas), min(ctas, tokens)
        else:
            run, config = binding.entry(self._libraries[option.kind]), binding.ints(*option.arguments)
            records = option.selectors if isinstance(option, Decode) else option.tiles(tokens, experts)
        if len(self.launches) >= _REMEMBERED_SHAPES:
            self.launches.clear()
        strides = torch.empty(slots, device="meta").stride()
        launch = self.launches[shape, replay] = _Launch(run, config, option, records, tokens, slots, strides)
        return launch

    def _plan(self, shape: torch.Size, replay: bool) -> _Launch:
        call, tokens = self.call, math.prod(shape[:-1])
        if tokens > MAX_TOKENS:
            raise ValueError(f"x holds {tokens} tokens, but the kernels take at most {MAX_TOKENS} in one call")
        if self._libraries.keys() == {"select", "backward"} or _forced == "select":
            return self.use(None, shape, replay)
        problem = Problem(call.rule, schedule.bucket(max(tokens, 1)), call.width, call.batch_invariant, replay)
        if device_arch(call.device) in source.BLACKWELL:
            return self.use(schedule.choose_on_blackwell(problem, call.selection_bias), shape, replay)
        return self.use(schedule.choose(problem, self.card, _forced), shape, replay)

    def _records_size(self, records: int) -> int:
        """`Records` and its `Record`s, in kernels/router/stats.cuh, in floats."""
        experts = self.call.rule.experts
        return 1 + ceil_div(experts, 32) + records * (2 * experts + 2)

    @functools.cached_property
    def _libraries(self) -> dict[str, ctypes.CDLL]:
        """All of the gate's kernels, by kind. They are built together, so that no later shape waits for a build."""
        call = self.call
        dtype = operand_dtype(call.x_dtype, call.weight_dtype)
        builds = source.builds_by_kind(call.rule, dtype, call.selection_bias, call.bias, device_arch(call.device))
        return dict(zip(builds, jit.load(list(builds.values())), strict=True))

    @functools.cached_property
    def _select(self) -> binding.Run:
        call = self.call
        return binding.entry(jit.load([source.select(call.rule, call.selection_bias, device_arch(call.device))])[0])

    @functools.cached_property
    def card(self) -> Card:
        count_clusters, found = self._libraries["split"].count_clusters, ctypes.c_int()
        count_clusters.restype = ctypes.c_char_p
        clusters = [binding.sm_count(self.call.device)]
        for size in range(2, schedule.MAX_CLUSTER + 1):
            binding.check(count_clusters(self._device, size, ctypes.byref(found)))
            clusters.append(found.value)
        return Card(tuple(clusters))


@contextlib.contextmanager
def force_schedule(kind: str) -> Iterator[None]:
    """For tests and measurements: prefer one kind of schedule, in all threads, wherever it can serve."""
    global _forced  # noqa: PLW0603
    if kind not in schedule.KINDS:
        raise ValueError(f"kind={kind!r} must be one of {schedule.KINDS}")
    before, _forced = _forced, kind
    try:
        _forget_launches()
        yield
    finally:
        _forced = before
        _forget_launches()


def _forget_launches() -> None:
    for launcher in _launchers:
        launcher.launches.clear()


def _aligned_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows start on 16 bytes, as the kernels' copies need. Any other layout is copied."""
    width = tensor.shape[-1]
    rows = tensor.reshape(-1, width)
    stride, step = rows.stride()
    if step == 1 and stride >= width and (rows.data_ptr() | 2 * stride) % 16 == 0:
        return rows
    return rows.new_empty(len(rows), ceil_div(width, 8) * 8)[:, :width].copy_(rows)


def _vector(vector: Tensor) -> tuple[Tensor, int, int]:
    """A bias that the kernels can read, its address and its dtype's code."""
    code = DTYPE_CODES.get(vector.dtype)
    if code is None or not vector.is_contiguous():
        vector, code = vector.float().contiguous(), 0
    return vector, vector.data_ptr(), code
