"""Builds, tiles and launches the experts' grouped GEMMs on Hopper. kernels/experts/problem.cuh describes them."""

import functools
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda.card import HOPPER, sm_count
from moe_gate.cuda.experts.layout import readable
from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.kernel import Kernel, Launcher, config_struct, with_defaults
from moe_gate.cuda.structs import DTYPE_NAMES, Float, Int, Pointer, aligned, pack

MAX_EXPERTS = 1024
FEW_SLOTS = 256
"""The kernel sorts this many slots itself."""
TILE_OUTPUTS = 256
"""Of a tile that is not narrow."""
STORE, ACTIVATE, GRADIENT = range(3)
"""The epilogues."""


class Activation(NamedTuple):
    function: Int = 0
    gated: Int = 0
    interleaved: Int = 0
    limit_after: Int = 0
    alpha: Float = 0
    limit: Float = 0
    shift: Float = 0


class GemmArguments(NamedTuple):
    sources: Pointer
    matrices: Pointer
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
    ids: Pointer
    kept: Pointer
    positions: Pointer
    int64_ids: Int
    epilogue: Int
    activation: Annotated[bytes, Activation]
    weigh_inputs: Int
    weights_dtype: Int
    weights: Pointer
    bias: Pointer
    pre_activation: Pointer
    down_bias: Pointer
    weighted: Pointer
    d_biased: Pointer
    d_weights: Pointer


class Tiling(NamedTuple):
    ctas: Int
    cluster: Int
    blocks: Int
    rows: Int
    band: Int
    streaming: Int
    stages: Int


class Shape(NamedTuple):
    rows: int
    experts: int
    inputs: int
    outputs: int


KERNEL = Kernel(
    "experts/gemm.cuh",
    namespace="moe_gate::experts",
    linear=(GemmArguments, Tiling),
    outer=(GemmArguments, Tiling),
    bias_gradient=(GemmArguments,),
)


def build(dtype: torch.dtype) -> jit.Build:
    """One library serves every shape, layout and activation, forward and backward."""
    source = KERNEL.source(config_struct("Config", kDtype=DTYPE_NAMES[dtype]), "<Config>")
    return jit.Build(f"the experts' GEMMs for {str(dtype).removeprefix('torch.')}", source, HOPPER)


def choose_tiling(function: str, shape: Shape, sms: int, epilogue: int) -> Tiling:
    """Only the mean of the experts' rows is known here. Any tiling serves any routing, and gives the same bits."""
    mean = shape.rows / shape.experts
    paired = Tiling(sms, cluster=2, blocks=4, rows=128, band=8, streaming=False, stages=12)
    if function == "outer":
        return paired
    if mean <= 24:
        leaves_half_idle = 2 * min(shape.rows, shape.experts) * ceil_div(shape.outputs, 128) <= sms
        blocks = 4 if epilogue == GRADIENT else 1 if epilogue == STORE and leaves_half_idle else 2
        return paired._replace(cluster=1, blocks=blocks, rows=32, streaming=True)
    if mean <= 104:  # One pair of tiles holds most experts' rows.
        return paired._replace(rows=64, streaming=True)
    if mean <= 128:
        return paired._replace(rows=96)
    # Operands this large are shared in L2 only by tiles that keep in step. With few stages, whichever leads waits for
    # memory, and the others catch up.
    return paired._replace(stages=3) if shape.inputs >= 4096 and mean * shape.inputs >= 2**23 else paired


@functools.lru_cache(maxsize=4096)
def launcher(function: str, dtype: torch.dtype, device: int, *sizes: int, epilogue: int = STORE) -> Launcher:
    """With the fields of `Shape(*sizes)` and the tiling filled in."""
    shape, sms = Shape(*sizes), sm_count(torch.device("cuda", device))
    tiling = pack(choose_tiling(function, shape, sms, epilogue))
    settled = {"epilogue": epilogue, "activation": pack(Activation()), "top_k": 1, "packed_schedule": tiling}
    return with_defaults(_bind(function, dtype, device), **shape._asdict(), **settled)


def linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`rows @ weight[e].T` for the rows of each expert `e`."""
    (experts, outputs, inputs), count = weight.shape, rows.shape[0]
    result = rows.new_empty(count, outputs)
    if count:
        rows, offsets, (weight, transposed) = aligned(rows), offsets.contiguous(), readable(weight)
        launcher("linear", rows.dtype, rows.get_device(), count, experts, inputs, outputs)(
            rows.data_ptr(), weight.data_ptr(), result.data_ptr(), offsets.data_ptr(), transposed=transposed
        )
    return result


def outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    experts, (count, outputs), inputs = offsets.shape[0], left.shape, right.shape[1]
    result = left.new_empty(experts, outputs, inputs)
    if not count:
        return result.zero_()
    left, right, offsets = aligned(left), aligned(right), offsets.contiguous()
    launcher("outer", left.dtype, left.get_device(), count, experts, inputs, outputs)(
        right.data_ptr(), left.data_ptr(), result.data_ptr(), offsets.data_ptr()
    )
    return result


@functools.cache
def packed_activation(code: str) -> bytes:
    """From an `Activation`'s `code`."""
    *flags, alpha, limit, shift = code.split()
    return pack(Activation._make([*map(int, flags), float(alpha), float(limit), float(shift)]))


@functools.cache
def _bind(function: str, dtype: torch.dtype, device: int) -> Launcher:
    return KERNEL.bind(function, build(dtype), device)
