"""The forward pass of a layer with adapters, on the grouped GEMMs.

A GEMM on 16-bit weights adds its adapter's product as it sums. A quantised one cannot, so there that product is a GEMM
of its own, and is added afterwards.
"""

from typing import Any

from torch import Tensor

from moe_gate.cuda.experts import gemm
from moe_gate.cuda.experts.launches import routing_fields
from moe_gate.cuda.experts.linear import gemm_like, multiply
from moe_gate.cuda.experts.lora import Adapters
from moe_gate.cuda.experts.operands import (
    Factors,
    Operands,
    Saved,
    Settings,
    allocate_saved,
    narrow_width,
    projections,
    token_fields,
    weighing_fields,
)
from moe_gate.cuda.experts.tiling import Epilogue
from moe_gate.cuda.permute import combine, dispatch
from moe_gate.cuda.permute.sort import count_ctas
from moe_gate.cuda.structs import address
from moe_gate.projection import Projection


def run(operands: Operands, factors: Factors, settings: Settings, saved: Saved | None) -> Tensor:
    """For operands that are readable."""
    x, rows, (up, down) = operands.x, settings.rows, projections(operands, settings)
    pre_activation = None if saved is None else saved.pre_activation
    if saved is None:
        saved = allocate_saved(operands, factors, settings._replace(rows=0), save=True)
        saved = saved._replace(narrow=x.new_empty(rows * narrow_width(factors)))
    offsets = _sort(operands, saved) if operands.offsets is None else operands.offsets
    assert saved.narrow is not None
    by_token, (_, hidden, intermediate, *_) = token_fields(operands, saved), down.layout
    adapters = Adapters(factors, settings, x, offsets, by_token)
    narrow, routed_experts = adapters.split(saved.narrow), routing_fields(operands)["mapped_experts"]

    def project(inputs: Tensor, projection: Projection, result: Tensor, **fields: Any) -> Tensor:
        multiply(inputs, rows, offsets, projection, routed_experts, result=result.data_ptr(), **fields)
        return result

    def step(side: str, inputs: Tensor) -> dict[str, int]:
        if not adapters.has(side):
            return {}
        adapters.multiply(f"{side}_a", inputs, narrow[side])
        return adapters.step(f"{side}_b", narrow[side])

    def change(side: str, inputs: Tensor) -> Tensor:
        adapters.multiply(f"{side}_a", inputs, narrow[side])
        factor = adapters.packed[f"{side}_b"].mT
        return project(narrow[side], Projection(factor), x.new_empty(rows, factor.shape[1]))

    activated, gathering = x.new_empty(rows, intermediate), {**by_token, "slots": len(saved.order)}
    activating = {
        "activation": gemm.packed_activation(settings.activation),
        "weigh_inputs": settings.weigh_inputs,
        **weighing_fields(operands.routing_weights),
        **gathering,
    }
    if up.scales is None or not adapters.has("up"):
        activating |= {"epilogue": Epilogue.ACTIVATE, "pre_activation": address(pre_activation), **step("up", x)}
        project(x, up, activated, **activating)
    else:
        added, bias = change("up", x), None if up.bias is None else up.bias.to(x.dtype)
        pre_activation = x.new_empty(added.shape) if pre_activation is None else pre_activation
        project(x, up._replace(bias=None), pre_activation, **gathering)
        gemm.launcher("add_and_activate", gemm_like(x, rows, up.layout._replace(format=None, scales_dtype=None)))(
            activations=added.data_ptr(),
            pre_activation=pre_activation.data_ptr(),
            bias=address(bias),
            result=activated.data_ptr(),
            offsets=offsets.data_ptr(),
            **activating,
        )
        del added, pre_activation

    results = x.new_empty(rows, hidden)
    if down.scales is None or not adapters.has("down"):
        project(activated, down, results, **step("down", activated))
    else:
        project(activated, down, results).add_(change("down", activated))
    if operands.offsets is not None:
        return results
    return combine.forward(
        results, None if settings.weigh_inputs else operands.routing_weights, saved.positions, offsets
    )


def _sort(operands: Operands, saved: Saved) -> Tensor:
    """Fills in the sort's results, and returns the offsets."""
    slots, experts = len(saved.order), len(saved.offsets)
    ctas = count_ctas(slots, experts)
    counts = saved.offsets.new_empty(ctas, experts + 1)
    dispatch.KERNEL.launcher("sort", counts.get_device())(
        ids=address(operands.indices),
        kept=address(operands.kept),
        positions=saved.positions.data_ptr(),
        offsets=saved.offsets.data_ptr(),
        counts=counts.data_ptr(),
        slots=slots,
        experts=experts,
        ctas=ctas,
        order=saved.order.data_ptr(),
        expert_map=address(operands.expert_map),
        **routing_fields(operands),
    )
    return saved.offsets
