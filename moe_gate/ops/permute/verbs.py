"""`dispatch` and `combine`."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gate.cuda.permute import obstacle
from moe_gate.ops.backend import on_kernels
from moe_gate.ops.checks import (
    FLOATS,
    INDEX_DTYPES,
    check_kind,
    check_local_tokens,
    check_offsets,
    check_operand,
    check_rows,
    check_tensor,
)
from moe_gate.ops.permute import operators
from moe_gate.reference import permute as reference
from moe_gate.routing import Routing
from moe_gate.settings import check_integer, check_type, plain

MAX_SLOTS = 2**31 - 2**20  # Offsets are int32, and the sort rounds each warp's part up.
_PER_SLOT = "one value per slot"


class DispatchPlan(NamedTuple):
    """Where `dispatch` put each slot, a slot being one of a token's K choices."""

    offsets: Tensor
    """`[experts]`, int32: where each expert's rows end, as `grouped_mm` takes it."""
    positions: Tensor
    """`[..., K]`, int32: each slot's row. It is at or past the last offset for slots that are not kept."""
    weights: Tensor
    """`[..., K]`: the routing's weights."""


def dispatch(x: Tensor, routing: Routing, *, backend: str = "auto") -> tuple[Tensor, DispatchPlan]:
    """Copies each token once for each of its experts, into rows sorted by expert and then by token.

    Args:
        x: `[..., hidden]`.
        routing: Of the same tokens, from any gate.
        backend: "cutlass" runs the kernels or raises, "torch" is the reference, and "auto" prefers the kernels.

    Returns:
        `[tokens * K, hidden]` rows, and the plan for `combine`. The rows of masked and dropped slots come last,
        past `plan.offsets[-1]`, and are zero.
    """
    check_routing(x, routing)
    return dispatch_rows(x, routing, backend)


def dispatch_rows(
    x: Tensor, routing: Routing, backend: str, row_count: int | None = None
) -> tuple[Tensor, DispatchPlan]:
    """`dispatch` without its checks. It can make just the first `row_count` rows, which must hold the kept slots."""
    experts = plain(routing.num_experts)
    run = operators.dispatch if on_kernels(backend, obstacle, x.dtype, x.device, experts) else reference.dispatch
    rows, positions, offsets = run(x, routing.indices, routing.kept, experts, row_count)
    return rows, DispatchPlan(offsets, positions, routing.weights)


def combine(expert_rows: Tensor, plan: DispatchPlan, *, backend: str = "auto") -> Tensor:
    """Each token's weighted sum of its rows: `[..., width]`, summed in float32 and rounded to the rows' dtype.

    Args:
        expert_rows: `[tokens * K, width]`, in the order of `dispatch`'s rows. Those past the last offset are not
            read, and their gradient is zero.
        plan: From `dispatch`.
        backend: As for `dispatch`.
    """
    _check_plan(expert_rows, plan)
    return combine_rows(expert_rows, plan, backend)


def combine_rows(expert_rows: Tensor, plan: DispatchPlan, backend: str) -> Tensor:
    """`combine` without its checks, for as many rows as `dispatch_rows` made."""
    offsets, positions, weights = plan.offsets, plan.positions, plan.weights
    dtype = torch.float64 if weights.dtype == torch.float64 else expert_rows.dtype
    if on_kernels(backend, obstacle, dtype, expert_rows.device):
        return operators.combine(expert_rows, weights, positions, offsets)
    return reference.combine(expert_rows, weights, positions, offsets)


def check_routing(x: Tensor, routing: Routing) -> None:
    check_tensor("x", x)
    check_local_tokens(x)
    device = x.device
    check_kind("x", x, FLOATS, device)
    tokens, slots = x.shape, check_slots(routing, device)
    if not tokens or tokens[:-1] != slots[:-1] or tokens[-1] == 0:
        raise ValueError(
            f"x has shape {list(tokens)} and routing.indices {list(slots)}, but they must be [..., hidden] and "
            "[..., K] over the same tokens, with hidden at least 1"
        )
    if routing.indices.numel() > MAX_SLOTS:
        raise ValueError(f"routing has {routing.indices.numel()} slots, but one call takes at most {MAX_SLOTS}")


def check_slots(routing: Routing, device: torch.device | None = None) -> torch.Size:
    """What any router must fill in, ours or not. Returns the shape of the slots."""
    indices = check_type("routing", routing, Routing, "a Routing").indices
    check_tensor("routing.indices", indices)
    device, slots = device or indices.device, indices.shape
    check_kind("routing.indices", indices, INDEX_DTYPES, device)
    if not slots or slots[-1] == 0:
        raise ValueError(f"routing.indices has shape {list(slots)}, but must be [..., K] with K at least 1")
    check_operand("routing.weights", routing.weights, FLOATS, device, slots, _PER_SLOT)
    if routing.kept is not None:
        check_operand("routing.kept", routing.kept, (torch.bool,), device, slots, _PER_SLOT)
    if type(routing.num_experts) is not int or routing.num_experts < 1:
        _check_num_experts(routing.num_experts)
    return slots


def _check_num_experts(experts: object) -> None:
    if not (isinstance(experts, torch.SymInt) or (isinstance(experts, Tensor) and torch.jit.is_tracing())):  # a size
        check_integer("routing.num_experts", experts, 1)


def _check_plan(rows: Tensor, plan: DispatchPlan) -> None:
    check_type("plan", plan, DispatchPlan, "the DispatchPlan that dispatch() returned")
    device = check_rows("expert_rows", rows)
    check_offsets("plan.offsets", plan.offsets, device)
    check_operand("plan.positions", plan.positions, (torch.int32,), device)
    if plan.positions.ndim == 0 or plan.positions.shape[-1] == 0:
        raise ValueError(f"plan.positions has shape {list(plan.positions.shape)}, but must be [..., K]")
    check_operand("plan.weights", plan.weights, FLOATS, device, plan.positions.shape, _PER_SLOT)
    if rows.shape[0] != plan.positions.numel():
        raise ValueError(
            f"expert_rows has {rows.shape[0]} rows, but must have {plan.positions.numel()}, as many as dispatch() made"
        )
