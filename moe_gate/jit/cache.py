"""Where libraries are kept, and how a whole one is told from a damaged one.

An entry is `<folder>/<content key>/nvcc-<version>.so`, with the compiler's `.log` beside it. A library ends with its
own checksum and arrives by one rename, so builders that race need no lock to leave a whole one.
Reading takes no lock and writes nothing, so a cache may be read-only or copied from another machine.
"""

import hashlib
import os
import re
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from moe_gate.jit.toolchain import BuildError, version_order

with suppress(ImportError):  # Windows has none, and builds nothing.
    import fcntl

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LOCK_PATIENCE_SECONDS = 300  # Longer than any build. The holder may have been stopped, or its node lost.


def folders() -> Iterator[Path]:
    """The folders to read, in order. The last is the first that can be written, and takes new entries."""
    chosen = os.environ.get("MOE_GATE_CACHE")
    for folder in filter(None, (chosen, platformdirs.user_cache_dir("moe_gate"))):
        path = Path(os.path.abspath(os.path.expanduser(folder)))
        yield path
        if _is_writable(path):
            return
    yield _private_temporary_folder()


def find(key: str, accept: Callable[[str], bool]) -> Path | None:
    """A whole library, from the newest version of nvcc that `accept` takes."""
    for folder in folders():
        for entries in (key, f"{key}.user-*"):
            with suppress(OSError):
                libraries = [path for path in folder.glob(f"{entries}/nvcc-*.so") if nvcc_version(path)]
                for library in sorted(libraries, key=lambda path: version_order(path.stem), reverse=True):
                    if accept(nvcc_version(library)) and is_whole(library):
                        return library
    return None


def nvcc_version(library: Path) -> str:
    """Empty for a file that is not named as a library is."""
    match = re.fullmatch(r"nvcc-(\d+\.\d+\.\d+)", library.stem)
    return match[1] if match else ""


def make_destination(key: str, version: str) -> Path:
    """Where a new library belongs. An entry that another user began may be closed to us, and then we get our own."""
    *_, writable = folders()
    for entry in (writable / key, writable / f"{key}.user-{os.getuid()}"):
        try:
            entry.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BuildError(f"Could not write to the cache ({error}). Set MOE_GATE_CACHE to another.") from error
        if os.access(entry, os.R_OK | os.W_OK | os.X_OK):
            break
    return entry / f"nvcc-{version}.so"


def is_whole(library: Path) -> bool:
    """Checked before every load, because mapping a truncated library kills the process with SIGBUS."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def publish(built: Path, library: Path) -> None:
    """Appends the checksum, which the dynamic loader ignores."""
    content = built.read_bytes()
    write(library, content + hashlib.sha256(content).digest())


def write(path: Path, content: bytes) -> None:
    """Renaming shows a reader all or nothing, and leaves the old file intact for any process that has it mapped."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def lock(library: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Saves processes from compiling the same library. Where locks are refused, each goes ahead without one.

    A POSIX lock dies with its holder and, unlike `flock`, is not inherited by a forked child.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(library.with_suffix(".lock").open("ab", buffering=0))
            for attempt in range(10 * _LOCK_PATIENCE_SECONDS):
                with suppress(BlockingIOError):
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if attempt == 0:
                    on_wait()
                time.sleep(0.1)
        yield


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
