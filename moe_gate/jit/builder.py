"""Takes builds from the cache, and compiles the missing ones side by side."""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

from moe_gate.jit import cache, toolchain
from moe_gate.jit.compiler import compile_once
from moe_gate.jit.recipe import Build, content_key
from moe_gate.jit.toolchain import BuildError

_BYTES_PER_COMPILER = 3_500_000_000  # nvcc's peak on one CUTLASS GEMM


def build(builds: Sequence[Build], on_done: Callable[[Build], None] | None = None) -> list[Path]:
    """The path of each build's library. The compiler's output lies beside it, with the suffix `.log`.

    `on_done` is called on this thread as each build becomes ready, cached ones included.
    """
    keys = [content_key(each) for each in builds]
    libraries = _cached(keys)

    def report(ready: str) -> None:
        for key, each in zip(keys, builds, strict=True):
            if on_done and key == ready:
                on_done(each)

    for key in libraries:
        report(key)
    if missing := {key: each for key, each in zip(keys, builds, strict=True) if key not in libraries}:
        nvcc = toolchain.find_nvcc()
        libraries |= {key: cache.destination(key, nvcc.version) for key in missing}
        pool = ThreadPoolExecutor(_parallel_compilers())
        try:
            jobs = {pool.submit(compile_once, each, nvcc, libraries[key]): key for key, each in missing.items()}
            for job in as_completed(jobs):
                job.result()
                report(jobs[job])
        finally:
            pool.shutdown(cancel_futures=True)
    return [libraries[key] for key in keys]


def load(builds: Sequence[Build]) -> list[ctypes.CDLL]:
    """Each build's library, loaded with its symbols kept to itself."""
    paths = build(builds)
    try:
        return [ctypes.CDLL(str(path), mode=ctypes.RTLD_LOCAL) for path in paths]
    except OSError as error:
        raise BuildError(
            f"Could not load {error}. If it was built on a newer system, or its folder is mounted noexec, "
            "set MOE_GATE_CACHE to another folder."
        ) from error


def obstacle(builds: Sequence[Build]) -> str | None:
    """None if every build is cached or can be compiled, else a message that says what to install."""
    try:
        keys = {content_key(each) for each in builds}
        if len(_cached(list(keys))) < len(keys):
            toolchain.find_nvcc()
    except BuildError as error:
        return str(error)
    return None


def _cached(keys: Sequence[str]) -> dict[str, Path]:
    try:
        version = toolchain.find_nvcc().version
    except BuildError:
        version = None  # A machine that cannot compile takes the work of any nvcc.
    return {key: library for key in keys if (library := cache.find(key, version))}


def _parallel_compilers() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _BYTES_PER_COMPILER))


def _free_memory() -> int:
    """In bytes. A container sees its host's memory in /proc, so its own limit counts too."""
    limits = []
    with suppress(OSError):
        limits += [1024 * int(kb) for kb in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(limits, default=0)
