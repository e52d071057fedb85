"""The kernels' argument structs as named tuples. The compiler checks each against its C++ twin of the same name.

    class CombineArguments(NamedTuple):
        rows: Pointer
        tokens: Int

A struct within a struct is `Annotated[bytes, Inner]`, and its value is `pack(Inner(...))`.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

Pointer = Annotated[int, "P"]
Int64 = Annotated[int, "q"]
Int = Annotated[int, "i"]
"""Also a flag or an enumeration."""
Float = Annotated[float, "f"]

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
"""`Dtype` in kernels/common/dtype.cuh."""
DTYPE_NAMES = {torch.float32: "Dtype::kFloat32", torch.bfloat16: "Dtype::kBFloat16", torch.float16: "Dtype::kFloat16"}


class _Field(NamedTuple):
    name: str
    code: str
    """As in the `struct` module."""
    offset: int
    inner: type | None


def pack(values: tuple[Any, ...]) -> bytes:
    return layout(type(values)).pack(*values)


@functools.cache
def layout(kind: type) -> struct.Struct:
    return struct.Struct("".join(_aligned_code(field.code, field.inner) for field in _fields(kind)) + _alignment(kind))


def assertions(kind: type) -> Iterator[str]:
    """C++ that compiles only if the struct's size, and each field's name, type and offset, are the tuple's."""
    yield f"static_assert(sizeof({kind.__name__}) == {layout(kind).size});\n"
    for name, code, offset, inner in _fields(kind):
        yield f"MOE_FIELD({kind.__name__}, {name}, '{code[-1]}', {offset});\n"
        if inner:
            yield from assertions(inner)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and starting on 16 bytes."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def last_offset(offsets: Tensor) -> int:
    """The address of the int32 that says where the last expert's rows end."""
    return offsets.data_ptr() + 4 * (offsets.numel() - 1) * offsets.stride(0)


def _fields(kind: type) -> Iterator[_Field]:
    codes = ""
    for name, hint in get_type_hints(kind, include_extras=True).items():
        (note,) = hint.__metadata__
        code, inner = (note, None) if isinstance(note, str) else (f"{layout(note).size}s", note)
        codes += _aligned_code(code, inner)
        yield _Field(name, code, struct.calcsize(codes) - struct.calcsize(code), inner)


def _aligned_code(code: str, inner: type | None) -> str:
    return _alignment(inner) + code if inner else code


def _alignment(kind: type) -> str:
    """The code that pads to the struct's widest field."""
    is_wide = any(_alignment(field.inner) == "0q" if field.inner else field.code in "Pq" for field in _fields(kind))
    return "0q" if is_wide else "0i"
