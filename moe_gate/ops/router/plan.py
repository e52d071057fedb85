"""Everything about a call that is settled once per signature: the checks, the rule and the backend."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from moe_gate.cuda import router as kernels
from moe_gate.ops.backend import on_kernels, static
from moe_gate.ops.checks import Spec
from moe_gate.ops.router.checks import check_operands, check_options
from moe_gate.ops.router.linear import logits_of
from moe_gate.options import RouterOptions
from moe_gate.reference.router.quantile import check_quantile_rule
from moe_gate.rule import Rule

# A `Spec` as a bare tuple, which is quicker to make on every call.
Signature = tuple[tuple[int, ...], torch.dtype, torch.device]

_RULE_FIELDS = tuple(field.name for field in dataclasses.fields(Rule))
cached_rule = functools.lru_cache(maxsize=1024, typed=True)(Rule)


class Plan(NamedTuple):
    call: kernels.Call
    on_kernels: bool
    forward: kernels.Forward | None = None
    """Launches the eager calls that need no gradient."""
    saving_forward: kernels.Forward | None = None
    """Launches the eager calls that need one, and returns what the backward kernel reads."""

    def run_fused(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """The weights, indices and logits of a `fused_plan`, with no checks."""
        forward: Any = self.forward
        x, weight, bias, selection_bias = operands
        return forward(x, weight, bias, selection_bias, None, None, logits_of)[:3]


def make_rule(*fields: Any) -> Rule:
    """`Rule(*fields)`, validated once for each value."""
    return Rule(*static(fields)) if is_compiling() else cached_rule(*fields)


def rule_fields(rule: Rule) -> tuple[Any, ...]:
    """For operators and for `torch.compile`'s constants, neither of which can be a dataclass."""
    return tuple(getattr(rule, name) for name in _RULE_FIELDS)


def saves_all_logits(call: kernels.Call) -> bool:
    """The gradient needs every logit only where every logit has one."""
    return call.logits or call.stats or call.rule.weighs_by_row


def make_plan(
    rule: Rule,
    x: Signature,
    weight: Signature | None,
    bias: Signature | None,
    selection_bias: Signature | None,
    options: RouterOptions,
) -> Plan:
    weight_spec, bias_spec, selection_spec = [Spec(*s) if s else None for s in (weight, bias, selection_bias)]
    experts = check_operands(Spec(*x), weight_spec, bias_spec, selection_spec)
    rule = make_rule(experts, *rule_fields(rule)[1:])  # A gate's weight may have been replaced by a larger one.
    check_options(options)
    histogram = options.histogram and selection_bias is not None
    if histogram:
        check_quantile_rule(rule)
    (width,), x_dtype, device = x
    call = kernels.Call(
        rule,
        x_dtype=x_dtype,
        weight_dtype=None if weight_spec is None else weight_spec.dtype,
        width=width,
        device=device,
        bias=bias is not None,
        selection_bias=selection_bias is not None,
        index_dtype=options.index_dtype,
        batch_invariant=bool(options.batch_invariant),
        logits=bool(options.return_logits),
        stats=bool(options.stats),
        weights_dtype=options.weights_dtype,
        logits_dtype=options.logits_dtype,
        histogram=histogram,
    )
    dtype = torch.float64 if bias_spec is not None and bias_spec.dtype == torch.float64 else x_dtype
    facts = call.weight_dtype, width, call.bias, call.selection_bias, call.batch_invariant, histogram
    return Plan(call, on_kernels(options.backend, _obstacle, dtype, device, *facts, *rule_fields(rule)))


@functools.lru_cache(maxsize=1024)
def cached_plan(*arguments: Any) -> Plan:
    """`make_plan` for eager calls, with its launchers ready."""
    plan = make_plan(*arguments)
    if not plan.on_kernels:
        return plan
    call, dense = plan.call, saves_all_logits(plan.call)
    saving = call._replace(logits=dense, picked=not dense, weights_dtype=torch.float32, logits_dtype=torch.float32)
    return plan._replace(forward=kernels.forward_for(call), saving_forward=kernels.forward_for(saving))


def fused_plan(operands: tuple[Any, ...], rule: Rule, options: RouterOptions) -> Plan | None:
    """The plan that routes the tokens, the weight and both biases, if it has fused kernels."""
    x, *others = operands
    signatures = [None if each is None else (each.shape, each.dtype, each.device) for each in others]
    plan = cached_plan(rule, ((x.shape[-1],), x.dtype, x.device), *signatures, options)
    return plan if plan.forward and plan.forward.fuses(False) else None


def _obstacle(
    dtype: torch.dtype,
    device: torch.device,
    weight_dtype: torch.dtype | None,
    width: int,
    bias: bool,
    selection_bias: bool,
    batch_invariant: bool,
    histogram: bool,
    *fields: Any,
) -> str | None:
    rule = Rule(*fields)
    call = kernels.Call(rule, dtype, weight_dtype, width, device, bias, selection_bias)
    return kernels.obstacle(call._replace(batch_invariant=batch_invariant, histogram=histogram))
