"""Allocates and launches the forward kernels."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.card import BLACKWELL, device_arch
from moe_gate.cuda.green import GreenContext, green_context, usable_sms
from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.kernel import POOL_EXHAUSTED, Launcher, LaunchError, with_defaults
from moe_gate.cuda.router import schedule, source
from moe_gate.cuda.router.arguments import Statistics, weighting
from moe_gate.cuda.router.call import Call, Outputs, allocate_extras
from moe_gate.cuda.router.clusters import H100, measure_card
from moe_gate.cuda.router.options import STEP, Decode, Option, Persistent, Residency, Tiled, Unfused
from moe_gate.cuda.router.sharing import pool_workspace
from moe_gate.cuda.router.support import MAX_TOKENS
from moe_gate.cuda.structs import DTYPE_CODES, address, pack
from moe_gate.interop.torch_internals import current_device, empty_on_current_device

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""The shape, the strides and the dtype of an output."""

Multiply = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
"""Gives float32 logits from the tokens, the weight, the mask, and whether they must be batch invariant."""

_ABSENT = None, 0, 0
_NO_STATISTICS = pack(Statistics())
_REMEMBERED_SHAPES = 16384

_forced: str | None = None
_forwards: "weakref.WeakSet[Forward]" = weakref.WeakSet()


class _Launch(NamedTuple):
    """The launch plan, which is cached for each shape of `x` and each green context."""

    launcher: Launcher
    option: Option
    workspace: int
    """Floats that each call allocates for the kernel."""
    records: int
    tokens: int
    layouts: tuple[_Layout, _Layout, _Layout | None]
    """Of the weights, the ids and, if the call returns nothing more, the logits."""


class Forward:
    """Routes calls of one signature. A warm call is a dictionary hit, the allocations and one foreign call."""

    def __init__(self, call: Call) -> None:
        self.call, self.arch = call, device_arch(call.device)
        self.launches: dict[tuple[torch.Size, bool, GreenContext | None], _Launch] = {}
        self._launchers: dict[str, Launcher] = {}
        self._device, self._width = call.device.index, call.width
        self._trains = call.picked or call.stats or call.histogram
        self._is_fused, self._replays = source.is_fused(call, self.arch), self.arch not in BLACKWELL
        _forwards.add(self)

    def fuses(self, replay: bool) -> bool:
        """Whether the schedule may choose a kernel with its own GEMM."""
        return self._is_fused and _forced != "select" and (self._replays or not replay)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        selection_bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        multiply: Multiply | None = None,
    ) -> Outputs:
        """`multiply` runs ahead of the select kernel, wherever there is a weight and that kernel is chosen."""
        if current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(x, weight, bias, selection_bias, mask, replay, multiply)
        key = x.shape, replay is not None, green_context(self._device)
        launch, option, workspace, records, tokens, layouts = self.launches.get(key) or self._plan(*key[:2])
        if weight is not None and type(option) is Unfused:
            assert multiply is not None
            x, weight = multiply(x, weight, mask, self.call.batch_invariant), None
        weights_layout, ids_layout, logits_layout = layouts
        weights, ids = empty_on_current_device(*weights_layout), empty_on_current_device(*ids_layout)
        logits = counts = shares = balance = z = picked = histogram = None
        stats = _NO_STATISTICS
        if logits_layout:
            logits = empty_on_current_device(*logits_layout)
        elif self._trains:
            logits, counts, shares, balance, z, picked, histogram = allocate_extras(self.call, ids)
            if counts is not None:
                totals = counts, shares, balance, z
                sums = ids.new_empty(self._records_size(records), dtype=torch.float32)
                stats = pack(Statistics(*map(address, (*totals, sums))))
                for total in () if tokens else totals:
                    total.zero_()  # type: ignore[union-attr]
        outputs = weights, ids, logits, counts, shares, balance, z, picked, histogram
        if not tokens:
            return outputs

        # Every tensor stays in a variable until the launch, so that its memory is not handed out again.
        if weight is None:
            if x.data_ptr() % 16 or not x.is_contiguous():
                x = x.clone(memory_format=torch.contiguous_format)
            x_at, weight_at = x.data_ptr(), 0
        else:
            x_at, weight_at = x.data_ptr(), weight.data_ptr()
            if (x_at | weight_at | 2 * self._width) % 16 or not (x.is_contiguous() and weight.is_contiguous()):
                x, weight = _aligned_rows(x), _aligned_rows(weight)
                x_at, weight_at = x.data_ptr(), weight.data_ptr()
                launch = with_defaults(launch, x_stride=x.stride(0), weight_stride=weight.stride(0))
        bias, bias_at, bias_dtype = _ABSENT if bias is None else _vector(bias)
        selection_bias, selection_at, selection_dtype = _ABSENT if selection_bias is None else _vector(selection_bias)
        replay = histogram if replay is None else replay.long().contiguous()  # The two share a field.
        memory = ids.new_empty(workspace, dtype=torch.float32) if workspace else None
        while True:
            try:
                launch(
                    x=x_at,
                    weight=weight_at,
                    bias=bias_at,
                    selection_bias=selection_at,
                    mask=0 if mask is None else (mask := mask.contiguous()).data_ptr(),
                    replay=0 if replay is None else replay.data_ptr(),
                    weights=weights.data_ptr(),
                    ids=ids.data_ptr(),
                    logits=0 if logits is None else logits.data_ptr(),
                    picked=0 if picked is None else picked.data_ptr(),
                    stats=stats,
                    workspace=pool_workspace.get() if memory is None else memory.data_ptr(),
                    bias_dtype=bias_dtype,
                    selection_bias_dtype=selection_dtype,
                )
                return outputs
            except LaunchError as error:
                if error.status != POOL_EXHAUSTED or not isinstance(option, Decode) or memory is not None:
                    raise
                memory = ids.new_zeros(option.workspace(tokens, self.call.rule.experts), dtype=torch.float32)

    def use(self, option: Option, shape: torch.Size, replay: bool = False) -> _Launch:
        """From now on, routes an `x` of this shape by `option`."""
        call, tokens = self.call, math.prod(shape[:-1])
        experts, problem, x_dtype, workspace = call.rule.experts, call.problem(tokens), call.x_dtype, 0
        if isinstance(option, Unfused):
            ctas = schedule.select_ctas_per_sm(call.rule) * usable_sms(self._device)
            kind, config, records = "select", pack(Residency(ctas)), min(ctas, tokens)
            x_dtype = x_dtype if call.weight_dtype is None else torch.float32  # that of cuBLAS's logits
        else:
            kind = "blackwell" if self.arch in BLACKWELL else option.kind
            config = pack(schedule.struct_of(option, problem))
            records = option.selectors if isinstance(option, Decode) else option.tiles(tokens, experts)
            if isinstance(option, Tiled):
                workspace, records = option.workspace(tokens, experts), min(option.records, tokens)
            if isinstance(option, Persistent) and problem.float32_weight:
                workspace = experts * problem.terms * problem.steps * STEP // 2
        launcher = with_defaults(
            self._launchers.get(kind) or self._bind(kind),
            x_stride=experts if kind == "select" else shape[-1],
            weight_stride=call.width,
            tokens=tokens,
            hidden=call.width,
            x_dtype=DTYPE_CODES[x_dtype],
            rounding=DTYPE_CODES[call.x_dtype] if call.rule.round_logits else 0,
            weights_dtype=DTYPE_CODES[call.weights_dtype],
            logits_dtype=DTYPE_CODES[call.logits_dtype],
            weighting=weighting(call.rule, call.index_dtype),
            packed_schedule=config,
        )
        if len(self.launches) >= _REMEMBERED_SHAPES:
            self.launches.clear()

        def layout(width: int, dtype: torch.dtype) -> _Layout:
            return (*shape[:-1], width), torch.empty(*shape[:-1], width, device="meta").stride(), dtype

        logits = layout(experts, call.logits_dtype) if call.logits and not self._trains else None
        layouts = layout(call.rule.top_k, call.weights_dtype), layout(call.rule.top_k, call.index_dtype), logits
        launch = _Launch(launcher, option, workspace, records, tokens, layouts)
        self.launches[shape, replay, green_context(self._device)] = launch
        return launch

    def _plan(self, shape: torch.Size, replay: bool) -> _Launch:
        """The choice rests on the problem and the card alone, so no result depends on what has been built."""
        call, tokens = self.call, math.prod(shape[:-1])
        if tokens > MAX_TOKENS:
            raise ValueError(f"x holds {tokens} tokens, but the kernels take at most {MAX_TOKENS} in one call")
        if not self.fuses(replay):
            return self.use(Unfused(), shape, replay)
        if self.arch in BLACKWELL:  # The hardware deals out the tiles.
            return self.use(Persistent(schedule.blackwell_tiling(call.rule, call.selection_bias), ctas=0), shape)
        problem = call.problem(schedule.bucket(max(tokens, 1)), replay)
        if not self._launchers:  # The likely choice can compile while the card is being asked.
            likely = schedule.choose(problem, H100, _forced).kind
            jit.build_in_background([source.builds_by_kind(call, self.arch)[likely]])
        return self.use(schedule.choose(problem, measure_card(call.device), _forced), shape, replay)

    def _bind(self, kind: str) -> Launcher:
        """Waits for one kernel, and leaves the gate's others building, the quickest first."""
        builds = source.builds_by_kind(self.call, self.arch)
        build = source.select(self.call, self.arch) if kind == "select" else builds[kind]
        launcher = self._launchers[kind] = source.KERNELS[kind].bind(kind, build, self._device)
        if len(self._launchers) == 1:
            jit.build_in_background(list(builds.values())[::-1])
        return launcher

    def _records_size(self, records: int) -> int:
        """`Records` and its `Record`s, in kernels/router/stats.cuh, in floats."""
        experts = self.call.rule.experts
        return 1 + ceil_div(experts, 32) + records * (2 * experts + 2)


@functools.lru_cache(maxsize=1024)
def forward_for(call: Call) -> Forward:
    return Forward(call)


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
    for forward in _forwards:
        forward.launches.clear()


def _aligned_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows start on 16 bytes, as the kernels' copies need. Any other layout is copied."""
    width = tensor.shape[-1]
    rows = tensor.reshape(-1, width)
    stride, step = rows.stride()
    if step == 1 and stride >= width and (rows.data_ptr() | rows.element_size() * stride) % 16 == 0:
        return rows
    return rows.new_empty(len(rows), round_up(width, 8))[:, :width].copy_(rows)


def _vector(vector: Tensor) -> tuple[Tensor, int, int]:
    """A bias that the kernels can read, its address and its dtype's code."""
    code = DTYPE_CODES.get(vector.dtype)
    if code is None or not vector.is_contiguous():
        vector, code = vector.float().contiguous(), 0
    return vector, vector.data_ptr(), code
