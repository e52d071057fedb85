"""The compilers that this process runs: one for each library, and no more than the machine has room for."""

import os
import re
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from moe_gate.jit import cache, trial
from moe_gate.jit.compiler import compile_once
from moe_gate.jit.recipe import Build, content_key

_BYTES_PER_COMPILER = 3_500_000_000  # nvcc's peak on one CUTLASS GEMM


class Jobs:
    """Each job has a daemon thread, because an executor's threads would delay the interpreter's exit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child has none of its parent's threads, and so none of its jobs."""
        self._changed = threading.Condition()
        self._running: dict[Path, Future[Path]] = {}
        self.failed: set[Build] = set()
        self.background_turn = threading.Lock()  # Only its holder may wait for spare room, and then take it.

    def start(self, build: Build, *, quiet: bool = False) -> Future[Path]:
        """Starts at once, or returns the job that is already building the same library."""
        nvcc = trial.find_nvcc(build.arch)
        library = cache.make_destination(content_key(build), nvcc.version)
        say = (lambda _: None) if quiet else _say
        job: Future[Path] = Future()

        def work() -> None:
            failure = None
            try:
                compile_once(build, nvcc, library, say)
            except Exception as error:
                failure = error
                self.failed.add(build)
            with self._changed:
                del self._running[library]
                self._changed.notify_all()
            if failure:
                job.set_exception(failure)
            else:
                job.set_result(library)

        with self._changed:
            if library not in self._running:
                threading.Thread(target=work, name="moe_gate compiler", daemon=True).start()
                self._running[library] = job
                return job
            running = self._running[library]
        say(f"waiting for {build.name}, which is compiling in the background")
        return running

    def wait_for_spare_room(self) -> None:
        """Half of the cores stay the user's. Niceness would not do: it cannot be undone when a call joins a build."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._running) < parallel_compilers(fraction_of_cores=0.5))


def parallel_compilers(fraction_of_cores: float = 1) -> int:
    cores = int(len(os.sched_getaffinity(0)) * fraction_of_cores)
    return max(1, min(cores, _free_memory() // _BYTES_PER_COMPILER))


def _free_memory() -> int:
    """In bytes. A container sees its host's memory in /proc, so its own limit counts too."""
    limits = []
    with suppress(OSError):
        limits += [1024 * int(kb) for kb in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(limits, default=0)


def _say(message: str) -> None:
    # One write for each line, so that builds side by side do not interleave.
    sys.stderr.write(f"moe_gate: {message}\n")
    sys.stderr.flush()


jobs = Jobs()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=jobs.forget)
