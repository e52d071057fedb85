"""The attention kernel, at each head size that has a library of its own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gate import ops
from moe_gate.check.case import FLOAT32, Case, Gap, Target, close
from moe_gate.cuda import attention
from moe_gate.cuda.attention.schedule import SCHEDULERS, TILINGS, force_attention_schedule
from moe_gate.cuda.card import HOPPER

_HEADS, _KEY_HEADS = 16, 4


def cases(dtype: torch.dtype, arch: str) -> list[Case]:
    builds = attention.builds([dtype])
    if arch != HOPPER or not builds:
        reason = f"{arch} has no such kernel" if arch != HOPPER else f"it does not take {dtype}"
        return [Case("attention", "any", reason)]
    comparisons = {"three schedulers": compare_batch, "packed": compare_packed, "split keys": compare_split}
    return [
        Case("attention", f"heads of {tiling.head_dim}: {name}", partial(compare, head_dim=tiling.head_dim), (build,))
        for tiling, build in zip(TILINGS, builds, strict=True)
        for name, compare in comparisons.items()
    ]


def compare_batch(target: Target, head_dim: int) -> Iterator[Gap]:
    operands = _operands(target, (9, 199), (9, 333), head_dim)  # more tiles than SMs
    masks: list[dict[str, Any]] = [{"window": 150}, {}, {"causal": True}]
    for scheduler, mask in zip(SCHEDULERS, masks, strict=False):
        with force_attention_schedule(scheduler, 1):
            gaps = _gaps(target, operands, **mask)
        yield from gaps


def compare_packed(target: Target, head_dim: int) -> list[Gap]:
    q_ends, k_ends = torch.tensor([[0, 0, 0, 5, 8, 207], [0, 0, 2, 9, 9, 342]], device=target.device)
    operands = _operands(target, (207,), (342,), head_dim)
    return _gaps(target, operands, causal=True, cu_seqlens_q=q_ends, cu_seqlens_k=k_ends)


def compare_split(target: Target, head_dim: int) -> list[Gap]:
    used = torch.tensor([48, 1031, 300], device=target.device)
    with force_attention_schedule(splits=3):
        return _gaps(target, _operands(target, (3, 1), (3, 1031), head_dim), seqused_k=used)


def _operands(target: Target, queries: tuple[int, ...], keys: tuple[int, ...], head_dim: int) -> list[Tensor]:
    return [target.normal(*shape, head_dim) for shape in ((*queries, _HEADS), *[(*keys, _KEY_HEADS)] * 2)]


def _gaps(target: Target, operands: list[Tensor], **options: Any) -> list[Gap]:
    q, k, v = operands
    out, lse = ops.attend(q, k, v, return_lse=True, backend=target.backend, **options)
    exact, exact_lse = ops.attend(q.double(), k.double(), v.double(), return_lse=True, backend="torch", **options)
    return [
        close("result", out, exact, target.roundings(2)),  # The probabilities are rounded too.
        close("log-sum-exp", lse[..., None], exact_lse[..., None], 2 * FLOAT32, floor=1),
    ]
