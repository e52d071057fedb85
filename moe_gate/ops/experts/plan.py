"""Which implementation runs the experts. This is the one place that decides, for calls and for builds ahead of time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from moe_gate import jit
from moe_gate.cuda import permute
from moe_gate.cuda.card import HALVES, HOPPER, card_obstacle, device_arch, dtype_obstacle
from moe_gate.cuda.experts import few_rows, gemm, swiglu
from moe_gate.interop.torch_internals import assume_constant_result
from moe_gate.operators import is_eager
from moe_gate.ops.backend import on_kernels, static
from moe_gate.ops.experts import operators
from moe_gate.ops.experts.torch_linear import torch_linear
from moe_gate.projection import Layout, Projection
from moe_gate.reference.experts import add_bias


class Problem(NamedTuple):
    arch: str
    dtype: torch.dtype
    """Of the tokens."""
    layouts: tuple[Layout, ...]
    """Of one projection, or of the up and the down projection."""
    has_few_rows: bool = False
    """Whether the experts have at most `few_rows.ROWS_PER_EXPERT` rows each, on average."""


class Implementation(NamedTuple):
    name: str
    obstacle: Callable[[Problem], str | None]
    """Why it cannot serve a problem, or None."""
    builds: Callable[[Problem], list[jit.Build]]
    linear: Callable[[Tensor, Tensor, Projection, bool], Tensor]
    """From rows, offsets, a projection, and whether rows past the last offset must give zeros. It is differentiable."""
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    """Its kernel for that activation between two projections, from rows and offsets."""
    runs_whole_layer: bool = False
    """Whether it has one operator for the layer, where `Activation.code` describes the activation."""


def _sizes_obstacle(problem: Problem, most_experts: int) -> str | None:
    if problem.dtype not in HALVES:
        return f"the tokens are {problem.dtype}, and the experts' GEMMs take bfloat16 and float16"
    for experts, outputs, inputs, _, _ in problem.layouts:
        if experts > most_experts:
            return f"there are {experts} experts, and the experts' GEMMs take at most {most_experts}"
        if outputs % 8 or inputs % 8:
            return f"a projection has {outputs} outputs and {inputs} inputs, and the GEMMs take multiples of 8"
    return None


def _fused_obstacle(problem: Problem) -> str | None:
    if problem.arch != HOPPER:
        return f"{problem.arch} has no grouped GEMM of ours, since those need {HOPPER}"
    return _sizes_obstacle(problem, gemm.MAX_EXPERTS)


def _fused_builds(problem: Problem) -> list[jit.Build]:
    """The 16-bit library also runs the backward pass of quantised weights."""
    own = [gemm.library(problem.dtype, each) for each in problem.layouts]
    return list(dict.fromkeys([*own, gemm.build(problem.dtype), *permute.builds(problem.arch)]))


def _few_rows_obstacle(problem: Problem) -> str | None:
    if not problem.has_few_rows or any(each.format for each in problem.layouts):
        return "the kernel for a few rows takes neither quantised weights nor many rows"
    return _sizes_obstacle(problem, permute.MAX_EXPERTS)


def _stepwise_builds(problem: Problem) -> list[jit.Build]:
    return [swiglu.KERNEL.build(problem.arch), *permute.builds(problem.arch)]


FUSED = Implementation(
    "fused",
    _fused_obstacle,
    _fused_builds,
    lambda rows, offsets, each, _: operators.grouped_linear(rows, offsets, *each[:4]),
    runs_whole_layer=True,
)
"""Hopper's grouped GEMMs. Their libraries also hold the decode kernels, which give the same bits for a few tokens."""
FEW_ROWS = Implementation(
    "few rows",
    _few_rows_obstacle,
    lambda problem: [few_rows.KERNEL.build(problem.arch), *_stepwise_builds(problem)],
    lambda rows, offsets, each, _: add_bias(operators.few_rows_linear(rows, offsets, each.weight), each.bias, offsets),
    operators.swiglu,
)
"""Our kernel that streams the weights to registers, on any card."""
TORCH_GEMMS = Implementation("PyTorch's GEMMs", lambda _: None, _stepwise_builds, torch_linear, operators.swiglu)
"""With our kernels around them."""
REFERENCE = Implementation("reference", lambda _: None, lambda _: [], torch_linear)
"""With no kernel of ours."""

_IN_ORDER = FUSED, FEW_ROWS, TORCH_GEMMS


@functools.lru_cache(maxsize=1024)
def plan(problem: Problem) -> Implementation:
    """The first implementation that can serve the problem."""
    return next(each for each in _IN_ORDER if not each.obstacle(problem))


def builds(arch: str, dtype: torch.dtype, layouts: Sequence[Layout]) -> list[jit.Build]:
    """Every library that projections of these layouts can need, for any number of tokens."""
    problems = [Problem(arch, dtype, tuple(layouts), has_few_rows) for has_few_rows in (True, False)]
    return list(dict.fromkeys(build for problem in problems for build in plan(problem).builds(problem)))


def choose(backend: str, like: Tensor, rows: int, *projections: Projection) -> Implementation:
    """For `rows` of the dtype and device of `like`. "cutlass" gets GEMMs of ours, or raises."""
    layouts = [each.layout for each in projections]
    has_few_rows = rows <= few_rows.ROWS_PER_EXPERT * layouts[0].experts
    if is_compiling():  # A compiled graph is not specialised to find out.
        has_few_rows = torch.fx.experimental.symbolic_shapes.statically_known_true(has_few_rows)
    is_plain = is_exporting() or all(type(each) in (Tensor, torch.nn.Parameter) for each in _weights(projections))
    if not (is_plain or backend == "cutlass"):
        backend = "torch" if backend == "auto" else backend
    facts = has_few_rows, *(field for layout in layouts for field in layout)
    if not on_kernels(backend, _obstacle, like.dtype, like.device, backend == "cutlass", is_plain, *facts):
        return REFERENCE
    return _IN_ORDER[_rank(like.dtype, like.device, *(static(facts) if is_compiling() else facts))]


def _weights(projections: Sequence[Projection]) -> list[Tensor]:
    factors = [factor for each in projections if each.lora for factor in (each.lora.a, each.lora.b)]
    return [each.weight for each in projections] + factors


def start_builds(x: Tensor, layouts: Sequence[Layout], backend: str) -> None:
    """Starts a layer's libraries together, where its first call would wait for one after another."""
    if backend != "torch" and x.is_cuda and is_eager(x):  # A tracer's sizes may be symbols.
        _start_builds(x.dtype, x.device, *layouts)


@functools.cache
def _start_builds(dtype: torch.dtype, device: torch.device, *layouts: Layout) -> None:
    if not (dtype_obstacle(dtype) or card_obstacle(device)):
        jit.build_in_background(builds(device_arch(device), dtype, layouts))


def _problem(dtype: torch.dtype, device: torch.device, has_few_rows: bool, *fields: Any) -> Problem:
    """From flat values, which are what `torch.compile` can hold constant."""
    size = len(Layout._fields)
    layouts = tuple(Layout(*fields[first : first + size]) for first in range(0, len(fields), size))
    return Problem(device_arch(device), dtype, layouts, bool(has_few_rows))


def _obstacle(dtype: torch.dtype, device: torch.device, insists: bool, is_plain: bool, *facts: Any) -> str | None:
    if reason := dtype_obstacle(dtype) or card_obstacle(device):
        return reason
    if not is_plain:
        return "a weight is a tensor subclass, whose memory the kernels cannot read"
    problem = _problem(dtype, device, *facts)
    if insists and plan(problem) is TORCH_GEMMS:
        return f"{FUSED.obstacle(problem)}. With backend='auto', PyTorch's GEMMs run between our other kernels"
    return jit.obstacle(plan(problem).builds(problem))


@assume_constant_result
def _rank(*facts: Any) -> int:
    return _cached_rank(*facts)


@functools.lru_cache(maxsize=1024)
def _cached_rank(*facts: Any) -> int:
    return _IN_ORDER.index(plan(_problem(*facts)))
