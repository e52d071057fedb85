"""The layer of experts one step at a time: `dispatch`, a projection, the activation, a projection and `combine`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.ops.experts.plan import Implementation
from moe_gate.ops.permute.verbs import DispatchPlan
from moe_gate.projection import Projection
from moe_gate.reference.experts import NAMED, Activation
from moe_gate.reference.router import check_range
from moe_gate.routing import Routing


def run_on_rows(
    chosen: Implementation, rows: Tensor, offsets: Tensor, up: Projection, down: Projection, activation: Activation
) -> Tensor:
    """The steps between `dispatch` and `combine`."""
    # An activation of the user's own may have parameters, whose gradients sum over all rows.
    inner = project(chosen, rows, offsets, up, not activation.code)
    is_swiglu = activation.code == NAMED["swiglu"].code
    inner = chosen.swiglu(inner, offsets) if chosen.swiglu and is_swiglu else activation(inner)
    return project(chosen, inner, offsets, down, not activation.code)


def project(chosen: Implementation, rows: Tensor, offsets: Tensor, each: Projection, zeroes_tail: bool) -> Tensor:
    """`chosen.linear` with the adapter, which is two more linear layers. Zeros pad its rank to what GEMMs take."""
    result = chosen.linear(rows, offsets, each, zeroes_tail)
    if each.lora is None:
        return result
    # Made contiguous first: with dynamic shapes, the compiler takes any result of `F.pad` for contiguous.
    a, b = (factor.to(rows.dtype).contiguous() for factor in (each.lora.a, each.lora.scale * each.lora.b))
    padding = -each.lora.rank % 8
    narrow = chosen.linear(rows, offsets, Projection(F.pad(a, (0, 0, 0, padding))), zeroes_tail)
    return result + chosen.linear(narrow, offsets, Projection(F.pad(b, (0, padding))), zeroes_tail)


def weigh_rows(rows: Tensor, plan: DispatchPlan) -> tuple[Tensor, DispatchPlan]:
    """Moves the weights from the plan into the rows."""
    kept, positions = plan.positions < plan.offsets[-1], plan.positions.flatten().long()
    weights = torch.where(kept, plan.weights, 0).flatten()
    by_row = torch.zeros_like(weights).scatter(0, positions, weights)[: rows.shape[0]]
    weighted = (rows * by_row.unsqueeze(-1)).to(rows.dtype)
    return weighted, DispatchPlan(plan.offsets, plan.positions, torch.ones_like(plan.weights))


def localize(routing: Routing, expert_map: Tensor, experts: int) -> Routing:
    """The routing among this rank's `experts`. Slots whose id is -1, or whose expert is elsewhere, are not kept."""
    kept = routing.indices != -1 if routing.kept is None else routing.kept & (routing.indices != -1)
    ids = routing.indices * kept
    check_range(ids, expert_map.shape[0])
    places = expert_map[ids.clamp(0, expert_map.shape[0] - 1)]
    return Routing(routing.weights, places, experts, kept & (places != -1))
