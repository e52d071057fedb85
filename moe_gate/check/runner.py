"""Builds and runs the cases so that one bad kernel costs only its own rows.

A fault spoils a process's CUDA context for good, and a hung kernel cannot be stopped from inside. So cases run in a
child process, which is replaced when it can serve no more.
"""

import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from moe_gate import jit
from moe_gate.check.case import Case, Outcome, Target, failure, judge

_START_SECONDS = 600  # Importing PyTorch from a cold network disk.


def build(builds: Sequence[jit.Build], on_done: Callable[[jit.Build], None] | None = None) -> dict[jit.Build, Outcome]:
    """Builds side by side, and returns what failed."""
    with suppress(jit.BuildError):
        jit.build(builds, on_done)
        return {}
    failed = {}
    for each in builds:  # The first failure stopped the rest.
        try:
            jit.build([each])
        except jit.BuildError as error:
            failed[each] = failure(error)
    return failed


def run(
    cases: Sequence[Case], target: Target, unbuilt: Mapping[jit.Build, Outcome], seconds: float = 120
) -> Iterator[Outcome]:
    """Each case's outcome, in order. One that takes more than `seconds` counts as hung."""
    child = None
    try:
        for case in cases:
            if failed := [unbuilt[each] for each in case.builds if each in unbuilt]:
                yield failed[0]
            elif isinstance(case.compare, str):
                yield judge(case, target)
            else:
                child = child or _Child(target)
                outcome, is_sound = child.judge(case, seconds)
                if not is_sound:
                    child.stop()
                    child = None
                yield outcome
    finally:
        if child:
            child.stop()


class _Child:
    def __init__(self, target: Target) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, target), daemon=True)
        self._process.start()
        theirs.close()
        with suppress(EOFError):
            if self._pipe.poll(_START_SECONDS) and self._pipe.recv():
                return
        self.stop()
        raise ChildProcessError(f"the process that runs the kernels could not start on {target.device}")

    def judge(self, case: Case, seconds: float) -> tuple[Outcome, bool]:
        """The outcome, and whether this child can take another case."""
        try:
            self._pipe.send(case)
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(seconds)
            return Outcome("FAILS", f"its process died with status {self._process.exitcode}"), False
        return Outcome("FAILS", f"no answer in {seconds:g} s"), False

    def stop(self) -> None:
        self._process.kill()
        self._process.join(30)
        self._pipe.close()


def _serve(pipe: Connection, target: Target) -> None:
    with suppress(EOFError, KeyboardInterrupt):
        torch.zeros(1, device=target.device)
        pipe.send(True)
        while True:
            pipe.send((judge(pipe.recv(), target), _is_sound(target.device)))


def _is_sound(device: torch.device) -> bool:
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False
