"""`QuantizedWeight`: the experts' weights in fp8, MXFP4 or int4, as checkpoints ship them."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from moe_gate import formats
from moe_gate.formats import BLOCK, FORMATS, GROUP
from moe_gate.settings import check_choice, check_flag, check_type

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A frozen `[experts, outputs, inputs]` weight. It holds the given tensors themselves, and copies nothing.

    The dtype of `data` decides the format. `outputs` and `inputs` are multiples of 32.

    Args:
        data: For "fp8", float8_e4m3fn `[experts, outputs, inputs]`. For "mxfp4", uint8 or int8
            `[experts, outputs, inputs / 2]` or `[experts, outputs, inputs / 32, 16]`. For "int4", int32
            `[experts, outputs, inputs / 8]`. The first input is in the lowest four bits.
        scales: For "fp8", float32 or e8m0 `[experts, ceil(outputs / 128), ceil(inputs / 128)]`. For "mxfp4", e8m0
            `[experts, outputs, inputs / 32]`. For "int4", bfloat16 or float16 of that shape. e8m0 is float8_e8m0fnu
            or uint8.
        halves: For "fp8": the first and the second half of the outputs have blocks of their own, as the gate and the
            up matrix have in a checkpoint. The shape of `scales` tells, unless `outputs % 256` is 192. There a
            layer takes it to be true for a gated `up_proj` and false otherwise, and any other use needs it stated.
    """

    data: Tensor
    scales: Tensor
    _: KW_ONLY
    halves: bool | None = None

    def __post_init__(self) -> None:
        check_type("data", self.data, Tensor, "a tensor")
        check_type("scales", self.scales, Tensor, "a tensor")
        name = formats.format_of(self.data.dtype)
        if name is None:
            raise ValueError(
                f"data has dtype {self.data.dtype}, but must be torch.float8_e4m3fn for fp8, torch.uint8 or torch.int8 "
                "for mxfp4, or torch.int32 for int4"
            )
        self._check_data(name)
        self._check_scales(name)

    @property
    def format(self) -> str:
        """One of "fp8", "mxfp4" and "int4"."""
        return formats.format_of(self.data.dtype) or ""

    @property
    def shape(self) -> torch.Size:
        """`[experts, outputs, inputs]`."""
        return torch.Size(formats.weight_shape(self.data))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    @classmethod
    def quantize(cls, tensor: Tensor, format: str, *, halves: bool = False) -> "QuantizedWeight":
        """Rounds `[experts, outputs, inputs]` floats to the nearest weights of a format, one expert at a time."""
        check_choice("format", format, tuple(FORMATS))
        halves = check_flag("halves", halves) and format == "fp8"
        _check_floats("tensor", tensor)
        scales_dtype = formats.scales_dtype(format, tensor.dtype)
        experts, outputs, inputs = tensor.shape
        data = tensor.new_empty(experts, outputs, inputs // FORMATS[format].per_element, dtype=FORMATS[format].data[0])
        scales = tensor.new_empty(experts, *formats.scales_shape(format, outputs, inputs, halves), dtype=scales_dtype)
        return cls(data, scales, halves=halves).copy_(tensor)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """`[experts, outputs, inputs]`, each weight rounded once."""
        check_choice("dtype", dtype, _FLOATS)
        result, halves = torch.empty(self.shape, dtype=dtype, device=self.device), stated_halves(self)
        for expert in range(0 if result.is_meta else len(result)):
            result[expert] = formats.dequantize(self.data[expert], self.scales[expert], halves, dtype)
        return result

    @torch.no_grad()
    def copy_(self, other: "QuantizedWeight | Tensor") -> "QuantizedWeight":
        """Overwrites this weight in place, so that a captured CUDA graph sees the change. Floats are quantised."""
        if not isinstance(other, QuantizedWeight):
            _check_floats("other", other)
        if other.shape != self.shape:
            raise ValueError(f"other has shape {list(other.shape)}, but must be {list(self.shape)}")
        if isinstance(other, QuantizedWeight):
            self._copy_quantized(other)
        elif not self.data.is_meta:
            halves = stated_halves(self)
            if not all(matrix.float().isfinite().all() for matrix in other):
                raise ValueError("the weights hold NaN or an infinity in float32, which cannot be quantised")
            for expert, matrix in enumerate(other):
                data, scales = formats.quantize(self.format, matrix.to(self.device), self.scales.dtype, halves)
                self.data[expert].copy_(data.view(self.data.dtype).view_as(self.data[expert]))
                self.scales[expert].copy_(scales)
        return self

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The weight on another device."""
        check_type("device", device, torch.device | str | int, "a device")
        return QuantizedWeight(self.data.to(device), self.scales.to(device), halves=self.halves)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format!r}, shape={list(self.shape)}, device={str(self.device)!r})"

    def _copy_quantized(self, other: "QuantizedWeight") -> None:
        mine, theirs = formats.exponents_as_bytes(self.scales), formats.exponents_as_bytes(other.scales)
        if (other.format, theirs.dtype) != (self.format, mine.dtype):
            raise ValueError(
                f"other is {other.format} with {other.scales.dtype} scales, "
                f"but must be {self.format} with {self.scales.dtype} scales"
            )
        if other.halves is not None and stated_halves(self) != other.halves:
            raise ValueError(f"other has halves={other.halves}, but must have halves={self.halves}")
        self.data.copy_(other.data.view(self.data.dtype).reshape(self.data.shape))
        mine.copy_(theirs)

    def _check_data(self, name: str) -> None:
        shape = self.data.shape
        in_blocks = name == "mxfp4" and len(shape) == 4 and shape[3] == GROUP // 2
        if not (len(shape) == 3 or in_blocks) or 0 in shape:
            width = "inputs" if name == "fp8" else f"inputs / {FORMATS[name].per_element}"
            raise ValueError(f"data has shape {list(shape)}, but for {name} must be [experts, outputs, {width}]")
        _check_sizes("data", formats.weight_shape(self.data))

    def _check_scales(self, name: str) -> None:
        scales, (experts, outputs, inputs) = self.scales, formats.weight_shape(self.data)
        if scales.dtype not in FORMATS[name].scales:
            allowed = " or ".join(map(str, FORMATS[name].scales))
            raise ValueError(f"scales has dtype {scales.dtype}, but for {name} must be {allowed}")
        if scales.device != self.data.device:
            raise ValueError(f"scales is on {scales.device}, but must be on {self.data.device} with data")
        halves = None if self.halves is None else check_flag("halves", self.halves)
        can_halve = name == "fp8" and outputs % (2 * GROUP) == 0
        if halves and not can_halve:
            raise ValueError(f"halves=True needs fp8 and a multiple of 64 outputs, and this is {name} with {outputs}")
        if not can_halve or outputs % (2 * BLOCK) == 0:  # The blocks are the same either way.
            halves = False
        choices = (False, True) if halves is None else (halves,)
        shapes = [(experts, *formats.scales_shape(name, outputs, inputs, each)) for each in choices]
        fitting = [each for each, shape in zip(choices, shapes, strict=True) if scales.shape == shape]
        if not fitting:
            expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise ValueError(
                f"scales has shape {list(scales.shape)}, but for {name} weights of {[experts, outputs, inputs]} "
                f"must be {expected}"
            )
        object.__setattr__(self, "halves", fitting[0] if len(fitting) == 1 else None)


def stated_halves(weight: QuantizedWeight) -> bool:
    """For a use that cannot tell whether the weight is a gated `up_proj`."""
    if weight.halves is None:
        raise ValueError(
            f"scales of shape {list(weight.scales.shape)} can tile {weight.shape[1]} outputs in two ways. Give "
            "QuantizedWeight halves=True if it joins a checkpoint's gate and up matrices, and otherwise halves=False"
        )
    return weight.halves


def _check_floats(name: str, tensor: Tensor) -> None:
    check_type(name, tensor, Tensor, "a tensor")
    if tensor.dtype not in _FLOATS or tensor.ndim != 3 or 0 in tensor.shape:
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be floats [experts, outputs, inputs]"
        )
    _check_sizes(name, tuple(tensor.shape))


def _check_sizes(name: str, shape: tuple[int, ...]) -> None:
    if shape[1] % GROUP or shape[2] % GROUP:
        raise ValueError(f"{name} has {shape[1]} outputs and {shape[2]} inputs, but both must be multiples of {GROUP}")
