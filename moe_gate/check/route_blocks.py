"""The kernel of `route_blocks`. Its operands are small integers, so scores are exact, many tie, and ids must match."""

from functools import partial
from typing import Any

import torch

from moe_gate import ops
from moe_gate.check.case import Case, Gap, Target, equal
from moe_gate.cuda.attention import route

_HEAD_DIM, _TOP_K, _BLOCK_SIZE = 128, 16, 128


def cases(dtype: torch.dtype, arch: str) -> list[Case]:
    if reason := route.limit_obstacle(arch, dtype, _HEAD_DIM, _TOP_K, _BLOCK_SIZE):
        return [Case("block router", "any", reason)]
    return [
        Case(
            "block router",
            f"{pool}: a batch, packed sequences and one query",
            partial(compare, pool=pool),
            (route.build(dtype, _HEAD_DIM, _TOP_K, _BLOCK_SIZE, pool),),
        )
        for pool in ("max", "mean")
    ]


def compare(target: Target, pool: str) -> list[Gap]:
    def gap(what: str, queries: tuple[int, ...], keys: tuple[int, ...], **lengths: list[int]) -> Gap:
        q, k = target.normal(*queries, 8, _HEAD_DIM).round(), target.normal(*keys, 2, _HEAD_DIM).round()
        options: dict[str, Any] = {name: torch.tensor(each, device=target.device) for name, each in lengths.items()}
        options |= {"top_k": _TOP_K, "block_size": _BLOCK_SIZE, "pool": pool}
        exact = ops.route_blocks(q.double(), k.double(), backend="torch", **options)
        return equal(what, ops.route_blocks(q, k, backend=target.backend, **options), exact)

    return [
        gap("a batch", (17, 199), (17, 2400)),  # more tiles than SMs
        gap("packed sequences", (407,), (2900,), cu_seqlens_q=[0, 0, 5, 8, 407], cu_seqlens_k=[0, 2, 9, 9, 2900]),
        gap("one query", (3, 1), (3, 9001), seqused_k=[48, 9001, 3000]),
    ]
