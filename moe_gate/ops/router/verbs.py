"""`route` and `select`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate import reference
from moe_gate.interop.torch_internals import may_autocast, may_be_transformed
from moe_gate.operators import is_plain
from moe_gate.ops.autocast import autocast
from moe_gate.ops.checks import as_ids, as_mask, check_local_tokens, check_tensor
from moe_gate.ops.router.checks import check_options, check_tensors
from moe_gate.ops.router.gradient import route_with_gradient
from moe_gate.ops.router.linear import logits_of
from moe_gate.ops.router.operators import route_by_operator
from moe_gate.ops.router.plan import cached_plan, cached_rule, make_plan, make_rule
from moe_gate.options import RouterOptions
from moe_gate.routing import Routing
from moe_gate.rule import Rule

# A warm call looks its arguments up unchecked. After one of these, the checks run to name the argument at fault.
_LOOKUP_ERRORS = AttributeError, IndexError, TypeError, ValueError


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    softcap: float | None = None,
    round_logits: bool = False,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    return_logits: bool = False,
    stats: bool = False,
    index_dtype: torch.dtype = torch.int64,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Routing:
    """Chooses and weighs each token's `top_k` experts from the float32 logits `x @ weight.T + bias`.

    Args:
        x: `[..., hidden]`.
        weight: `[experts, hidden]`, as in `nn.Linear`.
        top_k: Experts per token. The lower id wins a tie.
        bias: `[experts]`, added to the logits.
        score: "softmax", "sigmoid" or "sqrt_softplus".
        renormalize: Make the K weights sum to 1 before `scale`.
        scale: Multiplies the weights.
        selection_bias: `[experts]`, added to the scores to choose experts, and never to the weights.
        num_groups: Split the experts into this many equal, contiguous groups.
        top_groups: Choose only within this many of the best groups.
        group_top: A group ranks by the sum of this many of its best biased scores.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        round_logits: Round the logits to `x`'s dtype first, as a stock `nn.Linear` does.
        mask: `[...]`, true or not 0 for real tokens. The others get zero weights and count for nothing.
        indices: `[..., top_k]` integers. Replay these experts, with weights from today's logits.
        return_logits: Fill `Routing.logits`.
        stats: Fill `Routing.counts` and `Routing.shares`, and enable both losses.
        index_dtype: `torch.int64` or `torch.int32`.
        batch_invariant: Give a token the same bits in any batch, at any position.
        backend: "cutlass" runs the kernels or raises, "torch" is the reference, and "auto" prefers the kernels.
    """
    if weight is None:
        check_tensor("weight", weight)
    fields = top_k, score, renormalize, scale, num_groups, top_groups, group_top, softcap, round_logits
    rule = _rule(x, weight, bias, selection_bias, fields)
    options = RouterOptions(return_logits, stats, index_dtype, batch_invariant, backend)
    return route_by_rule(x, weight, bias, rule, selection_bias, mask, indices, options=options)


def select(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    softcap: float | None = None,
    round_logits: bool = False,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    return_logits: bool = False,
    stats: bool = False,
    index_dtype: torch.dtype = torch.int64,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Routing:
    """`route` on given `[..., experts]` logits, with the same options."""
    fields = top_k, score, renormalize, scale, num_groups, top_groups, group_top, softcap, round_logits
    rule = _rule(logits, None, None, selection_bias, fields)
    options = RouterOptions(return_logits, stats, index_dtype, batch_invariant, backend)
    return route_by_rule(logits, None, None, rule, selection_bias, mask, indices, options=options)


def route_by_rule(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    selection_bias: Tensor | None = None,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    *,
    options: RouterOptions,
) -> Routing:
    """`route` for a caller that has its `Rule`. Without a weight it is `select`, and `x` holds logits."""
    if indices is not None and options.histogram:  # The cutoffs are those of the rule's own choice.
        histogram = histogram_of(x, weight, bias, rule, selection_bias, mask, options=options)
        replaying = options._replace(histogram=False)
        return route_by_rule(x, weight, bias, rule, selection_bias, mask, indices, options=replaying).replace(
            histogram=histogram
        )
    if weight is not None and may_autocast():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    operands = x, weight, bias, selection_bias, mask, indices
    if not (may_cache := is_plain(*operands)):
        check_local_tokens(x)
    try:
        call, on_kernels, forward, saving_forward = (cached_plan if may_cache else make_plan)(
            rule,
            ((x.shape[-1],) if x.ndim else (), x.dtype, x.device),
            None if weight is None else (weight.shape, weight.dtype, weight.device),
            None if bias is None else (bias.shape, bias.dtype, bias.device),
            None if selection_bias is None else (selection_bias.shape, selection_bias.dtype, selection_bias.device),
            options,
        )
    except _LOOKUP_ERRORS:
        check_tensors(x, weight, bias, selection_bias)
        check_options(options)
        raise
    rule = call.rule
    if mask is not None or indices is not None:
        mask = None if mask is None else as_mask(mask, x)
        indices = None if indices is None else as_ids(indices, x, rule.top_k)
        operands = x, weight, bias, selection_bias, mask, indices

    if not on_kernels:
        return _narrowed(reference.route(x, weight, bias, rule, selection_bias, mask, indices, options), options)

    if indices is not None:
        reference.check_range(indices if mask is None else indices * mask.unsqueeze(-1), rule.experts)
    for_backward = torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad) or (bias is not None and bias.requires_grad)
    )
    if forward is None or saving_forward is None:
        # Under `vmap`, a tensor does not show that it requires a gradient.
        may_hide_it = not is_compiling() and may_be_transformed() and torch.is_grad_enabled()
        outputs = route_by_operator(call, operands, for_backward or may_hide_it)
    elif for_backward:
        outputs = route_with_gradient(saving_forward, operands, call.logits)
    else:
        outputs = forward(x, weight, bias, selection_bias, mask, indices, logits_of)
    weights, chosen, logits, counts, shares, balance, z, _picked, histogram = outputs
    kept = None if mask is None else mask.unsqueeze(-1).expand_as(chosen)
    routing = Routing(weights, chosen, rule.experts, kept, logits, counts, shares, balance, z, None, histogram)
    return _narrowed(routing, options) if for_backward or forward is None else routing


def histogram_of(*operands: Any, options: RouterOptions) -> Tensor | None:
    """Quantile balancing's histogram, from a call of its own. `operands` are `route_by_rule`'s, up to the mask."""
    only = RouterOptions(batch_invariant=options.batch_invariant, backend=options.backend, histogram=True)
    with torch.no_grad():
        return route_by_rule(*operands, options=only).histogram


def _rule(x: Tensor, weight: Tensor | None, bias: Tensor | None, selection_bias: Tensor | None, fields: Any) -> Rule:
    """`fields` are those of the rule after the number of experts."""
    try:
        experts = x.shape[-1] if weight is None else weight.shape[0]
        return (make_rule if is_compiling() else cached_rule)(experts, *fields)
    except _LOOKUP_ERRORS:
        check_tensors(x, weight, bias, selection_bias)  # A wrong operand is the better explanation.
        Rule(experts, *fields)
        raise


def _narrowed(routing: Routing, options: RouterOptions) -> Routing:
    if options.weights_dtype != torch.float32:
        routing = routing.replace(weights=routing.weights.to(options.weights_dtype))
    if options.logits_dtype != torch.float32 and routing.logits is not None:
        routing = routing.replace(logits=routing.logits.to(options.logits_dtype))
    return routing
