"""The quantised formats, defined on one expert's matrix in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
"""The inputs that share a scale in the 4-bit formats."""
BLOCK = 128
"""The outputs, and the inputs, that share a scale in fp8."""

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_LARGEST_E4M3 = 448.0
_LEAST_PEAK = 2.0**-117  # 448 over this is finite in float32.


class Format(NamedTuple):
    data: tuple[torch.dtype, ...]
    scales: tuple[torch.dtype, ...]
    per_element: int
    """How many weights one element of the data holds."""


FORMATS = {
    "fp8": Format((torch.float8_e4m3fn,), (torch.float32, *_E8M0), 1),
    "mxfp4": Format((torch.uint8, torch.int8), _E8M0, 2),
    "int4": Format((torch.int32,), (torch.bfloat16, torch.float16), 8),
}
_BY_DTYPE = {dtype: name for name, each in FORMATS.items() for dtype in each.data}


def format_of(dtype: torch.dtype) -> str | None:
    """The format whose data has this dtype."""
    return _BY_DTYPE.get(dtype)


def weight_shape(data: Tensor) -> tuple[int, int, int]:
    shape = data.shape
    return shape[0], shape[1], shape[2] * (GROUP if len(shape) == 4 else FORMATS[_BY_DTYPE[data.dtype]].per_element)


def scales_shape(name: str, outputs: int, inputs: int, halves: bool) -> tuple[int, int]:
    if name != "fp8":
        return outputs, inputs // GROUP
    return 2 * -(-outputs // (2 * BLOCK)) if halves else -(-outputs // BLOCK), -(-inputs // BLOCK)


def scales_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """The usual dtype of a format's scales, in a model of `dtype`."""
    return torch.float16 if (name, dtype) == ("int4", torch.float16) else FORMATS[name].scales[0]


def exponents_as_bytes(scales: Tensor) -> Tensor:
    return scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales


def dequantize(data: Tensor, scales: Tensor, halves: bool, dtype: torch.dtype) -> Tensor:
    """One expert's `[outputs, inputs]` weights."""
    wide = torch.promote_types(dtype, torch.float32)
    scales = _powers_of_two(scales).to(wide) if scales.dtype in _E8M0 else scales.to(wide)
    if data.dtype == torch.float8_e4m3fn:
        return (data.to(wide) * _for_each_weight(scales, data.shape, halves)).to(dtype)
    pairs = data.flatten(1).contiguous().view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).view(len(data), -1, GROUP)
    if data.dtype == torch.int32:
        values = codes.to(wide) - 8
    else:  # e2m1's magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        steps = (codes & 7).to(wide)
        values = torch.maximum(torch.maximum(steps / 2, steps - 2), 2 * steps - 8)
        values = torch.where(codes > 7, -values, values)
    return (values * scales.unsqueeze(-1)).flatten(1).to(dtype)


def quantize(name: str, matrix: Tensor, dtype: torch.dtype, halves: bool) -> tuple[Tensor, Tensor]:
    """One expert's data, and its scales in `dtype`. The 4-bit formats' data comes as bytes."""
    matrix = matrix.detach().float().contiguous()
    if name == "fp8":
        return _quantize_fp8(matrix, dtype, halves)
    groups = matrix.unflatten(1, (-1, GROUP))
    peaks = groups.abs().amax(-1)
    if name == "int4":
        scales = (peaks / 7.5).to(dtype)
        for largest in 7, 8:  # A group that was expanded from int4 gets its own codes back.
            own = (peaks / largest).to(dtype)
            steps = _quotient(groups, own.float().unsqueeze(-1))
            scales = own.where((steps - steps.round().clamp(-8, 7)).abs().amax(-1) < 0.1, scales)
        scales = scales.clamp(max=torch.finfo(dtype).max / 8)  # So that no code times its scale overflows.
        codes = _quotient(groups, scales.float().unsqueeze(-1)).round().clamp(-8, 7) + 8
    else:  # A group's peak gets the exponent of e2m1's largest values, which is 2.
        scales = (torch.frexp(peaks).exponent + 124).clamp(0, 254).masked_fill(peaks == 0, 0).to(torch.uint8)
        sizes = groups.abs() / _powers_of_two(scales).unsqueeze(-1)
        steps = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4).round().clamp(max=7)
        codes, scales = steps + 8 * (groups < 0), scales.view(dtype)
    codes = codes.flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales


def round_activations(rows: Tensor) -> Tensor:
    """The float32 values that an fp8 GEMM takes for `[rows, inputs]`: e4m3, with a scale for each 128 inputs."""
    inputs = rows.shape[1]
    groups = F.pad(rows.float(), (0, -inputs % BLOCK)).unflatten(1, (-1, BLOCK))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=_LEAST_PEAK)
    codes = _to_e4m3(groups * (torch.full_like(peaks, _LARGEST_E4M3) / peaks))
    return (codes.float() * (peaks * (1 / _LARGEST_E4M3))).flatten(1)[:, :inputs]


def _quantize_fp8(matrix: Tensor, dtype: torch.dtype, halves: bool) -> tuple[Tensor, Tensor]:
    sizes = matrix.abs().unflatten(0, (2 if halves else 1, -1))
    scales = F.max_pool2d(sizes, BLOCK, ceil_mode=True).flatten(0, 1) / _LARGEST_E4M3
    stored = scales
    if dtype in _E8M0:  # Rounded up, so that no code overflows.
        exponents = (scales.log2().ceil() + 127).clamp(0, 254).to(torch.uint8)
        scales, stored = _powers_of_two(exponents), exponents.view(dtype)
    return _to_e4m3(_quotient(matrix, _for_each_weight(scales, matrix.shape, halves))), stored


def _for_each_weight(scales: Tensor, shape: torch.Size, halves: bool) -> Tensor:
    """The scale of each of an fp8 matrix's weights."""
    parts = 2 if halves else 1
    rows = scales.unflatten(0, (parts, -1)).repeat_interleave(BLOCK, 1)[:, : shape[0] // parts].flatten(0, 1)
    return rows.repeat_interleave(BLOCK, 1)[:, : shape[1]]


def _powers_of_two(exponents: Tensor) -> Tensor:
    """e8m0 as float32. 0 stands for 2**-127, which is subnormal, and 255 for NaN."""
    exponents = exponents_as_bytes(exponents).int()
    return (exponents << 23).clamp(min=1 << 22).view(torch.float32).masked_fill(exponents == 255, torch.nan)


def _quotient(values: Tensor, scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, values / scales)


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn)
