"""How a module stores a `QuantizedWeight`: as two frozen parameters that hold its bytes.

Their dtypes are integers, so that no cast of a model's floats can reach them. Their names say the rest, so a
`state_dict` describes itself. MXFP4 has the names and shapes of gpt-oss's checkpoints.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate import formats
from moe_gate.formats import FORMATS, GROUP
from moe_gate.quantized import QuantizedWeight

_SUFFIXES = {"fp8": "fp8", "mxfp4": "blocks", "int4": "int4"}
_SCALES = {"e8m0": torch.uint8, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_halves_of_checked: dict[tuple[Any, ...], bool | None] = {}


class Packing(NamedTuple):
    """What the bytes of a quantised projection mean."""

    format: str
    scales: str
    """A key of `_SCALES`."""
    halves: bool = False

    @property
    def scales_dtype(self) -> torch.dtype:
        return _SCALES[self.scales]

    def keys(self, projection: str) -> tuple[str, str]:
        """The names of the data and of the scales, such as `up_proj_fp8` and `up_proj_scales_float32_halves`."""
        details = ("" if self.scales == "e8m0" else f"_{self.scales}") + ("_halves" if self.halves else "")
        return f"{projection}_{_SUFFIXES[self.format]}", f"{projection}_scales{details}"

    def unpack(self, data: Tensor, scales: Tensor) -> QuantizedWeight:
        """A view of the stored tensors."""
        name, dtype, halves = self
        data = data.view(torch.float8_e4m3fn) if name == "fp8" else data
        return _quick_weight(data, scales if dtype == "e8m0" else scales.view(_SCALES[dtype]), halves)

    def empty(self, shape: Sequence[int], device: torch.device | str) -> QuantizedWeight:
        experts, outputs, inputs = shape
        kind, blocks = FORMATS[self.format], formats.scales_shape(self.format, outputs, inputs, self.halves)
        data = torch.empty(experts, outputs, inputs // kind.per_element, dtype=kind.data[0], device=device)
        return QuantizedWeight(data, data.new_empty(experts, *blocks, dtype=self.scales_dtype), halves=self.halves)

    def __str__(self) -> str:
        return f"{self.format} with {self.scales} scales{' in halves' * self.halves}"


_PACKINGS = [
    Packing(name, scales, halves)
    for name, kind in FORMATS.items()
    for scales, dtype in _SCALES.items()
    for halves in (False, True)
    if dtype in kind.scales and (name == "fp8" or not halves)
]


def packing_of(weight: QuantizedWeight, stacks_halves: bool) -> Packing:
    """`stacks_halves` decides where the weight does not know its own `halves`."""
    dtype = formats.exponents_as_bytes(weight.scales).dtype
    scales = next(name for name, each in _SCALES.items() if each == dtype)
    return Packing(weight.format, scales, stacks_halves if weight.halves is None else weight.halves)


def saved_packing(keys: Container[str], projection: str) -> Packing | None:
    """That of the projection among the keys of a `state_dict`, if it is quantised there."""
    return next((each for each in _PACKINGS if all(key in keys for key in each.keys(projection))), None)


def pack(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The data and the scales as they are stored. They are views, unless the weight is not contiguous."""
    data = weight.data.detach().contiguous()
    data = data if weight.format == "int4" else data.view(torch.uint8)
    if weight.format == "mxfp4":
        data = data.view(*data.shape[:2], -1, GROUP // 2)
    scales = weight.scales.detach().contiguous()
    return data, scales.flatten().view(torch.uint8).view(*scales.shape[:2], -1)


def fp8_weight(data: Tensor, scale_inv: Tensor, stacks_halves: bool) -> QuantizedWeight:
    """From the two parameters of a projection of transformers' `FP8Experts`, which may also be in MXFP4."""
    if data.itemsize > 1:
        raise ValueError(f"the fp8 weights were cast to {data.dtype}: give from_pretrained a dtype, and do not cast")
    # transformers marks both as trainable, though nothing gives them gradients. Some checkpoints have 16-bit scales.
    data, scales = data.detach(), scale_inv.detach().float() if scale_inv.itemsize == 2 else scale_inv.detach()
    weight = _quick_weight(data, scales, None)
    return weight if weight.halves is not None else _quick_weight(data, scales, stacks_halves)


def _quick_weight(data: Tensor, scales: Tensor, halves: bool | None) -> QuantizedWeight:
    """A `QuantizedWeight` for one call. Each combination of shapes, dtypes and devices is checked only once."""
    if is_compiling() or type(data.shape[0]) is not int:
        return QuantizedWeight(data, scales, halves=halves)
    key = data.shape, data.dtype, data.device, scales.shape, scales.dtype, scales.device, halves
    try:
        halves = _halves_of_checked[key]
    except KeyError:
        halves = _halves_of_checked[key] = QuantizedWeight(data, scales, halves=halves).halves
    weight = object.__new__(QuantizedWeight)
    vars(weight).update(data=data, scales=scales, halves=halves)
    return weight
