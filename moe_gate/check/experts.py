"""The experts' products on a few rows, and the kernel that arranges the heads of expert attention."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from moe_gate.check.case import Case, Comparison, Gap, Target, close, leaves
from moe_gate.cuda import attention, experts, permute
from moe_gate.cuda.card import HALVES
from moe_gate.ops import apply_experts
from moe_gate.ops.attention import heads
from moe_gate.ops.experts import grouped
from moe_gate.routing import Routing

_OFFSETS = [0, 1, 1, 12, 15, 15]  # Idle experts, and one that needs a second pass.


def cases(dtype: torch.dtype, arch: str) -> list[Case]:
    def on_halves(compare: Comparison) -> Comparison | str:
        return compare if dtype in HALVES else f"it does not take {dtype}"

    rows = [
        ("few rows", "products and gradients", on_halves(partial(compare_few_rows, transposed=False))),
        ("few rows", "transposed weights", on_halves(partial(compare_few_rows, transposed=True))),
        ("few rows", "a whole layer in one call", on_halves(compare_layer)),
        ("heads", "rotary, forward and backward", compare_heads),
    ]
    builds = *permute.builds(arch), *experts.builds(dtype, arch), *attention.heads.builds(arch)
    return [Case(*row, builds) for row in rows]


def compare_few_rows(target: Target, transposed: bool) -> Iterator[Gap]:
    offsets = torch.tensor(_OFFSETS, dtype=torch.int32, device=target.device)
    weight = target.normal(len(offsets), 584, 200).mT if transposed else target.normal(len(offsets), 200, 584)
    operands = {"the rows": target.normal(_OFFSETS[-1], 584), "the weights": weight}
    yield from _gaps(target, partial(grouped.grouped_linear, offsets=offsets), operands, roundings=1)


def compare_layer(target: Target) -> Iterator[Gap]:
    ids = torch.rand(7, 16).topk(4).indices.to(target.device)
    gate_up_proj, down_proj = target.normal(16, 128, 256) / 16, target.normal(16, 256, 64) / 8

    def layer(x: Tensor, weights: Tensor, backend: str) -> Tensor:
        return apply_experts(x, Routing(weights, ids, 16), gate_up_proj.to(x), down_proj.to(x), backend=backend)

    operands = {"x": target.normal(7, 256), "the weights": target.normal(7, 4)}
    yield from _gaps(target, layer, operands, roundings=4)


def compare_heads(target: Target) -> Iterator[Gap]:
    ids = torch.randint(4, (2, 37, 3), device=target.device)
    routing = Routing(torch.ones_like(ids).float(), ids, 4, torch.rand(ids.shape).to(target.device) < 0.9)
    for head_dim in 64, 6:  # With and without 16-byte loads.
        rotary = target.normal(1, 37, head_dim), target.normal(1, 37, head_dim)
        weight = torch.eye(4 * head_dim).repeat(4, 1, 1) * torch.tensor([1, -2, 4, 0.5])[:, None, None]  # exact

        def queries(x: Tensor, backend: str, weight: Tensor = weight, rotary: heads.Rotary = rotary) -> Tensor:
            return heads.expert_queries(x, routing, weight.to(x), rotary[0].shape[-1], rotary, backend)[0]

        yield from _gaps(target, queries, {"x": target.normal(2, 37, 4 * head_dim)}, roundings=3)


def _gaps(
    target: Target, function: Callable[..., Tensor], operands: dict[str, Tensor], roundings: int
) -> Iterator[Gap]:
    """Of the result, and of each operand's gradient."""
    narrow, wide = leaves(*operands.values())
    ours, expected = function(*narrow, backend=target.backend), function(*wide, backend="torch")
    yield close("result", ours, expected, target.roundings(roundings))
    d_result = target.normal(*ours.shape)
    gradients = torch.autograd.grad(ours, narrow, d_result), torch.autograd.grad(expected, wide, d_result.double())
    for name, got, wanted in zip(operands, *gradients, strict=True):
        yield close(f"the gradient of {name}", got, wanted, target.roundings(roundings), floor=1e-3)
