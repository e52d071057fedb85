"""Expert parallelism: each rank holds a run of the experts, and rows travel to them and back."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gate.ops import combine, dispatch
from moe_gate.routing import Routing

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup


def shard(experts: nn.Module, num_experts: int, group: "ProcessGroup | DeviceMesh") -> "DeviceMesh":
    """Cuts the module's parameters down to this rank's experts, and returns the group as a mesh.

    They become `DTensor`s, and so does an optimizer's state for them: a checkpoint then knows whose share is whose.
    """
    from torch.distributed.tensor import DTensor, Shard  # Here, because it is slow to import.

    parameters = dict(experts.named_parameters())
    mesh = _as_mesh(group, on_gpu=any(parameter.is_cuda for parameter in parameters.values()))
    if num_experts % mesh.size():
        raise ValueError(f"expert_group has {mesh.size()} ranks, which must divide the {num_experts} experts")
    for name, parameter in parameters.items():
        if isinstance(parameter, DTensor):
            raise ValueError(f"experts.{name} is already sharded, but expert_group needs the whole parameter")
        if parameter.shape[:1] != (num_experts,):
            raise ValueError(
                f"experts.{name} has shape {list(parameter.shape)}, but with expert_group every parameter must be "
                f"[{num_experts}, ...]: one slice per expert"
            )

    for name, parameter in parameters.items():
        share = parameter.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
        owner, _, attribute = name.rpartition(".")
        sharded = nn.Parameter(DTensor.from_local(share, mesh, [Shard(0)]), parameter.requires_grad)
        experts.get_submodule(owner).register_parameter(attribute, sharded)
    return mesh


def run(experts: nn.Module, rows: Tensor, offsets: Tensor, mesh: "DeviceMesh", backend: str) -> Tensor:
    """What `experts(rows, offsets)` would give if this rank held them all. It waits for the device once."""
    group, ranks = mesh.get_group(), mesh.size()
    outgoing = offsets.diff(prepend=offsets.new_zeros(1)).view(ranks, -1)  # [to rank, its expert]
    incoming = torch.empty_like(outgoing)  # [from rank, our expert]
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received = torch.stack([outgoing, incoming]).sum(-1).tolist()
    arrived = _Exchange.apply(rows, sent, received, sum(received), group)

    # Rows arrive by rank and then by expert. Sorting them by expert is a dispatch with one slot for each.
    held = incoming.shape[1]
    ids = torch.arange(held, device=rows.device).repeat(ranks)
    ids = ids.repeat_interleave(incoming.flatten(), output_size=len(arrived)).unsqueeze(-1)
    routing = Routing(torch.ones_like(ids, dtype=torch.float32), ids, held)
    by_expert, plan = dispatch(arrived, routing, backend=backend)

    shares = {name: _local(parameter, ranks) for name, parameter in experts.named_parameters()}
    results = torch.func.functional_call(experts, shares, (by_expert, plan.offsets))
    return _Exchange.apply(combine(results, plan, backend=backend), received, sent, len(rows), group)


def _local(parameter: Any, ranks: int) -> Tensor:
    """This rank's share. Its gradient is the mean over the ranks' losses, as DDP and FSDP make that of the rest."""
    share = parameter.to_local()
    if share.requires_grad and torch.is_grad_enabled():
        share.register_hook(lambda grad: grad / ranks)
    return share


def _as_mesh(group: "ProcessGroup | DeviceMesh", on_gpu: bool) -> "DeviceMesh":
    if isinstance(group, dist.ProcessGroup):
        return dist.DeviceMesh.from_group(group, "cuda" if on_gpu or dist.get_backend(group) == "nccl" else "cpu")
    if not isinstance(group, dist.DeviceMesh):
        raise ValueError(f"expert_group is a {type(group).__name__}, but must be a ProcessGroup or a DeviceMesh")
    if group.ndim != 1:
        raise ValueError(f"expert_group has {group.ndim} dimensions, but must have one: pass mesh[name]")
    return group


class _Exchange(torch.autograd.Function):
    """An all-to-all of the leading rows, into `length` rows of which the spare ones are zero."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], length: int, group: Any) -> Tensor:
        ctx.reverse_exchange = received, sent, len(rows), group
        result = rows.new_empty(length, rows.shape[1])
        result[sum(received) :].zero_()
        dist.all_to_all_single(result[: sum(received)], rows[: sum(sent)].contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.reverse_exchange), None, None, None, None
