"""The experts' kernels: Hopper's grouped GEMMs, the products on a few rows, and the heads of expert attention.

A row calls its kernel's own operator, since the verbs would choose among them.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from moe_gate.check.case import Case, Comparison, Gap, Target, close, leaves
from moe_gate.cuda import attention, experts, permute
from moe_gate.cuda.card import HALVES
from moe_gate.ops import Activation, apply_experts
from moe_gate.ops.attention import heads
from moe_gate.ops.experts import grouped, operators
from moe_gate.ops.experts.few_tokens import few_tokens_swiglu
from moe_gate.ops.experts.fused import fused_experts
from moe_gate.routing import Routing

_FEW_ROWS = 0, 1, 1, 12, 15, 15  # Idle experts, and one that needs a second pass of the kernel for a few rows.
_MANY_ROWS = 0, 37, 37, 700, 1031
_EXPERTS, _HIDDEN, _INTERMEDIATE = 8, 136, 264
_SWIGLU = Activation()
_GPT_OSS = Activation(alpha=1.702, limit=7.0, shift=1.0, interleaved=True)


def cases(dtype: torch.dtype, arch: str) -> list[Case]:
    around = *permute.builds(arch), *experts.builds(dtype, arch)
    if experts.has_gemms(dtype, arch):
        rows = [Case("grouped GEMM", name, compare, around) for name, compare in _gemm_comparisons().items()]
    else:
        reason = f"{arch} has no such kernel" if dtype in HALVES else f"it does not take {dtype}"
        rows = [Case("grouped GEMM", "all", reason)]
    products = partial(compare_products, kernel="few_rows_linear", ends=_FEW_ROWS)
    for name, compare in (
        ("products and gradients", partial(products, transposed=False)),
        ("transposed weights", partial(products, transposed=True)),
        ("a whole layer in one call", partial(compare_layer, tokens=7, fused=False)),
    ):
        builds = *permute.builds(arch), *experts.builds(dtype, arch, fused=False)
        rows.append(Case("few rows", name, compare if dtype in HALVES else f"it does not take {dtype}", builds))
    return [
        *rows,
        Case("heads", "rotary, forward and backward", compare_heads, (*around, *attention.heads.builds(arch))),
    ]


def _gemm_comparisons() -> dict[str, Comparison]:
    products = partial(compare_products, kernel="gemm_linear")
    gpt_oss = partial(compare_layer, activation=_GPT_OSS, bias=True, transposed=True)
    return {
        "few sorted rows": partial(products, ends=_FEW_ROWS, transposed=False),
        "many sorted rows, transposed": partial(products, ends=_MANY_ROWS, transposed=True),
        **{f"SwiGLU, {tokens:,} tokens": partial(compare_layer, tokens=tokens) for tokens in (7, 199, 1031)},
        **{f"gpt-oss with biases, {tokens:,} tokens": partial(gpt_oss, tokens=tokens) for tokens in (7, 1031)},
        "GELU on weighted inputs": partial(
            compare_layer, tokens=199, activation=Activation("gelu", gated=False), bias=True, weigh_inputs=True
        ),
    }


def compare_products(target: Target, kernel: str, ends: tuple[int, ...], transposed: bool) -> Iterator[Gap]:
    offsets = torch.tensor(ends, dtype=torch.int32, device=target.device)

    def linear(rows: Tensor, weight: Tensor, backend: str) -> Tensor:
        return (grouped.grouped_linear if backend == "torch" else getattr(operators, kernel))(rows, weight, offsets)

    weight = target.normal(len(ends), 584, 200).mT if transposed else target.normal(len(ends), 200, 584)
    yield from _gaps(target, linear, {"the rows": target.normal(ends[-1], 584), "the weights": weight}, roundings=1)


def compare_layer(
    target: Target,
    tokens: int,
    activation: Activation = _SWIGLU,
    bias: bool = False,
    transposed: bool = False,
    weigh_inputs: bool = False,
    fused: bool = True,
) -> Iterator[Gap]:
    """The pre-activation is exact in 16 bits and never a whole number, so all agree on which side of a clamp it is."""
    ids = torch.rand(tokens, _EXPERTS).topk(2).indices.to(target.device)
    kept = (torch.rand(tokens, 2) < 0.9).to(target.device)

    def layer(x: Tensor, weights: Tensor, up_proj: Tensor, down_proj: Tensor, *biases: Tensor, backend: str) -> Tensor:
        up_bias, down_bias = biases or (None, None)
        if backend == "torch":
            return apply_experts(
                x, Routing(weights, ids, _EXPERTS, kept), up_proj, down_proj, activation=activation, up_bias=up_bias,
                down_bias=down_bias, weigh_inputs=weigh_inputs, backend=backend,
            )  # fmt: skip
        if not fused:
            return few_tokens_swiglu(x, weights, up_proj, down_proj, ids, kept)[0]
        tensors = x, weights, up_proj, down_proj, up_bias, down_bias
        return fused_experts(tensors, (ids, kept, None), ids.numel(), activation.code, weigh_inputs)

    def projection(outputs: int, inputs: int, step: float) -> Tensor:
        matrices = target.normal(_EXPERTS, outputs, inputs).round() * step
        return matrices.mT.contiguous().mT if transposed else matrices

    width = _INTERMEDIATE * (1 + activation.gated)
    operands = {
        "x": target.normal(tokens, _HIDDEN).round(),
        "the routing's weights": (0.5 + torch.rand(tokens, 2)).to(target.device),
        "up_proj": projection(width, _HIDDEN, 1 / 4),
        "down_proj": projection(_HIDDEN, _INTERMEDIATE, 1 / 64),
    }
    if bias:
        operands["up_bias"] = target.normal(_EXPERTS, width).round() / 4 + 1 / 8
        operands["down_bias"] = target.normal(_EXPERTS, _HIDDEN)
    # A single sum may cancel, so it is measured against the largest of its expert's, or of all the weights'.
    pooled = {"the routing's weights": 0, "up_proj": 1, "down_proj": 1}
    yield from _gaps(target, layer, operands, roundings=4, flatten_from=pooled)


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
    target: Target,
    function: Callable[..., Tensor],
    operands: dict[str, Tensor],
    roundings: int,
    flatten_from: dict[str, int] | None = None,
) -> Iterator[Gap]:
    """Of the result, and of each operand's gradient, whose dimensions from `flatten_from` on count as one row."""
    narrow, wide = leaves(*operands.values())
    ours, expected = function(*narrow, backend=target.backend), function(*wide, backend="torch")
    yield close("result", ours, expected, target.roundings(roundings))
    d_result = target.normal(*ours.shape)
    gradients = torch.autograd.grad(ours, narrow, d_result), torch.autograd.grad(expected, wide, d_result.double())
    for name, got, wanted in zip(operands, *gradients, strict=True):
        start = (flatten_from or {}).get(name, -1)
        yield close(
            f"the gradient of {name}",
            got.flatten(start),
            wanted.flatten(start),
            target.roundings(roundings),
            floor=1e-3,
        )
