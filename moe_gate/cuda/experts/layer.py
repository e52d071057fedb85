"""The launches of `apply_experts` on Hopper, forward and backward.

Forward is the sort, the up projection with its activation, the down projection and `combine`. For a few slots the
first two are one. The backward pass reads only the tokens, the pre-activation and the sort's result.

Given `offsets` in place of `indices`, the tokens are rows that are already sorted, and so are the results.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.experts import gemm
from moe_gate.cuda.experts.layout import empty_gradient, is_transposed, readable
from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.permute import combine, dispatch
from moe_gate.cuda.structs import DTYPE_CODES, address, aligned, contiguous


def forward(
    x: Tensor,
    weights: Tensor | None,
    up_proj: Tensor,
    down_proj: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    indices: Tensor | None,
    kept: Tensor | None,
    offsets: Tensor | None,
    rows: int,
    activation: str,
    weigh_inputs: bool,
    save: bool,
) -> tuple[Tensor, ...]:
    """The result, the pre-activation if it is to be saved, and the sort's positions, offsets and order."""
    (experts, hidden, intermediate), width, dtype, device = down_proj.shape, up_proj.shape[1], x.dtype, x.get_device()
    pre_activation = x.new_empty(rows if save else 0, width)
    slots, sorting = 0 if indices is None else indices.numel(), {}
    if slots > gemm.FEW_SLOTS:
        assert indices is not None
        order = x.new_empty(slots, dtype=torch.int32)
        positions, own_offsets = dispatch.sort(indices, kept, experts, order=order)
    else:
        positions, own_offsets, order = _allocate_sort(x, indices, experts)
    if not rows:
        return x.new_zeros(x.shape), pre_activation, positions, own_offsets, order
    offsets = own_offsets if offsets is None else offsets.contiguous()
    if indices is not None and slots <= gemm.FEW_SLOTS:
        indices, kept = indices.contiguous(), contiguous(kept)
        sorting = {"ids": indices.data_ptr(), "kept": address(kept), "int64_ids": indices.dtype == torch.int64}

    x, weights, up_bias, down_bias = aligned(x), contiguous(weights), _aligned(up_bias), _aligned(down_bias)
    (up_proj, up_transposed), (down_proj, down_transposed) = readable(up_proj), readable(down_proj)
    activated = x.new_empty(rows, intermediate)
    gemm.launcher("linear", dtype, device, rows, experts, hidden, width, epilogue=gemm.ACTIVATE)(
        x.data_ptr(), up_proj.data_ptr(), activated.data_ptr(), offsets.data_ptr(), order.data_ptr(),
        slots=slots, top_k=1 if indices is None else indices.shape[-1], transposed=up_transposed,
        activation=gemm.packed_activation(activation), weigh_inputs=weigh_inputs, weights=address(weights),
        weights_dtype=0 if weights is None else DTYPE_CODES[weights.dtype], bias=address(up_bias),
        pre_activation=pre_activation.data_ptr(), positions=positions.data_ptr(), **sorting,
    )  # fmt: skip
    y = x.new_empty(rows, hidden)
    gemm.launcher("linear", dtype, device, rows, experts, intermediate, hidden)(
        activated.data_ptr(), down_proj.data_ptr(), y.data_ptr(), offsets.data_ptr(), transposed=down_transposed,
        bias=address(down_bias), slots=slots, **sorting,
    )  # fmt: skip
    del activated
    if indices is not None:
        y = combine.forward(y, None if weigh_inputs else weights, positions, offsets)
    return y, pre_activation, positions, own_offsets, order


def allocate(x: Tensor, _: Any, up_proj: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """What `forward` returns, unfilled."""
    *_, indices, _, _, rows, _, _, save = rest
    pre_activation = x.new_empty(rows if save else 0, up_proj.shape[1])
    return x.new_empty(x.shape), pre_activation, *_allocate_sort(x, indices, up_proj.shape[0])


def backward(
    d_y: Tensor,
    x: Tensor | None,
    weights: Tensor | None,
    up_proj: Tensor,
    down_proj: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    pre_activation: Tensor,
    positions: Tensor | None,
    offsets: Tensor,
    order: Tensor | None,
    activation: str,
    weigh_inputs: bool,
    needs: list[bool],
) -> tuple[Tensor, ...]:
    """The gradients of `x` to `down_bias`, and an empty tensor for each that is not needed. Only one reads `x`."""
    (experts, hidden, intermediate), (rows, width) = down_proj.shape, pre_activation.shape
    if not rows:
        unfilled = allocate_gradients(d_y, x, weights, up_proj, down_proj, up_bias, down_bias, needs)
        return tuple(each.zero_() for each in unfilled)
    need_x, need_weights, need_up, need_down, need_up_bias, need_down_bias = needs
    d_y, weights, up_bias, down_bias = aligned(d_y), contiguous(weights), _aligned(up_bias), _aligned(down_bias)
    offsets, pre_activation, slots = offsets.contiguous(), aligned(pre_activation), 0 if order is None else len(order)
    by_token = {"order": address(order), "top_k": 1 if positions is None else positions.shape[-1]}
    weighing = {"weights": address(weights), "weights_dtype": 0 if weights is None else DTYPE_CODES[weights.dtype]}
    d_x = d_weights = d_up = d_down = d_up_bias = d_down_bias = None

    def launch(function: str, sources: Tensor, matrices: Any, result: Any, outputs: int, **fields: Any) -> None:
        sizes, epilogue = (rows, experts, sources.shape[-1], outputs), fields.pop("epilogue", gemm.STORE)
        run = gemm.launcher(function, d_y.dtype, d_y.get_device(), *sizes, epilogue=epilogue)
        run(sources.data_ptr(), address(matrices), address(result), offsets.data_ptr(), **fields)

    def new_rows(columns: int, wanted: bool) -> Any:
        return d_y.new_empty(rows, columns) if wanted else None

    # One GEMM, whose epilogue gives all that depends on the activation.
    d_pre = new_rows(width, need_x or need_up or (need_up_bias and not weigh_inputs))
    d_biased, weighted = new_rows(width, need_up_bias and weigh_inputs), new_rows(intermediate, need_down)
    if need_weights:
        d_weights = d_y.new_zeros(ceil_div(intermediate, gemm.TILE_OUTPUTS), slots, dtype=torch.float32)
    if any(needs[:5]):
        down, transposed = readable(down_proj)
        launch(
            "linear", d_y, down, d_pre, intermediate, transposed=not transposed, epilogue=gemm.GRADIENT, slots=slots,
            activation=gemm.packed_activation(activation), weigh_inputs=weigh_inputs, bias=address(up_bias),
            pre_activation=pre_activation.data_ptr(), down_bias=0 if weigh_inputs else address(down_bias),
            weighted=address(weighted), d_biased=address(d_biased), d_weights=address(d_weights),
            **by_token, **weighing,
        )  # fmt: skip

    # In the order that frees memory soonest.
    if need_down:
        d_down = empty_gradient(down_proj)
        launch("outer", d_y, weighted, d_down, intermediate, transposed=not is_transposed(down_proj), **by_token)
    del weighted
    if need_x:
        (up, transposed), d_x = readable(up_proj), new_rows(hidden, True)
        launch("linear", d_pre, up, d_x, hidden, transposed=not transposed)
        d_x = d_x if positions is None else combine.forward(d_x, None, positions, offsets)
    if need_up:
        assert x is not None
        d_up = empty_gradient(up_proj)
        launch("outer", aligned(x), d_pre, d_up, width, transposed=is_transposed(up_proj), **by_token)
    if need_up_bias:
        d_up_bias = d_y.new_empty(experts, width)
        launch("bias_gradient", d_biased if weigh_inputs else d_pre, None, d_up_bias, width)
    if need_down_bias:
        d_down_bias = d_y.new_empty(experts, hidden)
        launch("bias_gradient", d_y, None, d_down_bias, hidden, **by_token, **({} if weigh_inputs else weighing))
    if d_weights is not None and weights is not None:
        d_weights = d_weights.sum(0).view(weights.shape).to(weights.dtype)
    gradients = d_x, d_weights, d_up, d_down, d_up_bias, d_down_bias
    return tuple(d_y.new_empty(0) if each is None else each for each in gradients)


def allocate_gradients(d_y: Tensor, _: Any, *rest: Any) -> tuple[Tensor, ...]:
    """What `backward` returns, unfilled."""
    weights, up_proj, down_proj, up_bias, down_bias, *_, needs = rest
    return tuple(
        d_y.new_empty(0) if not need else empty_gradient(like) if is_matrix else like.new_empty(like.shape)
        for like, need, is_matrix in zip(
            (d_y, weights, up_proj, down_proj, up_bias, down_bias), needs, (0, 0, 1, 1, 0, 0), strict=True
        )
    )


def _allocate_sort(x: Tensor, indices: Tensor | None, experts: int) -> tuple[Tensor, ...]:
    shapes = (0, 0, 0) if indices is None else (indices.shape, experts, indices.numel())
    return tuple(x.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _aligned(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else aligned(bias)
