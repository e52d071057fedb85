"""One projection on sorted rows, and its gradients, on Hopper's grouped GEMMs. Rows past the last offset give zeros."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.experts import gemm
from moe_gate.cuda.experts.gemm import Gemm
from moe_gate.cuda.experts.layout import is_transposed, readable
from moe_gate.cuda.experts.tiling import Epilogue
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.structs import address, aligned
from moe_gate.projection import Layout, Projection

_MOST_EXPANDED_BYTES = 2**28


def forward(
    rows: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, halves: bool
) -> Tensor:
    """`rows @ weight[e].T + bias[e]` for the rows of each expert `e`."""
    projection = readable_projection(Projection(weight, bias, scales, halves))
    result = rows.new_empty(len(rows), projection.layout.outputs)
    if len(rows):
        multiply(aligned(rows), len(rows), offsets.contiguous(), projection, result=result.data_ptr(), zeroes_tail=True)
    return result


def input_gradient(d_result: Tensor, offsets: Tensor, weight: Tensor, scales: Tensor | None, halves: bool) -> Tensor:
    """`d_result @ weight[e]` for the rows of each expert `e`."""
    projection = Projection(weight, None, scales, halves)
    d_rows = d_result.new_empty(len(d_result), projection.layout.inputs)
    if len(d_result):
        d_result, offsets = aligned(d_result), offsets.contiguous()
        multiply_backward(d_result, len(d_result), offsets, projection, result=d_rows.data_ptr(), zeroes_tail=True)
    return d_rows


def weight_gradient(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over the rows of each expert."""
    layout = Layout(len(offsets), left.shape[1], right.shape[1])
    result = left.new_empty(layout[:3])
    if not len(left):
        return result.zero_()
    left, right, offsets = aligned(left), aligned(right), offsets.contiguous()
    gemm.launcher("weight_gradient", gemm_like(left, len(left), layout))(
        activations=right.data_ptr(), weights=left.data_ptr(), result=result.data_ptr(), offsets=offsets.data_ptr()
    )
    return result


def bias_gradient(d_result: Tensor, offsets: Tensor, rows: int | None = None, **fields: Any) -> Tensor:
    """The sum of each expert's rows. With an `order` among the `fields`, `rows` are gathered from `d_result`."""
    rows, width = len(d_result) if rows is None else rows, d_result.shape[-1]
    result, d_result, offsets = d_result.new_empty(len(offsets), width), aligned(d_result), offsets.contiguous()
    gemm.launcher("bias_gradient", gemm_like(d_result, rows, Layout(len(offsets), width, width)))(
        activations=d_result.data_ptr(), result=result.data_ptr(), offsets=offsets.data_ptr(), **fields
    )
    return result


def multiply(
    activations: Tensor,
    rows: int,
    offsets: Tensor,
    projection: Projection,
    routed_experts: int = 0,
    epilogue: Epilogue = Epilogue.STORE,
    **fields: Any,
) -> None:
    """Launches a readable projection. With an `order` among the `fields`, `rows` are gathered from `activations`."""
    problem = gemm_like(activations, rows, projection.layout, epilogue, routed_experts)
    size = problem.prepared_bytes(activations.numel() // problem.layout.inputs)
    prepared = activations.new_empty(size + problem.progress_bytes(), dtype=torch.uint8) if size else None
    gemm.launcher("linear", problem)(
        activations=address(prepared) or activations.data_ptr(),
        unprepared=activations.data_ptr() if size else 0,
        progress=address(prepared) + size,
        weights=projection.weight.data_ptr(),
        scales=address(projection.scales),
        bias=address(projection.bias),
        offsets=offsets.data_ptr(),
        **settings_of(projection),
        **fields,
    )


def multiply_backward(
    d_result: Tensor,
    rows: int,
    offsets: Tensor,
    projection: Projection,
    epilogue: Epilogue = Epilogue.STORE,
    **fields: Any,
) -> None:
    """Launches the product of a gradient and the projection's weights, which is that of the projection's input."""
    experts, outputs, inputs, format, _ = projection.layout
    launch = gemm.launcher("linear", gemm_like(d_result, rows, Layout(experts, inputs, outputs), epilogue))
    runs = _expand(readable_projection(projection), d_result) if format else [(readable(projection.weight), 0, experts)]
    for weights, first, end in runs:
        launch(
            activations=d_result.data_ptr(),
            weights=weights.data_ptr(),
            offsets=offsets.data_ptr(),
            transposed=not is_transposed(weights),
            first_expert=first,
            end_expert=end,
            **fields,
        )


def gemm_like(
    like: Tensor, rows: int, layout: Layout, epilogue: Epilogue = Epilogue.STORE, routed_experts: int = 0
) -> Gemm:
    device = like.get_device()
    return Gemm(like.dtype, device, usable_sms(device), rows, layout, epilogue, routed_experts)


def readable_projection(projection: Projection) -> Projection:
    """With copies of the tensors that the kernels cannot read in place."""
    weight, bias, scales, halves, _ = projection
    bias = None if bias is None else aligned(bias)
    if scales is None:
        return Projection(readable(weight), bias)
    return Projection(aligned(weight), bias, aligned(scales), halves)


def settings_of(projection: Projection) -> dict[str, bool]:
    """The kernel's arguments that say how a readable projection lies in memory."""
    return {
        "transposed": is_transposed(projection.weight),
        "scale_halves": projection.halves,
        "float32_bias": projection.bias is not None and projection.bias.dtype == torch.float32,
    }


def _expand(projection: Projection, like: Tensor) -> Iterator[tuple[Tensor, int, int]]:
    """A run of experts' weights in 16 bits, its first expert and its end. The runs take turns in one buffer."""
    layout = projection.layout
    run = min(max(_MOST_EXPANDED_BYTES // (2 * layout.outputs * layout.inputs), 1), layout.experts)
    buffer = like.new_empty(run, layout.outputs, layout.inputs)
    expand = gemm.launcher("expand", gemm_like(like, 0, layout))
    for first in range(0, layout.experts, run):
        end = min(first + run, layout.experts)
        expand(
            weights=projection.weight.data_ptr(),
            scales=address(projection.scales),
            scale_halves=projection.halves,
            result=buffer.data_ptr(),
            first_expert=first,
            end_expert=end,
        )
        yield buffer, first, end
