"""The options of a call, as the values that `ops` hands to the reference or to the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor


class RouterOptions(NamedTuple):
    """Those of `route` that are neither tensors nor part of the `Rule`."""

    return_logits: bool = False
    stats: bool = False
    index_dtype: torch.dtype = torch.int64
    batch_invariant: bool = False
    backend: str = "auto"
    weights_dtype: torch.dtype = torch.float32
    """This and the next may be 16-bit. In an eager call without gradients, the kernel then writes that dtype."""
    logits_dtype: torch.dtype = torch.float32
    histogram: bool = False
    """Fill `Routing.histogram`, if there is a selection bias."""


class AttentionOptions(NamedTuple):
    """Those of `attend`, once they are checked."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    causal: bool
    """True wherever there is a window."""
    window: int | None
    scale: float
    sinks: Tensor | None
    """`[heads]`, in the dtype of the log-sum-exp."""
    blocks: Tensor | None = None
    """`[batch, length, key heads, top_k]` int32: the blocks of keys that each query may see."""
    block_size: int = 128


class BlockRouterOptions(NamedTuple):
    """Those of `route_blocks`, once they are checked."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    top_k: int
    block_size: int
    local_blocks: int
    pool: str
