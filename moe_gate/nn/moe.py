"""`MoE`: a gate, `dispatch`, the experts and `combine` as one layer."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from moe_gate.nn import expert_parallel
from moe_gate.nn.checks import check_integer
from moe_gate.nn.experts import SharedExperts, SwiGLUExperts
from moe_gate.nn.gate import Gate
from moe_gate.ops import apply_experts, combine, dispatch
from moe_gate.ops.autocast import autocast
from moe_gate.ops.checks import BACKENDS, check_choice

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup


class MoE(nn.Module):
    """A mixture-of-experts feed-forward layer.

    Args:
        gate: A `TopKGate` or an `ExpertChoiceGate`. It gives the hidden size and the number of experts.
        intermediate_size: Of each SwiGLU expert.
        experts: Your own module in their place. `experts(rows, offsets)` gets what `dispatch` made, and returns as
            many rows.
        shared_intermediate_size: Add a SwiGLU block of this size that every token goes through.
        shared_experts: Your own module in its place, called on the tokens.
        expert_group: Spread the experts evenly over this process group or one-dimensional device mesh.
        backend: For all but the gate, as in `dispatch`. By default the gate's.
        device: Of the parameters made here, as is `dtype`. By default the gate's.
    """

    def __init__(
        self,
        gate: Gate,
        intermediate_size: int | None = None,
        *,
        experts: nn.Module | None = None,
        shared_intermediate_size: int | None = None,
        shared_experts: nn.Module | None = None,
        expert_group: "ProcessGroup | DeviceMesh | None" = None,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(gate, Gate):
            raise ValueError(f"gate is a {type(gate).__name__}, but must be a TopKGate or an ExpertChoiceGate")
        _check_size_or_module("intermediate_size", intermediate_size, "experts", experts)
        _check_size_or_module("shared_intermediate_size", shared_intermediate_size, "shared_experts", shared_experts)
        self.backend: str = getattr(gate, "backend", "auto") if backend is None else backend
        check_choice("backend", self.backend, BACKENDS)
        device = gate.weight.device if device is None else device
        dtype = dtype or gate.weight.dtype

        if experts is None:
            if intermediate_size is None:
                raise ValueError("MoE needs intermediate_size, or your own module as experts")
            experts = SwiGLUExperts(
                gate.hidden_size, gate.num_experts, intermediate_size, backend=self.backend, device=device, dtype=dtype
            )
        if shared_intermediate_size is not None:
            shared_experts = SharedExperts(gate.hidden_size, shared_intermediate_size, device, dtype)
        self.gate = gate
        self.experts = experts
        self.shared_experts = shared_experts
        self._mesh = None if expert_group is None else expert_parallel.shard(experts, gate.num_experts, expert_group)

    def reset_parameters(self) -> None:
        """Calls `reset_parameters` of every module inside that has it."""
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def forward(self, x: Tensor, mask: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
        """Maps `[..., hidden]` tokens. `mask` and `indices` go to the gate, and a masked token's result is zero."""
        routing = self.gate(x, mask) if indices is None else self.gate(x, mask, indices=indices)
        experts = self.experts
        if type(experts) is SwiGLUExperts and self._mesh is None and self.shared_experts is None:
            return apply_experts(x, routing, experts.gate_up_proj, experts.down_proj, backend=self.backend)
        # Under autocast SwiGLUExperts would cast the rows. Casting the tokens is K times less work.
        rows, plan = dispatch(autocast(x) if isinstance(experts, SwiGLUExperts) else x, routing, backend=self.backend)
        if self._mesh is None:
            rows = experts(rows, plan.offsets)
        else:
            rows = expert_parallel.run(experts, rows, plan.offsets, self._mesh, self.backend)
        y = combine(rows, plan, backend=self.backend)

        if self.shared_experts is None:
            return y
        if mask is None:
            return y + self.shared_experts(x)
        real = mask.unsqueeze(-1)
        return y + torch.where(real, self.shared_experts(torch.where(real, x, 0)), 0)

    def extra_repr(self) -> str:
        ranks = "" if self._mesh is None else f", experts over {self._mesh.size()} ranks"
        return f"backend={self.backend!r}{ranks}"


def _check_size_or_module(size_name: str, size: int | None, module_name: str, module: nn.Module | None) -> None:
    if size is not None:
        check_integer(size_name, size, 1)
    if module is not None and not isinstance(module, nn.Module):
        raise ValueError(f"{module_name} is a {type(module).__name__}, but must be a torch.nn.Module")
    if size is not None and module is not None:
        raise ValueError(f"{size_name}={size} has no use beside your own {module_name}: give one or the other")
