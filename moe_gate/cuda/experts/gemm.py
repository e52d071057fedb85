"""Builds and binds the experts' grouped GEMMs on Hopper. kernels/experts/problem.cuh describes their arguments."""

import functools
from enum import IntEnum
from typing import Annotated, NamedTuple

import torch

from moe_gate import jit
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.experts import tiling
from moe_gate.cuda.experts.tiling import Epilogue, Tiling
from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.kernel import Kernel, Launcher, config_struct, with_defaults
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Int64, Pointer, pack
from moe_gate.formats import BLOCK
from moe_gate.projection import Layout

MAX_EXPERTS = 1024
MOST_OWN_SORT = 256
"""The kernel can sort this many slots by itself."""


class Sort(IntEnum):
    GIVEN = 0
    OWN = 1
    REPEAT = 2


class Activation(NamedTuple):
    function: Int = 0
    gated: Int = 0
    interleaved: Int = 0
    limit_after: Int = 0
    alpha: Float = 0
    limit: Float = 0
    shift: Float = 0
    softcap: Float = 0
    up_softcap: Float = 0


class GemmArguments(NamedTuple):
    activations: Pointer
    weights: Pointer
    result: Pointer
    offsets: Pointer
    order: Pointer
    slots: Int
    rows: Int
    experts: Int
    top_k: Int
    inputs: Int
    outputs: Int
    transposed: Int
    first_expert: Int
    end_expert: Int
    zeroes_tail: Int
    only_activations_are_new: Int
    sort: Int
    int64_ids: Int
    ids: Pointer
    kept: Pointer
    positions: Pointer
    expert_map: Pointer
    mapped_experts: Int
    int64_map: Int
    epilogue: Int
    activation: Annotated[bytes, Activation]
    weigh_inputs: Int
    routing_dtype: Int
    routing_weights: Pointer
    bias: Pointer
    pre_activation: Pointer
    down_bias: Pointer
    weighted: Pointer
    d_biased: Pointer
    d_routing_weights: Pointer
    scales: Pointer
    unprepared: Pointer
    follows_sort: Int
    prepares_result: Int
    scale_halves: Int
    exponent_scales: Int
    float32_bias: Int
    progress: Pointer
    awaited_tiles: Int
    rank: Int
    narrow: Pointer
    factor: Pointer


class DecodeArguments(NamedTuple):
    x: Pointer
    routing_weights: Pointer
    up_weights: Pointer
    down_weights: Pointer
    up_bias: Pointer
    down_bias: Pointer
    up_scales: Pointer
    down_scales: Pointer
    ids: Pointer
    kept: Pointer
    expert_map: Pointer
    activated: Pointer
    y: Pointer
    tokens: Int
    top_k: Int
    experts: Int
    hidden: Int
    intermediate: Int
    int64_ids: Int
    mapped_experts: Int
    int64_map: Int
    routing_dtype: Int
    activation: Annotated[bytes, Activation]
    weigh_inputs: Int
    up_halves: Int
    up_exponent_scales: Int
    up_float32_bias: Int
    down_halves: Int
    down_exponent_scales: Int
    down_float32_bias: Int
    up_stages: Int
    down_stages: Int
    down_tiles: Int
    up_bytes: Int


class Factor(NamedTuple):
    values: Pointer = 0
    packed: Pointer = 0
    expert_stride: Int64 = 0
    rank_stride: Int64 = 0
    width_stride: Int64 = 0
    rank: Int = 0
    width: Int = 0
    dtype: Int = 0
    scale: Float = 0
    piece_rows: Int = 0


class FactorsArguments(NamedTuple):
    up_a: Annotated[bytes, Factor]
    up_b: Annotated[bytes, Factor]
    down_a: Annotated[bytes, Factor]
    down_b: Annotated[bytes, Factor]
    offsets: Pointer
    experts: Int
    rows: Int


class NarrowArguments(NamedTuple):
    activations: Pointer
    offsets: Pointer
    order: Pointer
    factor: Pointer
    product: Pointer
    slab_products: Pointer
    narrow: Pointer
    gradient: Pointer
    rows: Int
    experts: Int
    top_k: Int
    width: Int
    rank: Int
    piece_rows: Int
    slabs: Int


def _kernel(header: str, **functions: tuple[type, ...]) -> Kernel:
    functions["decode"] = (DecodeArguments,)
    return Kernel(f"experts/{header}", namespace="moe_gate::experts", linear=(GemmArguments, Tiling), **functions)


_KERNELS = {
    None: _kernel(
        "dense/gemm.cuh",
        weight_gradient=(GemmArguments, Tiling),
        bias_gradient=(GemmArguments,),
        pack_factors=(FactorsArguments,),
        unpack_gradients=(FactorsArguments,),
        narrow=(NarrowArguments,),
        weigh_rows=(GemmArguments,),
        add_and_activate=(GemmArguments,),
    ),
    "fp8": _kernel("quantized/fp8.cuh", expand=(GemmArguments,)),
    "mxfp4": _kernel("quantized/codes.cuh", expand=(GemmArguments,)),
    "int4": _kernel("quantized/codes.cuh", expand=(GemmArguments,)),
}


@functools.cache
def build(dtype: torch.dtype, format: str | None = None, scales_dtype: torch.dtype | None = None) -> jit.Build:
    """One library serves a format in every shape, layout and activation."""
    dtypes = [dtype, scales_dtype or dtype] if format == "int4" else [dtype]
    names = ", ".join(f"moe_gate::{DTYPE_NAMES[each]}" for each in dtypes)
    config = config_struct("Config", Format=f"moe_gate::experts::{(format or 'dense').title()}<{names}>")
    title = f"the experts' GEMMs for {str(dtype).removeprefix('torch.')}{f' and {format}' if format else ''}"
    return jit.Build(title, _KERNELS[format].source(config, "<Config>"), HOPPER)


class Gemm(NamedTuple):
    """One grouped GEMM of a call: what decides its library and its tiles."""

    dtype: torch.dtype
    device: int
    sms: int
    rows: int
    layout: Layout
    epilogue: Epilogue = Epilogue.STORE
    routed_experts: int = 0
    """The experts among which the rows are divided, if some of those are on other ranks."""

    def tiles(self) -> Tiling:
        mean_rows = self.rows / (self.routed_experts or self.layout.experts)
        return tiling.for_linear(self.layout, self.epilogue, mean_rows, self.sms)

    def prepared_bytes(self, rows: int) -> int:
        """The room that `rows` of its activations take once they are prepared, or 0 if the kernel needs none."""
        if self.layout.format is None:
            return 0
        return rows * ceil_div(self.layout.inputs, BLOCK) * (BLOCK + 4 if self.layout.format == "fp8" else 2 * BLOCK)

    def progress_bytes(self) -> int:
        """The size of `Progress`, in progress.cuh."""
        return 16 + 4 * self.layout.experts


@functools.lru_cache(maxsize=4096)
def launcher(function: str, gemm: Gemm) -> Launcher:
    """With the sizes and the tiling filled in."""
    layout = gemm.layout
    tiles = gemm.tiles() if function == "linear" else tiling.for_weight_gradient(gemm.sms)
    return with_defaults(
        bind(function, gemm.dtype, layout, gemm.device),
        rows=gemm.rows,
        experts=layout.experts,
        end_expert=layout.experts,
        inputs=layout.inputs,
        outputs=layout.outputs,
        top_k=1,
        epilogue=int(gemm.epilogue),
        activation=pack(Activation()),
        exponent_scales=layout.scales_dtype != torch.float32,
        packed_schedule=pack(tiles),
    )


@functools.cache
def packed_activation(code: str) -> bytes:
    """From an `Activation`'s `code`."""
    fields = code.split()
    return pack(Activation._make([*map(int, fields[:4]), *map(float, fields[4:])]))


def library(dtype: torch.dtype, layout: Layout) -> jit.Build:
    return build(dtype, layout.format, layout.scales_dtype)


def bind(function: str, dtype: torch.dtype, layout: Layout, device: int) -> Launcher:
    return _bind(function, layout.format, library(dtype, layout), device)


@functools.cache
def _bind(function: str, format: str | None, built: jit.Build, device: int) -> Launcher:
    return _KERNELS[format].bind(function, built, device)
