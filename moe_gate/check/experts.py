"""The experts' kernels: Hopper's grouped GEMMs, the products on a few rows, and the heads of expert attention.

A row calls the implementation that it names, since the verbs would choose among them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gate.check.case import Case, Comparison, Gap, Target, close, leaves
from moe_gate.cuda import attention
from moe_gate.formats import FORMATS, scales_dtype
from moe_gate.low_rank import LowRank
from moe_gate.ops import Activation, apply_experts, dispatch
from moe_gate.ops.attention import heads
from moe_gate.ops.experts import plan
from moe_gate.ops.experts.plan import FEW_ROWS, FUSED, REFERENCE, Problem
from moe_gate.projection import Layout, Weight, as_projection
from moe_gate.quantized import QuantizedWeight
from moe_gate.routing import Routing

_FEW_ENDS = 0, 1, 1, 12, 15, 15  # Idle experts, and one that needs a second pass of the kernel for a few rows.
_MANY_ENDS = 0, 37, 37, 700, 1031
_EXPERTS, _HIDDEN, _INTERMEDIATE = 8, 160, 288
_SWIGLU = Activation()
_GPT_OSS = Activation(alpha=1.702, limit=7.0, shift=1.0, interleaved=True)


def cases(dtype: torch.dtype, arch: str) -> list[Case]:
    def rows(kernel: str, layout: Layout, comparisons: dict[str, Comparison]) -> list[Case]:
        implementation, problem = FEW_ROWS if kernel == "few rows" else FUSED, Problem(arch, dtype, (layout,), True)
        if reason := implementation.obstacle(problem):
            return [Case(kernel, "all", reason)]
        return [Case(kernel, name, each, tuple(implementation.builds(problem))) for name, each in comparisons.items()]

    dense, products = Layout(1, 32, 32), partial(compare_products, fused=False, ends=_FEW_ENDS)
    found = rows("grouped GEMM", dense, _gemm_comparisons())
    for name in FORMATS:
        layout = Layout(1, 32, 32, name, scales_dtype(name, dtype))
        found += rows(f"{name} GEMM", layout, _quantized_comparisons(name))
    few: dict[str, Comparison] = {
        "products and gradients": products,
        "transposed weights": partial(products, transposed=True),
    }
    around = *plan.builds(arch, dtype, [dense]), *attention.heads.builds(arch)
    return [*found, *rows("few rows", dense, few), Case("heads", "rotary, forward and backward", compare_heads, around)]


def _quantized_comparisons(format: str) -> dict[str, Comparison]:
    layer = partial(compare_layer, format=format)
    return {
        "few sorted rows": partial(compare_products, ends=_FEW_ENDS, format=format),
        "many sorted rows": partial(compare_products, ends=_MANY_ENDS, format=format),
        **{f"SwiGLU, {tokens:,} tokens": partial(layer, tokens=tokens) for tokens in (7, 101, 499, 1031)},
        "gpt-oss with biases, 199 tokens": partial(layer, tokens=199, activation=_GPT_OSS, bias=True),
        "adapters of rank 16": partial(layer, tokens=199, rank=16),
    }


def _gemm_comparisons() -> dict[str, Comparison]:
    gpt_oss = partial(compare_layer, activation=_GPT_OSS, bias=True, transposed=True)
    return {
        "few sorted rows": partial(compare_products, ends=_FEW_ENDS),
        "many sorted rows, transposed": partial(compare_products, ends=_MANY_ENDS, transposed=True),
        **{f"SwiGLU, {tokens:,} tokens": partial(compare_layer, tokens=tokens) for tokens in (7, 199, 1031)},
        **{f"gpt-oss with biases, {tokens:,} tokens": partial(gpt_oss, tokens=tokens) for tokens in (7, 1031)},
        "GELU on weighted inputs": partial(
            compare_layer, tokens=199, activation=Activation("gelu", gated=False), bias=True, weigh_inputs=True
        ),
        "SiTU-GLU": partial(compare_layer, tokens=199, activation=Activation(softcap=4.0, up_softcap=25.0)),
        **{f"adapters of rank {rank}": partial(compare_layer, tokens=1031, rank=rank) for rank in (7, 72)},
    }


def compare_products(
    target: Target, ends: tuple[int, ...], fused: bool = True, transposed: bool = False, format: str | None = None
) -> Iterator[Gap]:
    offsets = torch.tensor(ends, dtype=torch.int32, device=target.device)
    weight = target.normal(len(ends), 608, 224).mT if transposed else target.normal(len(ends), 224, 608)
    quantized = format and QuantizedWeight.quantize(weight, format)

    def linear(rows: Tensor, weight: Any = quantized, *, backend: str) -> Tensor:
        return project(REFERENCE if backend == "torch" else FUSED if fused else FEW_ROWS, rows, offsets, weight)

    operands = {"the rows": target.normal(ends[-1], 608)} | ({} if format else {"the weights": weight})
    yield from _gaps(target, linear, operands, roundings=8 if format == "fp8" else 2 if format else 1)


def project(implementation: plan.Implementation, rows: Tensor, offsets: Tensor, weight: Weight) -> Tensor:
    return implementation.linear(rows, offsets, as_projection(weight), True)


def compare_layer(
    target: Target,
    tokens: int,
    activation: Activation = _SWIGLU,
    bias: bool = False,
    transposed: bool = False,
    weigh_inputs: bool = False,
    format: str | None = None,
    rank: int = 0,
) -> Iterator[Gap]:
    """The pre-activation is exact in 16 bits and never a whole number, so all agree on which side of a clamp it is."""
    ids = torch.rand(tokens, _EXPERTS).topk(2).indices.to(target.device)
    kept = (torch.rand(tokens, 2) < 0.9).to(target.device)

    def projection(outputs: int, inputs: int, step: float) -> Tensor:
        matrices = target.normal(_EXPERTS, outputs, inputs).round() * step
        return matrices.mT.contiguous().mT if transposed else matrices

    width = _INTERMEDIATE * (1 + activation.gated)
    x = target.normal(tokens, _HIDDEN).round()
    if format == "fp8":
        x[:, ::32] = 7  # With this peak, rounding to e4m3 is exact.
    operands = {
        "x": x,
        "the routing's weights": (0.5 + torch.rand(tokens, 2)).to(target.device),
        "up_proj": projection(width, _HIDDEN, 1 / 4),
        "down_proj": projection(_HIDDEN, _INTERMEDIATE, 1 / 64),
    }
    if bias:
        operands["up_bias"] = target.normal(_EXPERTS, width).round() / 4 + 1 / 8
        operands["down_bias"] = target.normal(_EXPERTS, _HIDDEN)
    adapted = {"up_lora": (width, _HIDDEN, 1 / 8), "down_lora": (_HIDDEN, _INTERMEDIATE, 1 / 128)} if rank else {}
    for name, (outputs, inputs, step) in adapted.items():  # Sparse, which keeps the pre-activation exact.
        operands[f"{name}.a"] = (target.normal(_EXPERTS, rank, inputs) / 3).round()
        operands[f"{name}.b"] = (target.normal(_EXPERTS, outputs, rank) / 3).round() * step
    frozen: dict[str, Any] = {}
    if format:
        for name in "up_proj", "down_proj":
            frozen[name] = QuantizedWeight.quantize(_with_exact_scales(operands.pop(name), format), format)

    def layer(x: Tensor, weights: Tensor, *rest: Tensor, backend: str) -> Tensor:
        named: dict[str, Any] = frozen | dict(zip(list(operands)[2:], rest, strict=True))
        named |= {name: LowRank(named.pop(f"{name}.a"), named.pop(f"{name}.b"), 2.0) for name in adapted}
        routing = Routing(weights, ids, _EXPERTS, kept)
        return apply_experts(x, routing, activation=activation, weigh_inputs=weigh_inputs, backend=backend, **named)

    # A single sum may cancel, so it is measured against the largest of its expert's, or of all the weights'.
    pooled = {"the routing's weights": 0, **{name: 1 for name, each in operands.items() if each.ndim == 3}}
    # Where two activations differ in their last bit, fp8 may round them to codes that are 1/16 apart.
    roundings = round(1 / 16 / torch.finfo(target.dtype).eps) if format == "fp8" else 8 if format or rank else 4
    yield from _gaps(target, layer, operands, roundings, flatten_from=pooled)


def _with_exact_scales(weight: Tensor, format: str) -> Tensor:
    """Gives each 32 inputs a peak whose scale is a power of two, so that quantising leaves the weights on a grid."""
    step = weight.abs()[weight != 0].min()
    weight = weight.clamp(-6 * step, 6 * step)
    weight[..., ::32] = -step * {"fp8": 7, "mxfp4": 6, "int4": 8}[format]
    return weight


def compare_heads(target: Target) -> Iterator[Gap]:
    ids = torch.randint(4, (2, 37, 3), device=target.device)
    routing = Routing(torch.ones_like(ids).float(), ids, 4, torch.rand(ids.shape).to(target.device) < 0.9)
    for head_dim in 64, 6:  # With and without 16-byte loads.
        rotary = target.normal(1, 37, head_dim), target.normal(1, 37, head_dim)

        def queries(x: Tensor, backend: str, rotary: heads.Rotary = rotary) -> Tensor:
            rows, places = dispatch(x, routing, backend=backend)
            rows = (
                rows * torch.linspace(-2, 2, len(rows)).round().to(rows)[:, None]
            )  # Exact, and unequal for its slots.
            return heads.rows_to_queries(rows.unflatten(1, (4, -1)), places, rotary, backend)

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
