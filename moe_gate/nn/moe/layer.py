"""`MoE`: a gate and its experts as one layer."""

import inspect
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_gate import stored
from moe_gate.interop.bypass import WEIGHT_LOADERS, may_bypass
from moe_gate.interop.torch_internals import disable_compiler, module_attribute
from moe_gate.interop.wrappers import unwrapped, wrapped_modules
from moe_gate.nn.checks import check_placement
from moe_gate.nn.gates.expert_choice import ExpertChoiceGate
from moe_gate.nn.gates.gate import Gate
from moe_gate.nn.moe.experts import SharedExperts, SwiGLUExperts
from moe_gate.nn.moe.invariant_linear import InvariantLinear
from moe_gate.nn.parallel import sharding
from moe_gate.nn.parallel.dtensors import reset_whole
from moe_gate.nn.parallel.exchange import Exchange
from moe_gate.ops import Activation
from moe_gate.ops.autocast import autocast
from moe_gate.ops.checks import BACKENDS, FLOATS, as_mask, check_local_tokens, check_rows, check_tensor
from moe_gate.ops.experts.checks import count_rows
from moe_gate.ops.experts.plan import start_builds
from moe_gate.ops.experts.stepwise import weigh_rows
from moe_gate.ops.permute.verbs import check_routing, combine_rows, dispatch_rows
from moe_gate.reference.experts import as_activation
from moe_gate.routing import Routing
from moe_gate.settings import check_choice, check_flag, check_integer, check_type

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup


class MoE(nn.Module):
    """A mixture-of-experts feed-forward layer.

    Args:
        gate: A `TopKGate`, an `ExpertChoiceGate`, or any module that has `hidden_size` and `num_experts` and maps
            tokens to a `Routing`.
        intermediate_size: Of each expert.
        activation: As in `apply_experts`, for the experts that are made here, the shared one included.
        bias: Give their projections biases.
        weigh_inputs: Multiply a slot's input by its weight, in place of its output.
        experts: Your own module in their place. `experts(rows, offsets)` gets rows sorted by expert, and returns as
            many.
        latent_size: Project the tokens to this width for the routed experts, and their weighted sum back. The gate and
            the shared expert see the whole tokens.
        shared_intermediate_size: Add an expert of this size that every token goes through.
        shared_experts: Your own module in its place, called on the tokens.
        shared_gate: Scale the shared expert's result by the sigmoid of a learned logit of the token.
        expert_group: Spread the experts evenly over this process group or one-dimensional device mesh.
        sum_expert_gradients: Give the experts the sum of the gradients of that group's ranks, in place of the mean.
            It is for ranks that each hold a part of one loss, as in sequence parallelism.
        backend: For all but the gate, as in `apply_experts`. By default the gate's.
        device: Of the parameters made here, as is `dtype`. By default the gate's.
    """

    latent_size: int | None = None
    sum_expert_gradients = False
    _has_run = False
    _shared_varies = False  # Whether shared linear layers were made here for a gate that was not batch invariant.
    _latent_varies = False  # The same for the latent projections.

    def __init__(
        self,
        gate: nn.Module,
        intermediate_size: int | None = None,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        weigh_inputs: bool = False,
        experts: nn.Module | None = None,
        latent_size: int | None = None,
        shared_intermediate_size: int | None = None,
        shared_experts: nn.Module | None = None,
        shared_gate: bool = False,
        expert_group: "ProcessGroup | DeviceMesh | None" = None,
        sum_expert_gradients: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size, num_experts = _sizes_of(gate)
        _check_size_or_module("intermediate_size", intermediate_size, "experts", experts)
        _check_size_or_module("shared_intermediate_size", shared_intermediate_size, "shared_experts", shared_experts)
        self.latent_size = None if latent_size is None else check_integer("latent_size", latent_size, 1)
        width = self.latent_size or hidden_size
        bias, shared_gate = check_flag("bias", bias), check_flag("shared_gate", shared_gate)
        check_placement(device, dtype)
        activation = as_activation(activation)
        self.backend: str = getattr(gate, "backend", "auto") if backend is None else backend
        check_choice("backend", self.backend, BACKENDS)
        if (like := next((each for each in gate.parameters() if each.dtype in FLOATS), None)) is not None:
            device, dtype = like.device if device is None else device, dtype or like.dtype

        if experts is None:
            if intermediate_size is None:
                raise ValueError("MoE needs intermediate_size, or your own module as experts")
            experts = SwiGLUExperts(
                width,
                num_experts,
                intermediate_size,
                activation=activation,
                bias=bias,
                backend=self.backend,
                device=device,
                dtype=dtype,
            )
        elif shared_intermediate_size is None and ((bias and latent_size is None) or activation != Activation()):
            raise ValueError("activation and bias have no use beside your own experts")
        kind: Any = (
            partial(InvariantLinear, backend=self.backend) if getattr(gate, "batch_invariant", False) else nn.Linear
        )
        linear = partial(kind, bias=bias, device=device, dtype=dtype)
        if shared_intermediate_size is not None:
            shared_experts = SharedExperts(hidden_size, int(shared_intermediate_size), activation, linear)
        if shared_gate and shared_experts is None:
            raise ValueError("shared_gate=True needs shared_intermediate_size, or your own module as shared_experts")
        self.gate = gate
        self.experts = experts
        self.shared_experts = shared_experts
        self.shared_gate = linear(hidden_size, 1, bias=False) if shared_gate else None
        self._shared_varies = kind is nn.Linear and (shared_gate or shared_intermediate_size is not None)
        if latent_size is not None:  # The names are those of Nemotron-H in transformers.
            self.fc1_latent_proj, self.fc2_latent_proj = linear(hidden_size, width), linear(width, hidden_size)
            self._latent_varies = kind is nn.Linear
        self.weigh_inputs = check_flag("weigh_inputs", weigh_inputs)
        self.sum_expert_gradients = check_flag("sum_expert_gradients", sum_expert_gradients)
        self._gate_takes_mask = _takes_mask(gate)
        self._mesh = None if expert_group is None else sharding.shard_module(experts, num_experts, width, expert_group)

    def reset_parameters(self) -> None:
        """Calls `reset_parameters` of every module inside that has it. One seed gives the same on any mesh."""
        for module in self.modules():
            if getattr(type(module), "reset_parameters", None) is SwiGLUExperts.reset_parameters:
                module.reset_parameters()  # type: ignore[operator]  # It needs no room for all the experts.
            elif module is not self and hasattr(module, "reset_parameters"):
                reset_whole(module)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, indices: Tensor | None = None, *, documents: Tensor | None = None
    ) -> Tensor:
        """Maps `[..., hidden]` tokens. The other arguments go to the gate, and a masked token's result is zero."""
        gate, experts = module_attribute(self, "gate"), module_attribute(self, "experts")
        if not (is_compiling() or self._has_run):
            self._start_builds(x)
        given = {} if indices is None else {"indices": indices}
        if documents is not None:
            given["documents"] = documents
        routing = gate(x, mask, **given) if isinstance(gate, Gate) else self._route_by_own_gate(x, mask, **given)
        if self._mesh is not None:
            return self._across_ranks(x, routing, mask, self._mesh)
        max_kept = None
        # A subclass or a hook could keep more slots than `max_kept` says.
        if isinstance(gate, ExpertChoiceGate) and may_bypass(gate, ExpertChoiceGate, allow=WEIGHT_LOADERS):
            max_kept = gate.max_kept(x.numel() // x.shape[-1])

        inputs = x if self.latent_size is None else self._to_latent(x, mask)
        if may_bypass(experts, SwiGLUExperts, allow=WEIGHT_LOADERS):
            y = experts(inputs, routing, weigh_inputs=self.weigh_inputs, max_kept=max_kept)
        else:
            y = self._on_sorted_rows(inputs, routing, max_kept)
        if self.latent_size is not None:
            y = _zero_masked(self.fc2_latent_proj(y), mask)
        return y if self.shared_experts is None else y + self._shared(x, mask)

    def extra_repr(self) -> str:
        ranks = "" if self._mesh is None else f", experts over {self._mesh.size()} ranks"
        return f"backend={self.backend!r}{', weigh_inputs=True' * self.weigh_inputs}{ranks}"

    def _start_builds(self, x: Tensor) -> None:
        """Before the gate is called, so that the experts' libraries compile beside its own."""
        self._has_run, experts = True, self.experts
        if isinstance(experts, SwiGLUExperts) and isinstance(x, Tensor):
            start_builds(autocast(x.detach()), experts.layouts(), experts.backend)

    def _route_by_own_gate(self, x: Tensor, mask: Tensor | None, **given: Tensor) -> Routing:
        """Such a gate gets only the arguments that were given, and need know nothing of masks."""
        check_tensor("x", x)
        check_local_tokens(x)
        if mask is not None:
            mask = as_mask(mask, x)
            x = _zero_masked(x, mask)
            if self._gate_takes_mask:
                given["mask"] = mask
        routing = self.gate(x, **given)
        if not isinstance(routing, Routing):
            raise ValueError(f"the gate returned a {type(routing).__name__}, but must return a Routing")
        if mask is None:
            return routing
        check_routing(x, routing)
        real = mask.unsqueeze(-1).expand_as(routing.indices)
        return routing.replace(kept=real if routing.kept is None else real & routing.kept)

    def _on_sorted_rows(self, x: Tensor, routing: Routing, max_kept: int | None) -> Tensor:
        """For experts that must be called with rows and offsets."""
        experts, backend = self.experts, self.backend
        check_routing(x, routing)
        # Under autocast SwiGLUExperts would cast the rows. Casting the tokens is K times less work.
        x = autocast(x) if isinstance(experts, SwiGLUExperts) else x
        rows, plan = dispatch_rows(x, routing, backend, count_rows(routing, max_kept))
        if self.weigh_inputs:
            rows, plan = weigh_rows(rows, plan)
        results = experts(rows, plan.offsets)
        if check_rows("the experts' result", results) != rows.device or results.shape[0] != rows.shape[0]:
            raise ValueError(
                f"the experts got {rows.shape[0]} rows on {rows.device}, "
                f"but returned {results.shape[0]} on {results.device}"
            )
        return combine_rows(results, plan, backend)

    @disable_compiler
    def _across_ranks(self, x: Tensor, routing: Routing, mask: Tensor | None, mesh: "DeviceMesh") -> Tensor:
        """The layer after its gate, with `expert_group`. The shared expert runs while the rows travel."""
        experts = self.experts
        check_routing(x, routing)
        is_ours = type(unwrapped(experts)).forward is SwiGLUExperts.forward
        sharding.use_shards(experts, int(routing.num_experts), mesh, casts=is_ours, sums=self.sum_expert_gradients)
        trains = any(each.requires_grad for each in experts.parameters())
        inputs = x if self.latent_size is None else self._to_latent(x, mask)
        exchange = Exchange(autocast(inputs) if is_ours else inputs, routing, mesh.get_group(), self.backend, trains)
        try:
            shared = None if self.shared_experts is None else self._shared(x, mask)
        except BaseException:  # A checkpoint stops its recomputation in this way, if only the shared expert trains.
            exchange.abandon()
            raise
        rows, local = exchange.receive()
        if may_bypass(experts, SwiGLUExperts, allow=WEIGHT_LOADERS):
            options = {"weigh_inputs": self.weigh_inputs, "max_kept": exchange.slots_received}
            results = experts(rows, sharding.OpaqueRouting(local), **options)
        else:
            results = self._on_sorted_rows(rows, local, exchange.slots_received)
        if not is_ours:
            exchange.check_alike(results)
        y = exchange.send_back(results)
        if self.latent_size is not None:
            y = _zero_masked(self.fc2_latent_proj(y), mask)
        return y if shared is None else y + shared

    def _to_latent(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self._latent_varies and vars(module_attribute(self, "gate")).get("batch_invariant"):
            raise ValueError("the latent projections are not batch invariant: set the gate's option before MoE()")
        return self.fc1_latent_proj(_zero_masked(x, mask))

    def _shared(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self._shared_varies and vars(module_attribute(self, "gate")).get("batch_invariant"):
            raise ValueError("the shared expert is not batch invariant: set the gate's option before you make the MoE")
        x = _zero_masked(x, mask)
        y = module_attribute(self, "shared_experts")(x)
        return _zero_masked(y if self.shared_gate is None else y * self.shared_gate(x).sigmoid(), mask)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self._mesh is not None:  # The dictionary is PyTorch's copy, and the experts get their part of it next.
            stored.upgrade_sharded_buffers(self.experts, state_dict, f"{prefix}experts.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.upgrade_moe({key: value for key, value in state.items() if key != "_has_run"}))


def _zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Before a linear layer it keeps a masked NaN out of the weight's gradient, and after one it removes the bias."""
    return x if mask is None else torch.where(mask.bool().unsqueeze(-1), x, 0)


def _sizes_of(gate: Any) -> tuple[int, int]:
    if not (isinstance(gate, nn.Module) and hasattr(gate, "hidden_size") and hasattr(gate, "num_experts")):
        raise ValueError(f"gate is a {type(gate).__name__}, but must be a module with hidden_size and num_experts")
    sizes: Any = gate.hidden_size, gate.num_experts
    return check_integer("gate.hidden_size", sizes[0], 1), check_integer("gate.num_experts", sizes[1], 1)


def _takes_mask(gate: nn.Module) -> bool:
    parameters = inspect.signature(gate.forward).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) and "mask" not in parameters:
        return all(map(_takes_mask, wrapped_modules(gate)))  # A wrapper passes on whatever it is given.
    return "mask" in parameters


def _check_size_or_module(size_name: str, size: int | None, module_name: str, module: nn.Module | None) -> None:
    if size is not None:
        check_integer(size_name, size, 1)
    check_type(module_name, module, nn.Module | None, "a torch.nn.Module")
    if size is not None and module is not None:
        raise ValueError(f"{size_name}={size} has no use beside your own {module_name}: give one or the other")
