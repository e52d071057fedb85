"""Lets CUDA graphs share the decode kernel's workspaces, which kernels/common/workspace.cuh lends."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_OWN, _SHARED = 0, 1  # `kSharedWorkspace`, in kernels/router/decode.cuh

pool_workspace: ContextVar[int] = ContextVar("pool_workspace", default=_OWN)
"""What a launch passes in place of an address, to get its workspace from the pool."""


@contextlib.contextmanager
def share_workspaces() -> Iterator[None]:
    """The CUDA graphs that this thread captures in the block share the router's scratch memory.

    Never replay two of them at the same time, as is also the rule for graphs that share a memory pool.
    """
    token = pool_workspace.set(_SHARED)
    try:
        yield
    finally:
        pool_workspace.reset(token)
