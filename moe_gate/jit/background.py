"""Builds that nothing waits for yet."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from moe_gate.jit import process
from moe_gate.jit.builder import find_cached
from moe_gate.jit.jobs import jobs
from moe_gate.jit.recipe import Build, content_key


def build_in_background(builds: Iterable[Build]) -> None:
    """Compiles in order, silently and without waiting, those of `builds` that no cache holds.

    `load` and `build` join one that is running, and start at once one that is still queued or that failed.
    The compilers end with this process. `MOE_GATE_BACKGROUND_BUILDS=0` makes this function do nothing.
    """
    if os.environ.get("MOE_GATE_BACKGROUND_BUILDS") == "0":
        return
    with suppress(RuntimeError):  # No toolchain, or no thread: at the system's limit, or while the interpreter exits.
        # The caller reads the cache, since a thread that did would take the GIL from the launches that follow.
        if missing := [build for build in builds if not find_cached(content_key(build), build.arch)]:
            threading.Thread(target=_start_all, args=(missing,), name="moe_gate background builds", daemon=True).start()


def _start_all(builds: list[Build]) -> None:
    with jobs.background_turn:
        for build in builds:
            with suppress(Exception):  # The call that needs this build will meet the same error, and raise it.
                jobs.wait_for_spare_room()
                with process.no_fork:
                    if build not in jobs.failed and not find_cached(content_key(build), build.arch):
                        jobs.start(build, quiet=True)
