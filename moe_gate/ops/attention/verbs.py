"""`attend`."""

from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.cuda import attention as kernel
from moe_gate.ops.attention import operators
from moe_gate.ops.autocast import autocast
from moe_gate.ops.backend import on_kernels
from moe_gate.ops.checks import FLOATS, INDEX_DTYPES, check_operand, check_tensor
from moe_gate.options import AttentionOptions
from moe_gate.reference.precision import working_dtype
from moe_gate.settings import check_flag, check_integer, named, plain


@overload
def attend(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def attend(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
def attend(  # type: ignore[misc]  # The overloads do not repeat the options.
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int = 128,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T) @ v` for each head. A query that sees no key gets zeros.

    Args:
        q: `[batch, length, heads, head_dim]`, or packed `[rows, heads, head_dim]`.
        k: Likewise. Query head `h` reads key head `h // (query heads / key heads)`.
        v: As `k`, but for its head size, which is the result's.
        causal: A query sees no later key, the last query being aligned with the last key.
        window: A query sees its last `window` keys, itself included. It implies `causal`.
        scale: Positive, and by default `head_dim ** -0.5`.
        cu_seqlens_q: `[sequences + 1]`: where each packed sequence begins, and where the last ends. So is
            `cu_seqlens_k`. Rows outside every sequence get zeros.
        seqused_k: `[sequences]`: use only this many of each sequence's keys, whatever the others hold.
        sinks: `[query heads]`: one more logit in each row, not scaled, and with no value.
        blocks: `[batch, length, key heads, top_k]`, or packed `[rows, key heads, top_k]`: a query sees only the keys
            of these blocks. An id that is no block's, such as -1, is ignored, and one that is repeated counts once.
        block_size: The keys in a block. Blocks are counted from each sequence's first key.
        return_lse: Also return the log-sum-exp of the scaled scores, `[batch, heads, length]` or `[heads, rows]`.
        backend: "cutlass" runs the kernel or raises, "torch" is plain PyTorch, and "auto" prefers the kernel.
    """
    for name, operand in ("q", q), ("k", k), ("v", v):
        check_tensor(name, operand)
    q, k, v = autocast(q), autocast(k), autocast(v)
    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    check_operands(q, k, v, is_packed)
    causal, window, scale = _checked_settings(causal, window, scale, return_lse)
    lengths = checked_lengths(q, cu_seqlens_q, cu_seqlens_k, seqused_k)
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if sinks is not None:
        check_operand("sinks", sinks, FLOATS, q.device, (q.shape[-2],), "one for each query head")
        sinks = sinks.to(working_dtype(q))
    blocks = None if blocks is None else _checked_blocks(q, k, blocks)
    block_size = check_integer("block_size", block_size, 1, 2**30)
    if is_packed and blocks is not None:
        blocks = blocks[None]
    options = AttentionOptions(*lengths, causal or window is not None, window, scale, sinks, blocks, block_size)

    sizes = q.shape[-1], v.shape[-1], None if blocks is None else block_size
    on_kernel = on_kernels(backend, kernel.obstacle, q.dtype, q.device, *sizes)
    if not (on_kernel or return_lse) and _pytorch_serves(q, k, v, options):
        q, k, v = (_with_dense_heads(operand).transpose(1, 2) for operand in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
    if is_packed:
        out, lse = (each.squeeze(0) for each in operators.attend(q[None], k[None], v[None], on_kernel, *options))
    else:
        out, lse = operators.attend(q, k, v, on_kernel, *options)
    return (out, lse) if return_lse else out


def _pytorch_serves(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    """Whether `scaled_dot_product_attention` means the same, and has a kernel that never holds all the scores."""
    if options.cu_seqlens_q is not None or options.seqused_k is not None or options.window is not None:
        return False
    if options.sinks is not None or options.blocks is not None or v.shape[-1] != k.shape[-1]:
        return False
    if q.numel() == 0 or k.numel() == 0 or (options.causal and q.shape[1] != k.shape[1]):
        return False
    if torch.jit.is_tracing():  # A trace would keep this answer for other lengths.
        return False
    return q.is_cpu or (q.is_cuda and q.dtype in (torch.bfloat16, torch.float16) and q.shape[-1] <= 256)


def _with_dense_heads(operand: Tensor) -> Tensor:
    """For a strided last dimension, `scaled_dot_product_attention` would hold all the scores."""
    return operand if operand.stride(-1) == 1 else operand.clone(memory_format=torch.contiguous_format)


def check_operands(q: Tensor, k: Tensor, v: Tensor, is_packed: bool) -> None:
    device = q.device
    check_operand("q", q, FLOATS, device)
    check_operand("k", k, (q.dtype,), device)
    check_operand("v", v, (q.dtype,), device)
    queries, keys = q.shape, k.shape
    if len(queries) != (3 if is_packed else 4) or queries[-1] == 0 or queries[-2] == 0:
        raise ValueError(
            f"q has shape {list(queries)}, but must be [batch, length, heads, head_dim], or [rows, heads, head_dim] "
            "with cu_seqlens_q and cu_seqlens_k, with heads and head_dim at least 1"
        )
    if len(keys) != len(queries) or keys[:-3] != queries[:-3] or keys[-1] != queries[-1]:
        raise ValueError(f"k has shape {list(keys)}, but may differ from q's {list(queries)} only in length and heads")
    if keys[-2] == 0 or queries[-2] % keys[-2]:
        raise ValueError(f"k has {keys[-2]} heads, but their number must divide q's {queries[-2]}")
    if v.shape[:-1] != keys[:-1] or v.shape[-1] == 0:
        raise ValueError(f"v has shape {list(v.shape)}, but must be k's {list(keys)} with any head size from 1")


def _checked_settings(
    causal: bool, window: int | None, scale: float | None, return_lse: bool
) -> tuple[bool, int | None, float | None]:
    check_flag("return_lse", return_lse)
    if scale is not None and not (isinstance(scale := plain(scale), int | float) and 1e-30 < scale < 1e30):
        raise ValueError(f"{named('scale', scale)} must be a positive number between 1e-30 and 1e30, or None")
    return check_flag("causal", causal), None if window is None else check_integer("window", window, 1), scale


def _checked_blocks(q: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    check_operand("blocks", blocks, INDEX_DTYPES, q.device)
    rows = (*q.shape[:-2], k.shape[-2])
    if blocks.shape[:-1] != rows or blocks.shape[-1] == 0:
        raise ValueError(
            f"blocks has shape {list(blocks.shape)}, but must be [{', '.join(map(str, rows))}, top_k]: at least one "
            "id for each query and key head"
        )
    return _as_int32(blocks)


def _as_int32(integers: Tensor) -> Tensor:
    return integers if integers.dtype == torch.int32 else integers.clamp(-1, 2**31 - 1).int()  # so that none wraps


def checked_lengths(
    q: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """All three as int32."""

    def checked(name: str, lengths: Tensor, size: int) -> Tensor:
        check_operand(name, lengths, INDEX_DTYPES, q.device, (size,))
        return _as_int32(lengths)

    sequences = q.shape[0]
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        if cu_seqlens_q is None or cu_seqlens_k is None:
            raise ValueError("packed sequences need both cu_seqlens_q and cu_seqlens_k")
        check_tensor("cu_seqlens_q", cu_seqlens_q)
        sequences = max(cu_seqlens_q.numel() - 1, 0)
        cu_seqlens_q = checked("cu_seqlens_q", cu_seqlens_q, sequences + 1)
        cu_seqlens_k = checked("cu_seqlens_k", cu_seqlens_k, sequences + 1)
    return cu_seqlens_q, cu_seqlens_k, None if seqused_k is None else checked("seqused_k", seqused_k, sequences)
