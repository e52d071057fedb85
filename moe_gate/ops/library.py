"""The kernels as `torch.library` operators, with their shapes and their gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_gate import cuda
from moe_gate.ops.eager import refuse_double_backward
from moe_gate.ops.gradient import linear_gradients
from moe_gate.ops.plan import Plan, launcher
from moe_gate.rule import Rule

_RULE = (
    "int top_k, str score, bool renormalize, float scale, int num_groups, int top_groups, int group_top, "
    "float? softcap, bool round_logits"
)
_library = torch.library.Library("moe_gate", "DEF")
# Returns `cuda.Outputs`, with empty tensors for what was not asked for. Without a weight, `x` holds logits.
_library.define(
    "route(Tensor x, Tensor? weight, Tensor? bias, Tensor? selection_bias, Tensor? mask, Tensor? indices, "
    f"bool logits, bool stats, bool picked, ScalarType index_dtype, bool batch_invariant, {_RULE}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# Returns the logits' gradient. `saved` holds all logits if `dense`, and else those of the chosen experts.
_library.define(
    "route_backward(Tensor saved, Tensor indices, Tensor? mask, Tensor? counts, Tensor? d_weights, Tensor? d_logits, "
    f"Tensor? d_shares, Tensor? d_balance, Tensor? d_z, bool dense, ScalarType dtype, int experts, {_RULE}) -> Tensor"
)


def route_by_operator(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    indices: Tensor | None,
    plan: Plan,
    for_backward: bool,
) -> cuda.Outputs:
    dense = plan.saves_all_logits if for_backward else plan.return_logits
    weights, chosen, logits, counts, shares, balance, z, _ = torch.ops.moe_gate.route(
        x, weight, bias, None if selection_bias is None else selection_bias.detach(), mask, indices,
        dense, plan.stats, for_backward and not dense, plan.index_dtype, plan.batch_invariant, *plan.options,
    )  # fmt: skip
    if not plan.stats:
        counts = shares = balance = z = None
    return weights, chosen, logits if plan.return_logits else None, counts, shares, balance, z, None


def _describe(x: Tensor, weight: Tensor | None, *rest: Any) -> cuda.Call:
    bias, selection_bias, _, _, logits, stats, picked, index_dtype, batch_invariant, *options = rest
    return cuda.Call(
        Rule(int(x.shape[-1] if weight is None else weight.shape[0]), *options),
        x_dtype=x.dtype,
        weight_dtype=None if weight is None else weight.dtype,
        width=int(x.shape[-1]),
        device=x.device,
        bias=bias is not None,
        selection_bias=selection_bias is not None,
        index_dtype=index_dtype,
        batch_invariant=batch_invariant,
        logits=logits,
        stats=stats,
        picked=picked,
    )


def _filled(outputs: cuda.Outputs) -> tuple[Tensor, ...]:
    return tuple(outputs[0].new_empty(0) if output is None else output for output in outputs)


def _route(*args: Any) -> tuple[Tensor, ...]:
    return _filled(launcher(_describe(*args))(*args[:6]))


def _route_fake(*args: Any) -> tuple[Tensor, ...]:
    call, x = _describe(*args), args[0]
    weights = x.new_empty(*x.shape[:-1], call.rule.top_k, dtype=torch.float32)
    return _filled((weights, torch.empty_like(weights, dtype=call.index_dtype), *cuda.allocate_extras(call, weights)))


def _route_backward(*args: Any) -> Tensor:
    dense, dtype, *fields = args[9:]
    return cuda.backward(Rule(*fields), dense, dtype, *args[:9])


def _route_backward_fake(saved: Tensor, *args: Any) -> Tensor:
    dtype, experts = args[9:11]
    return saved.new_empty(*saved.shape[:-1], experts, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, _, mask, _, ctx.dense, ctx.stats, has_picked, _, _, *ctx.options = inputs
    _, chosen, logits, counts, *_, picked = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(picked)
    ctx.differentiable = has_picked or ctx.dense
    ctx.experts = x.shape[-1] if weight is None else weight.shape[0]
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    # What gradient.py's two nodes save, in their order: a checkpoint may be run by one way and recomputed by the other.
    linear = (None, None, None) if weight is None else (x if weight.requires_grad else None, weight, mask)
    ctx.save_for_backward(*linear, logits if ctx.dense else picked, chosen, mask, counts if ctx.stats else None)


def _gradient(ctx: Any, d_weights: Any, _: Any, d_logits: Any, __: Any, *d_stats: Any) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    if not ctx.differentiable:
        raise RuntimeError("this graph was traced without gradients: trace it again with inputs that require them")
    x, weight, _, saved, chosen, mask, counts = ctx.saved_tensors
    dtype = ctx.x_dtype if weight is None else cuda.operand_dtype(ctx.x_dtype, weight.dtype)
    dz = torch.ops.moe_gate.route_backward(
        saved, chosen, mask, counts, d_weights, d_logits if ctx.dense else None,
        *(d_stats[:3] if ctx.stats else (None, None, None)), ctx.dense, dtype, ctx.experts, *ctx.options,
    )  # fmt: skip
    unused = (None,) * (8 + len(ctx.options))
    if weight is None:
        return dz, None, None, *unused
    return *linear_gradients(ctx, dz, x, weight, mask), *unused


_library.impl("route", _route, "CUDA")
_library.impl("route_backward", _route_backward, "CUDA")
torch.library.register_fake("moe_gate::route", _route_fake, lib=_library)
torch.library.register_fake("moe_gate::route_backward", _route_backward_fake, lib=_library)
torch.library.register_autograd("moe_gate::route", _gradient, setup_context=_save, lib=_library)
