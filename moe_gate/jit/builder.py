"""Takes builds from the cache, and compiles the missing ones side by side."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from moe_gate.jit import cache, driver, toolchain, trial
from moe_gate.jit.jobs import jobs, parallel_compilers
from moe_gate.jit.recipe import Build, content_key
from moe_gate.jit.toolchain import BuildError


def build(builds: Sequence[Build], on_done: Callable[[Build], None] | None = None) -> list[Path]:
    """The path of each build's library. The compiler's output lies beside it, with the suffix `.log`.

    `on_done` is called on this thread as each build becomes ready, cached ones included.
    """
    keys = [content_key(each) for each in builds]
    distinct = dict(zip(keys, builds, strict=True))
    libraries = {key: library for key, each in distinct.items() if (library := find_cached(key, each.arch))}

    def report(ready: str) -> None:
        for key, each in zip(keys, builds, strict=True):
            if on_done and key == ready:
                on_done(each)

    for key in libraries:
        report(key)
    missing = [key for key in distinct if key not in libraries]
    limit = parallel_compilers() if missing else 0
    running: dict[Future[Path], str] = {}
    while missing or running:
        while missing and len(running) < limit:
            key = missing.pop(0)
            running[jobs.start(distinct[key])] = key
        for job in wait(running, return_when=FIRST_COMPLETED).done:
            key = running.pop(job)
            libraries[key] = job.result()
            report(key)
    return [libraries[key] for key in keys]


def load(builds: Sequence[Build]) -> list[ctypes.CDLL]:
    """Each build's library, loaded with its symbols kept to itself."""
    paths = build(builds)
    try:
        return [ctypes.CDLL(_name_for_dlopen(path), mode=ctypes.RTLD_LOCAL) for path in paths]
    except OSError as error:
        raise BuildError(
            f"Could not load {error}. If it was built on a newer system, or its folder is mounted noexec, "
            "set MOE_GATE_CACHE to another folder."
        ) from error


def obstacle(builds: Sequence[Build]) -> str | None:
    """None if every build is cached or can be compiled, and the driver can run it. Else the cause, and its remedy."""
    try:
        for each in builds:
            if library := find_cached(content_key(each), each.arch):
                version, subject = cache.nvcc_version(library), f"The cached library {library}"
            else:
                nvcc = trial.find_nvcc(each.arch)
                version, subject = nvcc.version, f"What {nvcc.path} builds"
            if not driver.runs(version, each.arch):
                return driver.complaint(subject, version, each.arch)
    except BuildError as error:
        return str(error)
    return None


def find_cached(key: str, arch: str) -> Path | None:
    """The library of the nvcc that would build it. If no nvcc works and suits the driver, the newest that suits it.

    A library of the preferred nvcc is taken without a trial of that nvcc.
    """
    toolchain.require_linux()
    too_new = []
    for nvcc in toolchain.installed_nvccs(arch):
        if not driver.runs(nvcc.version, arch):
            too_new.append(nvcc.version)
        elif (library := cache.find(key, nvcc.version.__eq__)) or trial.works(nvcc, arch):
            return library
    suitable = cache.find(key, lambda version: driver.runs(version, arch))
    return suitable or cache.find(key, lambda version: version in too_new or not too_new)


@functools.cache
def _name_for_dlopen(path: Path) -> str:
    """dlopen expands `$LIB` and its like. It also knows a library by its name, so the descriptor stays open."""
    return f"/proc/self/fd/{os.open(path, os.O_RDONLY)}" if "$" in str(path) else str(path)
