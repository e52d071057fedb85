"""Allocates and launches the kernels of `kernels/permute/`. One library serves every shape and dtype."""

import ctypes
import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.binding import DTYPE_CODES, QUEUE, address, check, current_device, current_stream
from moe_gate.cuda.source import HOPPER
from moe_gate.cuda.support import card_obstacle, device_arch

MAX_EXPERTS = 4096

# Each entry point's header, the struct that it takes, and that struct's fields after the queue.
_ENTRIES = {
    "sort": ("sort", "SortArguments", "5P5i"),
    "dispatch": ("dispatch", "DispatchArguments", "5P5i2P3i"),
    "combine": ("combine", "CombineArguments", "5P4i"),
    "combine_backward": ("combine", "CombineBackwardArguments", "7P4i"),
    "swiglu": ("swiglu", "SwigluArguments", "4P3i"),
    "few_rows": ("few_rows", "FewRowsArguments", "4P6i"),
    "few_rows_outer": ("few_rows", "FewRowsArguments", "4P6i"),
    "heads": ("heads", "HeadsArguments", "6Pq7i"),
    "few_tokens": ("few_tokens", "FewTokensArguments", "5P5i12P7i"),
    "few_tokens_backward": ("few_tokens", "FewTokensArguments", "5P5i12P7i"),
}

SLOTS_PER_CTA = 2048  # one batch of loads for each thread
_MOST_CTAS = 128
_MOST_COUNTS = 2**17  # every CTA reads the counts of all
_MOST_WARPS = 16
_SHARED_INTS = 99 * 256  # the 99 KB of the smallest cards


def builds(arch: str = HOPPER) -> list[jit.Build]:
    """Everything that `dispatch`, `combine` and the experts between them can need, forward and backward."""
    headers = dict.fromkeys(header for header, _, _ in _ENTRIES.values())
    source = "".join(f'#include "permute/{header}.cuh"\n' for header in headers)
    for name, (_, arguments, fields) in _ENTRIES.items():
        source += (
            f"static_assert(sizeof(moe_gate::{arguments}) == {_layout(fields).size});\n"
            f"MOE_EXPORT char const* run_{name}(moe_gate::{arguments} const* args, int device) {{\n"
            f"  return moe_gate::on_device(device, [&] {{ return moe_gate::launch_{name}(*args); }});\n"
            "}\n"
        )
    return [jit.Build("the dispatch and combine kernels", source, arch)]


def obstacle(dtype: torch.dtype, device: torch.device, experts: int) -> str | None:
    """Why the kernels cannot serve rows of `dtype`, or None if they can."""
    if experts > MAX_EXPERTS:
        return f"the number of experts is {experts}, and the kernels take at most {MAX_EXPERTS}"
    if dtype not in DTYPE_CODES:
        return f"an operand is {dtype}, and the kernels take bfloat16, float16 and float32"
    return card_obstacle(device) or jit.obstacle(builds(device_arch(device)))


@functools.lru_cache(maxsize=1024)
def sort_schedule(slots: int, experts: int) -> tuple[int, int]:
    """The number of CTAs, and of the warps in each that own slots."""
    buckets = experts + 1
    ctas = min(-(-slots // SLOTS_PER_CTA), _MOST_CTAS, _MOST_COUNTS // buckets)
    return ctas, min(_MOST_WARPS, _SHARED_INTS // buckets - 2)


def dispatch(x: Tensor, indices: Tensor, kept: Tensor | None, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, each slot's position among them, and the offsets."""
    slots, top_k, width = indices.numel(), indices.shape[-1], x.shape[-1]
    x, rows = x.contiguous(), x.new_empty(slots, width)
    gather = x.data_ptr(), rows.data_ptr(), slots // top_k, top_k, width * x.element_size() // 2
    return rows, *_sort("dispatch", indices, kept, experts, *gather)


def sort(indices: Tensor, kept: Tensor | None, experts: int) -> tuple[Tensor, Tensor]:
    """`dispatch` without the rows."""
    return _sort("sort", indices, kept, experts)


def combine(rows: Tensor, weights: Tensor | None, positions: Tensor, offsets: Tensor) -> Tensor:
    """Each token's sum of its rows, times their float32 `weights` if there are any."""
    *batch, top_k = positions.shape
    slots, width = rows.shape
    y = rows.new_empty((*batch, width))
    if slots:
        rows, positions = rows.contiguous(), positions.contiguous()
        weights = None if weights is None else weights.contiguous()
        launch(
            "combine", rows, rows.data_ptr(), address(weights), positions.data_ptr(), last_offset(offsets),
            y.data_ptr(), slots // top_k, top_k, width, DTYPE_CODES[rows.dtype],
        )  # fmt: skip
    return y


def combine_backward(
    d_y: Tensor, rows: Tensor, weights: Tensor, positions: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the rows and of the weights."""
    top_k, (slots, width) = positions.shape[-1], rows.shape
    d_rows, d_weights = rows.new_empty(slots, width), weights.new_empty(weights.shape)
    if slots:
        inputs = [tensor.contiguous() for tensor in (d_y, rows, weights, positions)]
        launch(
            "combine_backward", rows, *map(address, inputs), last_offset(offsets), d_rows.data_ptr(),
            d_weights.data_ptr(), slots // top_k, top_k, width, DTYPE_CODES[rows.dtype],
        )  # fmt: skip
    return d_rows, d_weights


def swiglu(gate_up: Tensor, offsets: Tensor, d_hidden: Tensor | None = None) -> Tensor:
    """The activation of `[rows, 2 * width]`, or given the activation's gradient, that of `gate_up`."""
    rows, both = gate_up.shape
    result = gate_up.new_empty(rows, both // 2 if d_hidden is None else both)
    if rows:
        gate_up, d_hidden = gate_up.contiguous(), None if d_hidden is None else d_hidden.contiguous()
        launch(
            "swiglu", gate_up, gate_up.data_ptr(), address(d_hidden), last_offset(offsets), result.data_ptr(),
            rows, both // 2, DTYPE_CODES[gate_up.dtype],
        )  # fmt: skip
    return result


def _sort(entry: str, indices: Tensor, kept: Tensor | None, experts: int, *more: int) -> tuple[Tensor, Tensor]:
    positions = indices.new_empty(indices.shape, dtype=torch.int32)
    offsets, slots = positions.new_empty(experts), indices.numel()
    if not slots:
        return positions, offsets.zero_()
    ctas, warps = sort_schedule(slots, experts)
    counts = positions.new_empty(ctas, experts + 1) if ctas > 1 else None
    indices, kept = indices.contiguous(), None if kept is None else kept.contiguous()
    launch(
        entry, indices, indices.data_ptr(), address(kept), positions.data_ptr(), offsets.data_ptr(), address(counts),
        slots, experts, indices.dtype == torch.int64, ctas, warps, *more,
    )  # fmt: skip
    return positions, offsets


def last_offset(offsets: Tensor) -> int:
    """The address of the last offset."""
    return offsets.data_ptr() + 4 * (offsets.numel() - 1) * offsets.stride(0)


def launch(entry: str, beside: Tensor, *fields: int) -> None:
    """Runs an entry point on the current stream of the device that holds `beside`."""
    device = beside.get_device()
    if current_device() != device:
        with torch.cuda.device(device):
            return launch(entry, beside, *fields)
    run, pack = _entry_points(device)[entry]
    return check(run(pack(current_stream(device), device, *fields), device))


@functools.cache
def _entry_points(device: int) -> dict[str, tuple[Callable[[bytes, int], bytes | None], Callable[..., bytes]]]:
    (library,) = jit.load(builds(device_arch(torch.device("cuda", device))))
    prototype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)
    return {
        name: (prototype((f"run_{name}", library)), _layout(fields).pack) for name, (*_, fields) in _ENTRIES.items()
    }


def _layout(fields: str) -> struct.Struct:
    return struct.Struct(f"{QUEUE}{fields}0P")
