"""The attention kernels, at each size of head and of block that has libraries of its own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gate import ops
from moe_gate.check.case import FLOAT32, Case, Gap, Target, close, equal, leaves
from moe_gate.cuda.attention import backward, block_builds, forward, limit_obstacle
from moe_gate.cuda.attention.blocks import sections
from moe_gate.cuda.attention.schedule import (
    SCHEDULERS,
    TILINGS,
    Tiling,
    deterministic_algorithms,
    force_attention_schedule,
    tiling_for,
)

_HEADS, _KEY_HEADS = 16, 4


def cases(dtype: torch.dtype, arch: str) -> list[Case]:
    if reason := limit_obstacle(arch, dtype):
        return [Case("attention", "any", reason)]
    comparisons = {
        "three schedulers": (compare_batch, [forward]),
        "packed": (compare_packed, [forward]),
        "split keys": (compare_split, [forward]),
        "gradients": (compare_gradients, [forward, backward]),
        "packed gradients, deterministic": (compare_packed_gradients, [forward, backward]),
    }
    dense = [
        Case(
            "attention",
            f"heads of {tiling.name}: {name}",
            partial(compare, tiling=tiling),
            tuple(kernel.build(dtype, tiling) for kernel in kernels),
        )
        for tiling in TILINGS
        for name, (compare, kernels) in comparisons.items()
    ]
    return dense + [
        Case(
            "attention",
            f"heads of {tiling.head_dim}: blocks of {tiling.block_size}",
            partial(compare_blocks, tiling=tiling),
            tuple(block_builds(*tiling)),
        )
        for tiling in sections.tilings(dtype)
    ]


def compare_batch(target: Target, tiling: Tiling) -> Iterator[Gap]:
    operands = _operands(target, (9, 199), (9, 333), tiling)  # more tiles than SMs
    masks: list[dict[str, Any]] = [{"window": 150}, {}, {"causal": True}]
    for scheduler, mask in zip(SCHEDULERS, masks, strict=False):
        with force_attention_schedule(scheduler, 1):
            gaps = _gaps(target, operands, **mask)
        yield from gaps


def compare_packed(target: Target, tiling: Tiling) -> list[Gap]:
    return _gaps(target, _operands(target, (207,), (342,), tiling), causal=True, **_packing(target))


def compare_split(target: Target, tiling: Tiling) -> list[Gap]:
    used, operands = torch.tensor([48, 1031, 300], device=target.device), _operands(target, (3, 1), (3, 1031), tiling)
    with force_attention_schedule(splits=3):
        return _gaps(target, operands, seqused_k=used, sinks=4 * target.normal(_HEADS))


def compare_gradients(target: Target, tiling: Tiling) -> list[Gap]:
    operands = _operands(target, (50, 37), (50, 130), tiling)  # enough tiles for each to take all heads of its keys
    return _gradient_gaps(target, operands, window=100)[1]


def compare_packed_gradients(target: Target, tiling: Tiling) -> list[Gap]:
    operands, options = _operands(target, (207,), (342,), tiling), _packing(target)
    with deterministic_algorithms():
        (first, gaps), (second, _) = (_gradient_gaps(target, operands, causal=True, **options) for _ in range(2))
    return [*gaps, equal("a second run", second, first)]


def compare_blocks(target: Target, tiling: sections.Tiling) -> Iterator[Gap]:
    """Packed sequences, whose slots are sorted, and a step of decoding, whose slots are not."""
    sizes = tiling_for(tiling.head_dim, tiling.head_dim)
    used = torch.tensor([48, 333, 200], device=target.device)
    for queries, keys, lengths in ((207,), (342,), _packing(target)), ((3, 1), (3, 333), {"seqused_k": used}):
        ids = torch.randint(-1, 400 // tiling.block_size + 1, (*queries, _KEY_HEADS, 3)).to(target.device)
        options = {"causal": True, "blocks": ids, "block_size": tiling.block_size, **lengths}
        operands = _operands(target, queries, keys, sizes)
        yield from _gaps(target, operands, **options)
        yield from _gradient_gaps(target, operands, **options)[1]


def _operands(target: Target, queries: tuple[int, ...], keys: tuple[int, ...], tiling: Tiling) -> list[Tensor]:
    q, k = target.normal(*queries, _HEADS, tiling.head_dim), target.normal(*keys, _KEY_HEADS, tiling.head_dim)
    return [q, k, target.normal(*keys, _KEY_HEADS, tiling.value_dim)]


def _packing(target: Target) -> dict[str, Any]:
    q_ends, k_ends = torch.tensor([[0, 0, 0, 5, 8, 207], [0, 0, 2, 9, 9, 342]], device=target.device)
    return {"cu_seqlens_q": q_ends, "cu_seqlens_k": k_ends}


def _gaps(target: Target, operands: list[Tensor], **options: Any) -> list[Gap]:
    q, k, v = operands
    out, lse = ops.attend(q, k, v, return_lse=True, backend=target.backend, **options)
    exact, exact_lse = ops.attend(q.double(), k.double(), v.double(), return_lse=True, backend="torch", **options)
    return [
        close("result", out, exact, target.roundings(2)),  # The probabilities are rounded too.
        close("log-sum-exp", lse[..., None], exact_lse[..., None], 2 * FLOAT32, floor=1),
    ]


def _gradient_gaps(target: Target, operands: list[Tensor], **options: Any) -> tuple[Tensor, list[Gap]]:
    """The gradient of `q`, which alone can vary between runs, and the gaps of all three."""
    q, _, v = operands
    d_out = (q[..., :1] + q[..., : v.shape[-1]]).sin()
    gradients = []
    for (q, k, v), backend in zip(leaves(*operands), (target.backend, "torch"), strict=True):
        out, lse = ops.attend(q, k, v, return_lse=True, backend=backend, **options)
        gradients.append(torch.autograd.grad((out, lse), (q, k, v), (d_out.to(out), d_out[..., 0].mT.to(lse))))
    return gradients[0][0], [
        close(f"the gradient of {name}", actual, exact, target.roundings(4), floor=0.5)
        for name, actual, exact in zip("qkv", *gradients, strict=True)
    ]
