"""Runs the generator and nvcc for one build, and leaves the result in the cache."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moe_gate.jit import cache, toolchain
from moe_gate.jit.recipe import Build, nvcc_flags
from moe_gate.jit.toolchain import BuildError, Nvcc

_EXCERPT_LINES = 40


def compile_once(build: Build, nvcc: Nvcc, library: Path) -> None:
    """Builds `library`, unless another process gets there first."""
    from filelock import FileLock  # Slow to import, and a cached start has no use for it.

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The operating system releases this lock when its holder dies, so a killed builder blocks nobody.
        with FileLock(library.with_suffix(".lock")):
            if cache.is_whole(library):
                return
            _say(f"building {build.name} for {build.arch}; this happens once and can take a minute")
            start = time.monotonic()
            _compile_in_scratch(build, nvcc, library)
            _say(f"built {build.name} in {time.monotonic() - start:.1f} s")
    except OSError as error:
        raise BuildError(f"Could not build {build.name} in {library.parent}: {error}") from error


def _compile_in_scratch(build: Build, nvcc: Nvcc, library: Path) -> None:
    # Each attempt gets a new folder, since the nvcc of a killed builder may still be writing to the old one.
    prefix = f"{library.stem}.scratch-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    log = library.with_suffix(".log")
    log.write_text(f"# {build.name}\n", encoding="utf-8")

    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent, ignore_cleanup_errors=True) as name:
        scratch = Path(name)

        def write(filename: str, text: str) -> str:
            for folder in (scratch, library.parent):  # The copy stays, for looking up the log's line numbers.
                (folder / filename).write_text(text, encoding="utf-8")
            return filename

        if build.generator:
            script = write("generator.py", build.generator)
            write("generated.cuh", _run(f"Generating {build.name}", [sys.executable, script], scratch, log))
        command = [*_nvcc_command(build, nvcc), write("source.cu", build.source), "-o", "library.so"]
        _run(f"Compiling {build.name}", command, scratch, log)
        cache.publish(scratch / "library.so", library)


def _nvcc_command(build: Build, nvcc: Nvcc) -> list[str]:
    includes = (".", toolchain.kernels_folder(), *toolchain.find_cutlass().includes)
    command = [str(nvcc.path), *nvcc_flags(build), *(f"-I{folder}" for folder in includes)]
    # PyPI's toolkit keeps the runtime in lib/, while its nvcc looks in lib64/.
    libraries = nvcc.path.parent.parent / "lib"
    if (libraries / "libcudart_static.a").exists():
        command.append(f"-L{libraries}")
    return command


def _run(step: str, command: list[str], scratch: Path, log: Path) -> str:
    """Returns the command's standard output, and adds its diagnostics to the log."""
    result = subprocess.run(
        command,
        cwd=scratch,
        env=_child_environment(scratch),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    diagnostics = result.stderr + (result.stdout if result.returncode else "")
    with log.open("a", encoding="utf-8") as file:
        file.write(f"$ {shlex.join(command)}\n{diagnostics}")
    if result.returncode:
        raise BuildError(f"{step} failed with status {result.returncode}:\n{_excerpt(diagnostics)}\nFull log: {log}")
    return result.stdout


def _child_environment(scratch: Path) -> dict[str, str]:
    # nvcc would take flags from these two that the key knows nothing of.
    hidden_flags = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    return {name: value for name, value in os.environ.items() if name not in hidden_flags} | {
        "TMPDIR": str(scratch),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONIOENCODING": "utf-8",
    }


def _excerpt(diagnostics: str) -> str:
    """From the first error on, or else the end. One template error can fill megabytes."""
    lines = diagnostics.strip().splitlines()
    errors = (number for number, line in enumerate(lines) if re.search(r"\b(error|fatal)\b.*:", line))
    first = next(errors, max(0, len(lines) - _EXCERPT_LINES))
    return "\n".join(line[:500] for line in lines[first : first + _EXCERPT_LINES])


def _say(message: str) -> None:
    # One write for each line, so that builds side by side do not interleave.
    sys.stderr.write(f"moe_gate: {message}\n")
    sys.stderr.flush()
