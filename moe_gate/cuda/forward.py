"""Allocates and launches the forward kernels."""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda import binding, schedule, source
from moe_gate.cuda.binding import DTYPE_CODES, address
from moe_gate.cuda.call import Call, Outputs, allocate, operand_dtype
from moe_gate.cuda.support import MAX_TOKENS, device_arch

# `Arguments` in kernels/router/arguments.cuh.
_ARGUMENTS = struct.Struct(f"PqPq14P{binding.QUEUE}6i{binding.WEIGHTING}")
_WORKSPACE_OFFSET = struct.calcsize("PqPq13P")
_POOL_EXHAUSTED = b"device not ready"  # how `launch_decode` asks for a workspace
_NO_STATS = (0, 0, 0, 0, 0)
_REMEMBERED_TOKEN_COUNTS = 16384

_forced: str | None = None
_launchers: "weakref.WeakSet[Forward]" = weakref.WeakSet()


class _Launch(NamedTuple):
    run: binding.Run
    schedule: bytes
    option: schedule.Option | None
    """None for the select kernel."""
    records: int
    """The size of the statistics' workspace, in floats."""


class Forward:
    """Routes calls of one signature. A warm call is a dictionary hit, the allocations and one foreign call."""

    def __init__(self, call: Call, gemm: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`gemm(x, weight)` gives float32 logits where the GEMM is not fused."""
        self.call, self.gemm = call, gemm
        self.launches: dict[tuple[int, bool], _Launch] = {}
        rounding = DTYPE_CODES[call.x_dtype] if call.rule.round_logits else 0
        self.last_arguments = (rounding, *binding.weighting(call.rule, call.index_dtype))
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
        call = self.call
        device = call.device.index
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                return self(x, weight, bias, selection_bias, mask, replay)

        outputs = weights, ids, logits, counts, shares, balance, z, picked = allocate(call, x.shape[:-1])
        tokens = x.numel() // call.width
        if not tokens:
            for total in (counts, shares, balance, z) if call.stats else ():
                total.zero_()  # type: ignore[union-attr]
            return outputs
        key = tokens, replay is not None
        run, config, option, records_size = self.launches.get(key) or self._plan(*key)

        # Every tensor stays in a variable until the launch, so that its memory is not handed out again.
        if weight is None or option is None:
            x = (x if weight is None else self.gemm(x, weight)).contiguous()
            x_stride, weight_stride = call.rule.experts, 0
        else:
            x, x_stride = _tma_rows(x, call.width)
            weight, weight_stride = _tma_rows(weight, call.width)
        bias, bias_dtype = (None, 0) if bias is None else _vector(bias)
        selection_bias, selection_bias_dtype = (None, 0) if selection_bias is None else _vector(selection_bias)
        mask = None if mask is None else mask.contiguous()
        replay = None if replay is None else replay.long().contiguous()
        records = weights.new_empty(records_size) if records_size else None

        arguments = _ARGUMENTS.pack(
            x.data_ptr(), x_stride, address(weight), weight_stride,
            address(bias), address(selection_bias), address(mask), address(replay),
            weights.data_ptr(), ids.data_ptr(), address(logits), address(picked),
            *(map(address, (counts, shares, balance, z, records)) if records_size else _NO_STATS),
            0, torch._C._cuda_getCurrentRawStream(device), device,
            tokens, call.width, DTYPE_CODES[x.dtype], bias_dtype, selection_bias_dtype, *self.last_arguments,
        )  # fmt: skip
        error = run(arguments, config)
        if error == _POOL_EXHAUSTED and isinstance(option, schedule.Decode):
            workspace = weights.new_zeros(option.workspace(tokens, call.rule.experts))
            lent = bytearray(arguments)
            struct.pack_into("P", lent, _WORKSPACE_OFFSET, workspace.data_ptr())
            error = run(bytes(lent), config)
        binding.check(error)
        return outputs

    def _plan(self, tokens: int, replay: bool) -> _Launch:
        if tokens > MAX_TOKENS:
            raise ValueError(f"x holds {tokens} tokens, but the kernels take at most {MAX_TOKENS} in one call")
        call = self.call
        if "split" in self._libraries and _forced != "select":
            problem = schedule.Problem(call.rule, schedule.bucket(tokens), call.width, call.batch_invariant, replay)
            launch = self.launch_for(schedule.choose(problem, self.card, _forced), tokens)
        else:
            ctas = schedule.SMALL_CTAS_PER_SM * binding.sm_count(call.device)
            launch = _Launch(self._select, binding.ints(ctas), None, self._records_size(min(ctas, tokens)))
        if len(self.launches) >= _REMEMBERED_TOKEN_COUNTS:
            self.launches.clear()
        self.launches[tokens, replay] = launch
        return launch

    def launch_for(self, option: schedule.Option, tokens: int) -> _Launch:
        records = self._records_size(option.records(tokens, self.call.rule.experts))
        return _Launch(binding.entry(self._libraries[option.kind]), binding.ints(*option.arguments), option, records)

    def _records_size(self, records: int) -> int:
        """`Records` and its `Record`s, in kernels/router/stats.cuh."""
        experts = self.call.rule.experts
        return 1 + -(-experts // 32) + records * (2 * experts + 2) if self.call.stats else 0

    @functools.cached_property
    def _libraries(self) -> dict[str, ctypes.CDLL]:
        """All of the gate's kernels, by kind."""
        call = self.call
        dtype = operand_dtype(call.x_dtype, call.weight_dtype)
        builds = source.builds_by_kind(call.rule, dtype, call.selection_bias, call.bias, device_arch(call.device))
        return dict(zip(builds, jit.load(list(builds.values())), strict=True))

    @functools.cached_property
    def _select(self) -> binding.Run:
        call = self.call
        return binding.entry(jit.load([source.select(call.rule, call.selection_bias, device_arch(call.device))])[0])

    @functools.cached_property
    def card(self) -> schedule.Card:
        count_clusters, found = self._libraries["split"].count_clusters, ctypes.c_int()
        count_clusters.restype = ctypes.c_char_p
        clusters = [binding.sm_count(self.call.device)]
        for size in range(2, schedule.MAX_CLUSTER + 1):
            binding.check(count_clusters(self.call.device.index, size, ctypes.byref(found)))
            clusters.append(found.value)
        return schedule.Card(tuple(clusters))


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


def _tma_rows(matrix: Tensor, width: int) -> tuple[Tensor, int]:
    """The matrix and its row stride. TMA needs rows that start on 16 bytes; any other layout is copied."""
    if matrix.is_contiguous() and not (width % 8 or matrix.data_ptr() % 16):
        return matrix, width
    rows = matrix.reshape(-1, width)
    stride, step = rows.stride()
    if step != 1 or stride < width or stride % 8 or rows.data_ptr() % 16:
        stride = -(-width // 8) * 8
        rows = rows.new_empty(len(rows), stride)[:, :width].copy_(rows)
    return rows, stride


def _vector(vector: Tensor) -> tuple[Tensor, int]:
    if vector.dtype == torch.float64:
        vector = vector.float()
    return vector.contiguous(), DTYPE_CODES[vector.dtype]
