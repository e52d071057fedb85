"""Where libraries are kept, and how a whole one is told from a damaged one.

An entry is `<folder>/<content key>/nvcc-<version>.so`, with its `.sha256` and the compiler's `.log` beside it.
Reading takes no lock and writes nothing, so a cache may be read-only or copied from another machine.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from moe_gate.jit.toolchain import BuildError, version_order


def folders() -> Iterator[Path]:
    """The folders to read, in order. The last is the first that can be written, and takes new entries."""
    chosen = os.environ.get("MOE_GATE_CACHE")
    for folder in filter(None, (chosen, platformdirs.user_cache_dir("moe_gate"))):
        path = Path(os.path.abspath(os.path.expanduser(folder)))
        yield path
        if _is_writable(path):
            return
    yield _private_temporary_folder()


def find(key: str, nvcc_version: str | None) -> Path | None:
    """A whole library from this version of nvcc or, given none, from the newest."""
    for folder in folders():
        try:
            libraries = list((folder / key).glob(f"nvcc-{nvcc_version or '*'}.so"))
        except OSError:
            continue
        for library in sorted(libraries, key=lambda path: version_order(path.stem), reverse=True):
            if is_whole(library):
                return library
    return None


def destination(key: str, nvcc_version: str) -> Path:
    """Where a new library belongs."""
    *_, writable = folders()
    return writable / key / f"nvcc-{nvcc_version}.so"


def is_whole(library: Path) -> bool:
    """Checked before every load, because mapping a truncated library kills the process with SIGBUS."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library)
    except OSError:
        return False


def publish(built: Path, library: Path) -> None:
    """Moves `built` into place. Renaming leaves the old file intact for any process that has it mapped."""
    library.with_suffix(".sha256").write_bytes(_digest(built))
    built.replace(library)


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_writable(folder: Path) -> bool:
    """Whether `folder` takes files or can be made, without making it."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def _private_temporary_folder() -> Path:
    """Its name is predictable and its libraries get executed, so nobody else may be able to write there."""
    folder = Path(tempfile.gettempdir()) / f"moe_gate-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise BuildError(f"No cache folder can be written ({error}). Set MOE_GATE_CACHE to one.") from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise BuildError(f"The cache {folder} is not private to this user. Remove it, or set MOE_GATE_CACHE.")
    return folder
