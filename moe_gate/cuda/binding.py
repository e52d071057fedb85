"""Calling a built library: its `run` takes two packed structs, and returns an error message or null."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_gate.rule import Rule

Run = Callable[[bytes, bytes], bytes | None]

# `Dtype` in kernels/common/dtype.cuh.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# `Queue` in kernels/common/launch.cuh, and `Weighting` in kernels/router/arguments.cuh.
QUEUE = "Pi4x"
WEIGHTING = "ffii"

# What Inductor's generated code calls, at a fraction of the cost of the public functions. A CPU build has no stream.
_C: Any = torch._C
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _C._dynamo.guards._empty_strided_cuda


def entry(library: ctypes.CDLL) -> Run:
    library.run.argtypes = [ctypes.c_char_p, ctypes.c_char_p]
    library.run.restype = ctypes.c_char_p
    return library.run


def check(error: bytes | None) -> None:
    if error:
        raise RuntimeError(f"a moe_gate kernel failed to launch: {error.decode()}")


def ints(*values: int) -> bytes:
    return struct.pack(f"{len(values)}i", *values)


def weighting(rule: Rule, index_dtype: torch.dtype) -> tuple[float, float, bool, bool]:
    return rule.scale, rule.softcap or 0.0, bool(rule.renormalize), index_dtype == torch.int64


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
