"""Everything about a call that is settled once per signature: the checks, the rule and the backend."""

import functools
from typing import Any, NamedTuple

import torch

from moe_gate import cuda, reference
from moe_gate.ops.backend import on_kernels, static
from moe_gate.ops.checks import INDEX_DTYPES, Spec, check_choice, check_operands
from moe_gate.rule import Rule

# A `Spec` as a bare tuple, which is quicker to make on every call.
Signature = tuple[tuple[int, ...], torch.dtype, torch.device]

_WIDENED_AT_ONCE = 2**24  # elements


class Plan(NamedTuple):
    rule: Rule
    options: tuple[Any, ...]
    """The rule's fields after `experts`."""
    return_logits: bool
    stats: bool
    index_dtype: torch.dtype
    batch_invariant: bool
    on_kernels: bool
    forward: cuda.Forward | None = None
    """The launcher for eager calls that need no gradient."""
    saving_forward: cuda.Forward | None = None
    """And for those that do."""

    @property
    def saves_all_logits(self) -> bool:
        """The gradient needs every logit only where every logit has one."""
        return self.return_logits or self.stats or self.rule.weighs_by_row


def make_plan(
    x: Signature,
    weight: Signature | None,
    bias: Signature | None,
    selection_bias: Signature | None,
    return_logits: bool,
    stats: bool,
    index_dtype: torch.dtype,
    batch_invariant: bool,
    backend: str,
    *options: Any,
) -> Plan:
    others = [None if signature is None else Spec(*signature) for signature in (weight, bias, selection_bias)]
    experts = check_operands(Spec(*x), *others)
    if torch.compiler.is_compiling():
        experts, options = static((experts,))[0], static(options)
    rule = Rule(experts, *options)
    check_choice("index_dtype", index_dtype, INDEX_DTYPES)
    dtype = cuda.operand_dtype(x[1], None if weight is None else weight[1])
    dtype = torch.float64 if bias is not None and bias[1] == torch.float64 else dtype
    served = on_kernels(
        backend, _obstacle, dtype, x[2], bias is not None, selection_bias is not None, experts, *options
    )
    return Plan(rule, options, bool(return_logits), bool(stats), index_dtype, bool(batch_invariant), served)


@functools.lru_cache(maxsize=1024, typed=True)
def cached_plan(x: Signature, weight: Signature | None, bias: Any, selection_bias: Any, *rest: Any) -> Plan:
    """`make_plan` for eager calls, with its launcher ready."""
    plan = make_plan(x, weight, bias, selection_bias, *rest)
    if not plan.on_kernels:
        return plan
    call = cuda.Call(
        plan.rule,
        x_dtype=x[1],
        weight_dtype=None if weight is None else weight[1],
        width=x[0][0],
        device=x[2],
        bias=bias is not None,
        selection_bias=selection_bias is not None,
        index_dtype=plan.index_dtype,
        batch_invariant=plan.batch_invariant,
        logits=plan.return_logits,
        stats=plan.stats,
    )
    saving = call._replace(logits=plan.saves_all_logits, picked=not plan.saves_all_logits)
    return plan._replace(forward=launcher(call), saving_forward=launcher(saving))


@functools.lru_cache(maxsize=1024)
def launcher(call: cuda.Call) -> cuda.Forward:
    return cuda.Forward(call, functools.partial(_library_gemm, batch_invariant=call.batch_invariant))


def _library_gemm(x: torch.Tensor, weight: torch.Tensor, batch_invariant: bool) -> torch.Tensor:
    """Float32 logits, for operands that the fused kernels do not take."""
    if x.dtype == weight.dtype != torch.float32 and not batch_invariant:
        return torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=torch.float32)
    # The definition widens its operands, so it gets the tokens a few at a time.
    chunks = x.reshape(-1, x.shape[-1]).split(max(1, _WIDENED_AT_ONCE // x.shape[-1]))
    logits = [reference.linear(chunk, weight, None, batch_invariant=batch_invariant) for chunk in chunks]
    return torch.cat(logits) if len(logits) > 1 else logits[0]


def _obstacle(dtype: torch.dtype, device: torch.device, bias: bool, selection_bias: bool, *fields: Any) -> str | None:
    return cuda.obstacle(Rule(*fields), dtype, device, bias=bias, selection_bias=selection_bias)
