"""A build as a value, and the content key that names it in the cache."""

import hashlib
import json
import platform
import posixpath
import re
from dataclasses import dataclass

from moe_gate.jit import toolchain

BASE_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-Xptxas=-v",
    "-shared",
    # With its own runtime, a library needs only the driver and does not care which CUDA torch was built for.
    "-cudart=static",
    # One process loads many instances of the same templates. Each must keep its own statics and kernel stubs.
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-gnu-unique",
    "-Xlinker=--exclude-libs=ALL,-Bsymbolic,--as-needed,--strip-all",
)

# Unanchored and tolerant of escaped quotes, so that it also finds an include inside a generator's string literal.
_INCLUDE = re.compile(r'#\s*include\s*\\?["<]([\w./+-]+)')


@dataclass(frozen=True)
class Build:
    """Everything that decides the content of one shared library."""

    name: str
    """For people: it appears in messages, and is no part of the key."""
    source: str
    """CUDA C++. `kernels/` and CUTLASS are on the include path. Only default-visibility symbols are exported."""
    arch: str
    """The one architecture to compile for, such as `"sm_90a"` or `"sm_80"`.

    A virtual one, such as `"compute_80"`, gives PTX alone, which the driver compiles for that card or any newer.
    """
    flags: tuple[str, ...] = ()
    """Further flags for nvcc."""
    generator: str = ""
    """A Python script whose output becomes `generated.cuh`. It runs in a child process, on a cache miss only.

    Its text is in the key, and the modules that it imports are not: it should import only CUTLASS.
    """

    def __post_init__(self) -> None:
        check_arch(self.arch)


def check_arch(arch: str, name: str = "arch") -> None:
    if not re.fullmatch(r"sm_\d{2,3}[af]?|compute_\d{2,3}", arch):
        raise ValueError(f"{name}={arch!r} must name a GPU architecture, such as 'sm_90a', 'sm_80' or 'compute_80'")


def capability_of(arch: str) -> tuple[int, int]:
    return divmod(int(arch.partition("_")[2].rstrip("af")), 10)


def runs_on(arch: str, capability: tuple[int, int]) -> bool:
    """PTX runs on any later card, machine code within its major version, and an "a" build on its own card alone."""
    built_for = capability_of(arch)
    if arch.endswith("a"):
        return built_for == capability
    return built_for <= capability and (arch.startswith("compute_") or built_for[0] == capability[0])


def nvcc_flags(build: Build) -> list[str]:
    """Every flag but those that hold a path of this machine."""
    virtual = build.arch.replace("sm_", "compute_")
    return [*BASE_FLAGS, f"-gencode=arch={virtual},code={build.arch}", *build.flags]


def content_key(build: Build) -> str:
    """The same on every machine. The cache adds nvcc's version, which a machine without nvcc cannot know."""
    content = [
        build.source,
        build.generator,
        nvcc_flags(build),
        _included_headers(f"{build.source}\n{build.generator}"),
        toolchain.find_cutlass().version,
        platform.machine(),
    ]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _included_headers(source: str) -> dict[str, str]:
    """The text of each of our headers that `source` reaches, so that an edit rebuilds only what it affects."""
    root = toolchain.kernels_folder()
    headers: dict[str, str] = {}

    def visit(text: str, folder: str) -> None:
        for include in _INCLUDE.findall(text):
            for name in map(posixpath.normpath, (posixpath.join(folder, include), include)):
                if name not in headers and not name.startswith(("/", "..")) and (root / name).is_file():
                    headers[name] = (root / name).read_text(encoding="utf-8")
                    visit(headers[name], posixpath.dirname(name))

    visit(source, "")
    return headers
