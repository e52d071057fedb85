"""`apply_experts`, and `swiglu_experts` and `grouped_linear` for rows that are already sorted."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate.cuda.experts.forward import launches_for
from moe_gate.cuda.experts.launches import Launches
from moe_gate.cuda.experts.operands import Factors, Operands, Settings, is_readable
from moe_gate.cuda.green import usable_sms
from moe_gate.interop.torch_internals import any_requires_grad, may_autocast
from moe_gate.launch_cache import LaunchCache
from moe_gate.low_rank import LowRank
from moe_gate.ops.autocast import autocast
from moe_gate.ops.checks import INDEX_DTYPES, check_offsets, check_operand, check_rows
from moe_gate.ops.experts import checks, stepwise
from moe_gate.ops.experts.fused import PlainExperts, fused_experts
from moe_gate.ops.experts.plan import Implementation, choose, start_builds
from moe_gate.ops.permute.verbs import check_routing, combine_rows, dispatch_rows
from moe_gate.projection import Projection, Weight, as_projection
from moe_gate.reference.experts import NAMED, Activation, as_activation
from moe_gate.routing import Routing
from moe_gate.settings import check_flag

Parameters = tuple[Weight, Weight, Tensor | None, Tensor | None]
"""The up and down projections, and their biases."""

_checked: LaunchCache[Launches | Settings] = LaunchCache(with_gradients=True)
"""Calls that the fused kernels served: their launches, or if they need gradients, their settings."""


def apply_experts(
    x: Tensor,
    routing: Routing,
    up_proj: Weight,
    down_proj: Weight,
    *,
    activation: str | Activation = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_lora: LowRank | None = None,
    down_lora: LowRank | None = None,
    weigh_inputs: bool = False,
    max_kept: int | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Each token's weighted sum of its experts' `down(activation(up(token)))`. Autocast casts the operands.

    Args:
        x: `[..., hidden]`.
        routing: Of the same tokens, from any gate.
        up_proj: `[experts, intermediate, hidden]`, or for a gated activation `[experts, 2 * intermediate, hidden]`
            with the gate's half first. Either projection may be the `.mT` of a contiguous tensor, or a
            `QuantizedWeight`.
        down_proj: `[experts, hidden, intermediate]`.
        activation: "swiglu", "geglu" (tanh GELU) or "situglu" (Kimi K3's), which are gated, "gelu" or "relu2", or any
            `Activation`.
        up_bias: `[experts, outputs]`, as is `down_bias`. Beside a quantised weight it may be float32.
        up_lora: An adapter that is added to `up_proj`, as `down_lora` is to `down_proj`.
        weigh_inputs: Multiply a slot's input by its weight, in place of its output.
        max_kept: A promise that `routing.kept` is true for no more slots than this. Only they then take memory.
        expert_map: `[routing.num_experts]` integers: each expert's place in the weights, or -1 if it is on another
            rank. Such experts' slots are skipped, and so are slots whose id is -1.
        out: Where to write the result, in a call without gradients. It may be `x`.
        backend: "cutlass" runs our kernels or raises, "torch" is the reference, and "auto" prefers the kernels.
    """
    activation = as_activation(activation)
    x, up, down = _cast(x, (up_proj, down_proj, up_bias, down_bias), activation, up_lora, down_lora)
    signature, is_adapted = None, up_lora is not None or down_lora is not None
    factors, scales = _adapters(up_lora, down_lora) if is_adapted else ((), ())
    if max_kept is None and isinstance(routing, Routing) and not is_compiling():
        tensors = _tensors(x, up, down, routing, expert_map)
        choices = activation.code, weigh_inputs, up.halves, down.halves, routing.num_experts, backend, scales
        signature, known = _checked.find((*tensors, out, *factors), *choices)
        if isinstance(known, Settings):
            return PlainExperts.apply(*tensors, *Factors(*factors), known)
        if known and known.sms == usable_sms(known.device) and (y := known.try_call(tensors, out)) is not None:
            return y

    check_routing(x, routing)
    if expert_map is not None:
        check_operand("expert_map", expert_map, INDEX_DTYPES, x.device, (routing.num_experts,))
    experts = routing.num_experts if expert_map is None else "experts"
    layouts = checks.check_projections("up_proj", up, down, x, experts, activation)
    weigh_inputs, row_count = check_flag("weigh_inputs", weigh_inputs), checks.count_rows(routing, max_kept)
    operands = Operands(*_tensors(x, up, down, routing, expert_map))
    rows = routing.indices.numel() if row_count is None else row_count
    if out is not None:
        checks.check_out(out, x, (*operands, *factors))
    start_builds(x, layouts, backend)
    chosen = choose(backend, x, rows, up, down)

    if _fuses(chosen, activation, routing.weights, *factors):
        settings = Settings(rows, activation.code, weigh_inputs, up.halves, down.halves, *scales)
        if signature and torch.is_grad_enabled() and any_requires_grad(*operands, *factors):
            _checked.add(signature, settings)
        elif (
            signature
            and rows
            and not is_adapted
            and (out is None or out.is_contiguous())
            and is_readable(operands, settings)
        ):
            _checked.add(signature, launches := launches_for(operands, settings, save=False))
            if (y := launches.try_call(operands, out)) is not None:
                return y
        y = fused_experts(operands, Factors(*factors), settings)
    else:
        if expert_map is not None:
            routing = stepwise.localize(routing, expert_map, down.layout.experts)
        sorted_rows, plan = dispatch_rows(x, routing, backend, row_count)
        if weigh_inputs:
            sorted_rows, plan = stepwise.weigh_rows(sorted_rows, plan)
        y = combine_rows(stepwise.run_on_rows(chosen, sorted_rows, plan.offsets, up, down, activation), plan, backend)
    return y if out is None else out.copy_(y)


def swiglu_experts(
    rows: Tensor, offsets: Tensor, gate_up_proj: Weight, down_proj: Weight, *, backend: str = "auto"
) -> Tensor:
    """Runs each expert's `down(silu(gate(row)) * up(row))` on its rows. Autocast casts the operands.

    Rows past the last offset are not read. There the result and the gradient of `rows` hold any bits, which
    `combine` and `dispatch` ignore.

    Args:
        rows: `[rows, hidden]`, sorted by expert.
        offsets: `[experts]`, int32: where each expert's rows end.
        gate_up_proj: `[experts, 2 * intermediate, hidden]`: the gate's weight, and below it the up projection's.
        down_proj: `[experts, hidden, intermediate]`.
        backend: As in `apply_experts`.
    """
    return sorted_experts(rows, offsets, (gate_up_proj, down_proj, None, None), NAMED["swiglu"], backend)


def sorted_experts(
    rows: Tensor,
    offsets: Tensor,
    parameters: Parameters,
    activation: Activation,
    backend: str,
    up_lora: LowRank | None = None,
    down_lora: LowRank | None = None,
) -> Tensor:
    """`swiglu_experts` for any activation, biases and adapters."""
    rows, up, down = _cast(rows, parameters, activation, up_lora, down_lora)
    factors, scales = _adapters(up_lora, down_lora)
    check_offsets("offsets", offsets, check_rows("rows", rows))
    up_name = "gate_up_proj" if activation.gated else "up_proj"
    checks.check_projections(up_name, up, down, rows, offsets.shape[0], activation)
    chosen = choose(backend, rows, rows.shape[0], up, down)
    if not _fuses(chosen, activation, *factors):
        return stepwise.run_on_rows(chosen, rows, offsets, up, down, activation)
    operands = Operands(*_tensors(rows, up, down, None, None, offsets))
    settings = Settings(rows.shape[0], activation.code, False, up.halves, down.halves, *scales)
    return fused_experts(operands, Factors(*factors), settings)


def grouped_linear(
    rows: Tensor,
    offsets: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    lora: LowRank | None = None,
    backend: str = "auto",
) -> Tensor:
    """`F.linear` with each expert's own weight and bias on its rows. Autocast casts the operands.

    Rows past the last offset are not read. There the result and the gradient of `rows` are zero.

    Args:
        rows: `[rows, inputs]`, sorted by expert.
        offsets: `[experts]`, int32: where each expert's rows end.
        weight: `[experts, outputs, inputs]`. It may be the `.mT` of a contiguous tensor, or a `QuantizedWeight`.
        bias: `[experts, outputs]`.
        lora: An adapter that is added to the weight.
        backend: As in `apply_experts`.
    """
    rows, projection = autocast(rows), _autocast(as_projection(weight, bias, stacks_halves=None, lora=lora))
    check_offsets("offsets", offsets, check_rows("rows", rows))
    checks.check_projection(("weight", "bias"), projection, rows, offsets.shape[0], "outputs", rows.shape[1])
    if lora is not None:
        checks.check_lora("lora", lora, projection.layout, rows)
    return stepwise.project(choose(backend, rows, rows.shape[0], projection), rows, offsets, projection, True)


def _fuses(chosen: Implementation, activation: Activation, *floats: Tensor | None) -> bool:
    """Whether one operator runs the layer. `floats` are the operands that need not have the tokens' dtype."""
    are_narrow = all(each is None or each.dtype != torch.float64 for each in floats)
    return chosen.runs_whole_layer and bool(activation.code) and are_narrow


def _cast(
    x: Tensor, parameters: Parameters, activation: Activation, up_lora: LowRank | None, down_lora: LowRank | None
) -> tuple[Tensor, Projection, Projection]:
    """The tokens and both projections, as autocast leaves them. Nothing is checked."""
    up_proj, down_proj, up_bias, down_bias = parameters
    up = as_projection(up_proj, up_bias, activation.gated and not activation.interleaved, up_lora)
    down = as_projection(down_proj, down_bias, False, down_lora)
    return (autocast(x), _autocast(up), _autocast(down)) if may_autocast() else (x, up, down)


def _adapters(up_lora: LowRank | None, down_lora: LowRank | None) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    """The fields of `Factors`, and the two scales. What is no `LowRank` is left for the checks to refuse."""
    up, down = [
        (each.a, each.b, each.scale) if isinstance(each, LowRank) else (each, each, 1.0)
        for each in (up_lora, down_lora)
    ]
    return (*up[:2], *down[:2]), (up[2], down[2])


def _autocast(projection: Projection) -> Projection:
    weight, bias, scales, halves, lora = projection
    if scales is None:
        return Projection(autocast(weight), autocast(bias), None, False, lora)
    bias = bias if getattr(bias, "dtype", None) == torch.float32 else autocast(bias)
    return Projection(weight, bias, scales, halves, lora)


def _tensors(
    x: Tensor,
    up: Projection,
    down: Projection,
    routing: Routing | None,
    expert_map: Tensor | None,
    offsets: Tensor | None = None,
) -> tuple[Any, ...]:
    """The fields of `Operands`, in a plain tuple, which is quicker to make."""
    weights, indices, kept = (None, None, None) if routing is None else (routing.weights, routing.indices, routing.kept)
    projections = up.weight, down.weight, up.bias, down.bias, up.scales, down.scales
    return x, weights, *projections, indices, kept, expert_map, offsets
