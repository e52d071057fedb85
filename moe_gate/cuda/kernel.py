"""`Kernel`: from a header of `kernels/` to its source, its library and a launch."""

import ctypes
import struct
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from moe_gate import jit
from moe_gate.cuda import structs
from moe_gate.cuda.card import device_arch
from moe_gate.interop.torch_internals import current_stream

POOL_EXHAUSTED = 600
"""`kPoolExhausted` in kernels/common/launch.cuh."""

Launcher = Callable[..., None]
"""Launches on the current stream. Its parameters are the fields of the arguments, and then `packed_schedule`."""

# Written out for each struct, as `dataclasses` does, since a plain function takes keywords five times faster than a
# named tuple does. Tracebacks and profiles show the kernel's header as the function's file.
_LAUNCHER = """
def launch({fields}, packed_schedule=None):
    if _status := _run(_pack(_stream(_device), _device, {fields}), packed_schedule):
        _fail(_status)
"""


class LaunchError(RuntimeError):
    """`status` is a `cudaError_t`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Kernel:
    """A header and its launch functions.

    The keyword `combine=(CombineArguments,)` stands for `launch_combine(Queue, CombineArguments const&)`. A second
    struct is the schedule, which the caller packs once for each shape.
    """

    def __init__(self, header: str, *, namespace: str = "moe_gate", **functions: tuple[type, ...]) -> None:
        self.header, self.namespace, self.functions = header, namespace, functions
        self._launchers: dict[tuple[Any, ...], Launcher] = {}

    def build(self, arch: str) -> jit.Build:
        """The library of a header that is no template, and so serves every shape and dtype."""
        return jit.Build(f"the kernels of {self.header}", self.source(), arch)

    def launch(self, function: str, device: int, arguments: tuple[Any, ...]) -> None:
        self.launcher(function, device)(*arguments)

    def launcher(self, function: str, device: int, build: Callable[..., Any] | None = None, *config: Any) -> Launcher:
        """Binds a function once. A template's library is `build(*config)`, and any other header's is `self.build`."""
        if (launcher := self._launchers.get((function, device, config))) is None:
            built = build(*config) if build else self.build(device_arch(torch.device("cuda", device)))
            launcher = self._launchers[function, device, config] = self.bind(function, built, device)
        return launcher

    def source(self, config: str = "", template: str = "") -> str:
        """`config` declares the types that `template`, such as "<Config>", gives to the launch functions."""
        kinds = dict.fromkeys(kind for each in self.functions.values() for kind in each)
        checks = dict.fromkeys(line for kind in kinds for line in structs.assertions(kind))
        exports = [
            f"MOE_EXPORT int run_{name}(Request<{each[0].__name__}> const* request, "
            f"{each[1].__name__ if each[1:] else 'void'} const* schedule) {{\n"
            f"  return run(launch_{name}{template}, *request{', *schedule' if each[1:] else ''});\n}}\n"
            for name, each in self.functions.items()
        ]
        return (
            f'#include "{self.header}"\n#include "common/export.cuh"\n{config}namespace {self.namespace} {{\n'
            f"static_assert(kPoolExhausted == {POOL_EXHAUSTED});\n{''.join([*checks, *exports])}}}\n"
        )

    def bind(self, function: str, build: jit.Build, device: int) -> Launcher:
        """Builds the library if no cache holds it. A launch is then one packing and one foreign call."""
        (library,) = jit.load([build])
        arguments: Any = self.functions[function][0]

        def fail(status: int) -> None:
            library.describe_status.restype = ctypes.c_char_p
            reason = library.describe_status(status).decode()
            raise LaunchError(f"{build.name} of moe_gate failed to launch: {reason}", status)

        request = struct.Struct("Pi0P" + structs.layout(arguments).format)
        scope: dict[str, Any] = {"_run": library[f"run_{function}"], "_pack": request.pack, "_fail": fail}
        scope |= {"_stream": current_stream, "_device": device}
        exec(compile(_LAUNCHER.format(fields=", ".join(arguments._fields)), f"<kernels/{self.header}>", "exec"), scope)
        return scope["launch"]


def with_defaults(launcher: Any, **fields: Any) -> Launcher:
    """`functools.partial`, at no cost for each call. A field that neither this nor the call names is zero."""
    names = launcher.__code__.co_varnames[: launcher.__code__.co_argcount]
    earlier = dict(zip(names[::-1], launcher.__defaults__[::-1], strict=False))
    defaults = tuple(fields.pop(name, earlier.get(name, 0)) for name in names)
    assert not fields, f"no such fields: {fields}"
    return FunctionType(launcher.__code__, launcher.__globals__, argdefs=defaults)


def config_struct(name: str, /, **members: int | str) -> str:
    """A C++ struct of named settings. A string is a type, or a `Dtype`."""

    def declare(member: str, value: int | str) -> str:
        if not isinstance(value, str):
            return f"static constexpr {type(value).__name__} {member} = {str(value).lower()}"
        if value in structs.DTYPE_NAMES.values():
            return f"static constexpr auto {member} = moe_gate::{value}"
        return f"using {member} = {value}"

    return f"struct {name} {{\n" + "".join(f"  {declare(*each)};\n" for each in members.items()) + "};\n"
