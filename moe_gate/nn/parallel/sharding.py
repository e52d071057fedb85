"""Shards the experts: each rank holds a consecutive run of them as `DTensor`s, and computes on that shard."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gate.cuda.card import HALVES
from moe_gate.interop.bypass import WeightLoader
from moe_gate.interop.lora import factors_in_use, is_plain_lora, take_over
from moe_gate.interop.torch_internals import disable_compiler, fully_shard_ranks, is_fsdp_managed
from moe_gate.interop.wrappers import is_parameter_adapter, unwrapped, wrapped_modules
from moe_gate.low_rank import LowRank
from moe_gate.nn.parallel.dtensors import call_with, is_dtensor, named_state
from moe_gate.routing import Routing

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

_on_shards = ContextVar("on_shards", default=False)


def shard_module(
    experts: nn.Module, num_experts: int, hidden_size: int, group: "ProcessGroup | DeviceMesh"
) -> "DeviceMesh":
    """Cuts the module's parameters and per-expert buffers down to this rank's experts, and returns the group as a mesh.

    They become `DTensor`s, and so does an optimizer's state for them: a checkpoint then knows each rank's shard.
    """
    state = _per_expert_state(experts, num_experts)
    mesh = _as_mesh(group, {each.device.type for each in state.values()})
    if num_experts % mesh.size():
        raise ValueError(f"expert_group has {mesh.size()} ranks, which must divide the {num_experts} experts")
    for name, each in state.items():
        if is_dtensor(each):
            raise ValueError(f"experts.{name} is already sharded, but expert_group needs it whole")
        if each.shape[:1] != (num_experts,):
            raise ValueError(
                f"experts.{name} has shape {list(each.shape)}, but with expert_group every parameter must be "
                f"[{num_experts}, ...]: one slice per expert"
            )
    for name, what in _ambiguous_state(experts, num_experts, hidden_size):
        raise ValueError(
            f"{name} is {what}, so expert_group cannot tell whether it belongs to the {num_experts} experts one by "
            f"one: make it one buffer of [{num_experts}, n, ...], with a copy for each expert if they share it"
        )
    _cut(experts, state.values(), mesh)
    return mesh


def use_shards(experts: nn.Module, num_experts: int, mesh: "DeviceMesh", casts: bool, sums: bool) -> None:
    """Makes `experts` compute on this rank's shard from now on.

    `casts` is for our own experts, which compute in the dtype of their 16-bit rows and take adapters as factors. With
    `sums`, the gradients are the sum over the ranks' losses, and not the mean.
    """
    # A checkpoint wrapper repeats only what it wraps, but the wrappers of PEFT hold factors that we need.
    while type(experts).__module__.startswith("torch.") and (inner := wrapped_modules(experts)):
        experts = inner[0]
    if not isinstance(replaced := vars(experts).get("forward"), ShardedForward):
        _check_replicas_are_averaged(experts, mesh)
        experts.forward = ShardedForward(experts, replaced, num_experts, mesh, casts)
        whole = [each for each in experts.buffers() if _is_per_expert(each, num_experts) and not is_dtensor(each)]
        with torch.inference_mode(False):
            _cut(experts, whole, mesh)  # A pickle of the first release has them whole.
    vars(experts)["forward"].sums = sums


def _check_replicas_are_averaged(experts: nn.Module, mesh: "DeviceMesh") -> None:
    ignored = [each for module in experts.modules() if not is_fsdp_managed(module) for each in module.parameters(False)]
    if any(each.requires_grad for each in ignored) and (ranks := fully_shard_ranks(experts)) > mesh.size():
        raise ValueError(
            f"fully_shard spans {ranks} ranks and expert_group {mesh.size()}, so nothing would average the gradients "
            "of experts in ignored_params over their replicas: call fully_shard(layer.experts, mesh=mesh['dp']) instead"
        )


class OpaqueRouting:
    """A routing that `fully_shard` cannot see into, so that its mixed precision leaves the weights in float32."""

    def __init__(self, routing: Routing) -> None:
        self.routing = routing


class ShardedForward(WeightLoader):
    """The `forward` of sharded experts. It lies inside all hooks, so it sees what `fully_shard` has gathered."""

    sums = False  # As in `use_shards`.

    def __init__(
        self, module: nn.Module, replaced: Callable[..., Any] | None, num_experts: int, mesh: "DeviceMesh", casts: bool
    ) -> None:
        self.module, self.replaced, self.num_experts, self.mesh, self.casts = module, replaced, num_experts, mesh, casts

    @property
    def divisor(self) -> int:
        """Of the gradients, which arrive as the sum over the ranks' losses."""
        return 1 if self.sums else self.mesh.size()

    @disable_compiler
    def __call__(self, rows: Tensor, offsets: Tensor | OpaqueRouting, **options: Any) -> Any:
        module, forward = self.module, self.replaced or functools.partial(type(self.module).forward, self.module)
        run = functools.partial(
            forward, rows, offsets.routing if isinstance(offsets, OpaqueRouting) else offsets, **options
        )
        if _on_shards.get():
            return run()
        state, (adapters, factors) = _per_expert_state(module, self.num_experts), self._own_adapters()
        shards = {
            name: self._local_shard(name, each, rows.dtype) for name, each in state.items() if each not in factors
        }
        if adapters and self.casts:
            run = functools.partial(run, adapters={name.rpartition(".")[2]: each for name, each in adapters.items()})
        else:
            shards |= {name: _adapted(shards[name], each) for name, each in adapters.items()}
        with _inside():
            result = call_with(module, used := dict(shards), run)
        for name, shard in shards.items():
            if used[name] is not shard:  # A buffer that the experts assigned to.
                _assign(module, name, _as_dtensor(used[name].detach(), self.mesh))
        if not isinstance(result, Tensor):
            return result  # For the layer to refuse.
        inputs = [*used.values(), *(factor for each in adapters.values() for factor in (each.a, each.b))]
        return _Tie.apply(result, rows, *([] if len(rows) else inputs))

    def _own_adapters(self) -> tuple[dict[str, LowRank], set[Tensor]]:
        """This rank's part of PEFT's adapters by their parameters' names, and all the adapters' own parameters.

        Those stay whole on every rank, so that PEFT saves and loads them as ever.
        """
        names: dict[Any, str] = {each: name for name, each in self.module.named_modules()}
        adapters, parameters = {}, set()
        for wrapper in filter(is_parameter_adapter, names):
            if wrapper.get_param().ndim != 3 or not is_plain_lora(wrapper):
                raise ValueError(
                    f"expert_group takes plain LoRA on [experts, rows, columns], unlike {wrapper.parameter_name}'s"
                )
            take_over(wrapper)
            parameters |= {*wrapper.lora_A.parameters(), *wrapper.lora_B.parameters()}
            if (factors := factors_in_use(wrapper)) is not None:
                a, b = (_OwnPart.apply(each, self.mesh, self.divisor) for each in factors[:2])
                adapters[f"{names[wrapper.get_base_layer()]}.{wrapper.parameter_name}"] = LowRank(a, b, factors[2])
        return adapters, parameters

    def _local_shard(self, name: str, tensor: Any, rows_dtype: torch.dtype) -> Tensor:
        if not is_dtensor(tensor):
            raise ValueError(f"experts.{name} is not sharded: it was added or replaced after expert_group was given")
        if tensor.device_mesh.ndim > 1:
            raise ValueError(f"experts.{name} was not gathered: give fully_shard the experts' module, not a part of it")
        if tensor.device.type != self.mesh.device_type:
            raise ValueError(
                f"experts.{name} is on {tensor.device}, but expert_group is a mesh of {self.mesh.device_type}: "
                "pass a DeviceMesh of the device that the layer runs on"
            )
        shard = tensor.to_local()
        if shard.requires_grad and torch.is_grad_enabled():
            shard = _LocalShard.apply(shard, self.divisor)
        # The kernels read the float32 bias of a quantised projection as it is.
        projection = name.rpartition(".")[2].removesuffix("_bias")
        casts = self.casts and projection not in getattr(unwrapped(self.module), "packings", ())
        return shard.to(rows_dtype) if casts and shard.dtype == torch.float32 and rows_dtype in HALVES else shard


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    """Tells a `ShardedForward` further in, under a wrapper that came later, that the shards are taken."""
    token = _on_shards.set(True)
    try:
        yield
    finally:
        _on_shards.reset(token)


def _adapted(weight: Tensor, adapter: LowRank) -> Tensor:
    """For the user's own experts, which know nothing of factors."""
    return weight + (adapter.scale * adapter.b @ adapter.a).to(weight.dtype)


def _is_per_expert(tensor: Tensor, num_experts: int) -> bool:
    """Every parameter must be, since nothing would average the gradient of a shared one."""
    return isinstance(tensor, nn.Parameter) or (tensor.shape[:1] == (num_experts,) and tensor.numel() > 1)


def _per_expert_state(experts: nn.Module, num_experts: int) -> dict[str, Tensor]:
    return {name: each for name, each in named_state(experts).items() if _is_per_expert(each, num_experts)}


def _ambiguous_state(experts: nn.Module, num_experts: int, hidden_size: int) -> Iterator[tuple[str, str]]:
    """The name and the kind of whatever may be per expert and would not be sharded, or the other way round."""
    if num_experts == 1:
        return
    for name, buffer in experts.named_buffers(prefix="experts"):
        if buffer.shape == (num_experts,) == (hidden_size,):
            yield name, f"a buffer of shape {list(buffer.shape)}, which is also the hidden size"
        elif num_experts in buffer.shape and not _is_per_expert(buffer, num_experts):
            yield name, f"a buffer of shape {list(buffer.shape)}"
    for prefix, module in experts.named_modules(prefix="experts"):
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) == num_experts
        if is_list and named_state(module) and not _per_expert_state(module, num_experts):
            yield prefix, f"a list of {num_experts} modules with buffers"
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and num_experts in value.shape:
                yield f"{prefix}.{name}", f"a plain attribute of shape {list(value.shape)}"
            elif (
                isinstance(value, list | tuple) and [isinstance(each, Tensor) for each in value] == [True] * num_experts
            ):
                yield f"{prefix}.{name}", f"a list of {num_experts} tensors"


def _cut(experts: nn.Module, tensors: Iterable[Tensor], mesh: "DeviceMesh") -> None:
    """Puts this rank's shard in the place of each of `tensors`, under all its names."""
    shards = {}
    for each in tensors:
        shard = own_shard(each, mesh)
        shards[each] = nn.Parameter(shard, each.requires_grad) if isinstance(each, nn.Parameter) else shard
    tied_too = [*experts.named_parameters(remove_duplicate=False), *experts.named_buffers(remove_duplicate=False)]
    for name, each in tied_too:
        if each in shards:
            _assign(experts, name, shards[each])


def own_shard(whole: Tensor, mesh: "DeviceMesh") -> Tensor:
    return _as_dtensor(whole.detach().chunk(mesh.size())[mesh.get_local_rank()].clone(), mesh)


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def _as_dtensor(shard: Tensor, mesh: "DeviceMesh") -> Tensor:
    from torch.distributed.tensor import DTensor, Shard  # Here, because it is slow to import.

    return DTensor.from_local(shard, mesh, [Shard(0)])


def _as_mesh(group: "ProcessGroup | DeviceMesh", devices: set[str]) -> "DeviceMesh":
    """`devices` are the types that the experts are on."""
    if isinstance(group, dist.ProcessGroup):
        backends = dist.get_backend_config(group)  # Such as "cpu:gloo,cuda:nccl".
        on_gpu = "cuda" in devices or ("nccl" in backends and not ("cpu" in devices and "cpu:" in backends))
        return dist.DeviceMesh.from_group(group, "cuda" if on_gpu else "cpu")
    if not isinstance(group, dist.DeviceMesh):
        raise ValueError(f"expert_group is a {type(group).__name__}, but must be a ProcessGroup or a DeviceMesh")
    if group.ndim != 1:
        raise ValueError(f"expert_group has {group.ndim} dimensions, but must have one: pass mesh[name]")
    return group


class _LocalShard(torch.autograd.Function):
    """A shard gets the gradients of all ranks' losses. Dividing makes that their mean, as under DDP and FSDP."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / ctx.divisor, None


class _OwnPart(torch.autograd.Function):
    """This rank's experts of a tensor that is whole on every rank. Each gets the whole gradient over `divisor`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, mesh: "DeviceMesh", divisor: int) -> Tensor:
        ctx.mesh, ctx.divisor = mesh, divisor
        return whole.detach().chunk(mesh.size())[mesh.get_local_rank()]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        whole = gradient.new_empty(ctx.mesh.size() * len(gradient), *gradient.shape[1:])
        dist.all_gather(list(whole.chunk(ctx.mesh.size())), gradient.contiguous() / ctx.divisor, ctx.mesh.get_group())
        return whole, None, None


class _Tie(torch.autograd.Function):
    """`result` again, whose backward pass also reaches `others`, with zeros if nothing else does.

    Experts that get no rows may use none of them, but other ranks are waiting for their gradients.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, *others: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
