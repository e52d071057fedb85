"""Every private name of PyTorch's that the package uses."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

# Inductor's generated code calls these three, at a fraction of the cost of the public functions.
# A build of PyTorch without CUDA lacks the first two.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_current_device: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = (
    _C._dynamo.guards._empty_strided_cuda
)

may_have_dispatch_mode: Callable[[], int] = _C._len_torch_dispatch_stack
may_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
any_requires_grad: Callable[..., bool] = _C._any_requires_grad
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
# Under `vmap`, `jvp` and the rest of `torch.func`, tensors are wrappers with no memory of their own.
may_be_transformed: Callable[[], bool] = _C._are_functorch_transforms_active

assert_on_device: Callable[[Tensor, str], None] = torch._assert_async
# Unlike `may_have_dispatch_mode`, it is also true while a mode handles an operator.
under_dispatch_mode: Callable[[], bool] = is_in_torch_dispatch_mode
outside_dispatch_modes = _disable_current_modes
# `torch.compiler.disable`, without the seconds that it takes to import Dynamo.
disable_compiler: Callable[[F], F] = torch._disable_dynamo  # type: ignore[assignment]

# These tell which forward pass a checkpoint is recomputing.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
backward_pass_id: Callable[[], int] = _C._current_graph_task_id
call_after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback

# The method of `PipelineStage` that runs its module once, with gradients, to find the shapes.
PIPELINE_DRY_RUN = "_forward_metadata_inference"


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def assume_constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_static_address(tensor: Tensor) -> None:
    """Lets compiled CUDA graphs update `tensor` in place."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def compile_only_inline(function: F) -> F:
    """Dynamo traces `function` as part of a caller, but makes no graph of it alone."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@assume_constant_result
def in_dual_level() -> bool:
    """Whether forward-mode differentiation is under way, by `forward_ad.dual_level` or by `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def in_func_grad() -> bool:
    """Whether `torch.func.grad`, `vjp` or `jacrev` is recording this call."""
    return any(level.key() == TransformType.Grad for level in get_interpreter_stack() or ())


def tensor_version(tensor: Tensor) -> int:
    """A number that every in-place change of the tensor raises."""
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def saved_tensor_hook() -> Callable[..., Any] | None:
    """The innermost pack hook that is in force."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's forward and backward hooks."""
    if not (module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks):
        return []
    registries = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for registry in registries for hook in registry.values()]


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP has taken over the module's parameters."""
    return "_is_fsdp_managed_module" in vars(module)


def fully_shard_ranks(module: nn.Module) -> int:
    """The most ranks over which `fully_shard` averages the gradients of `module` or of one around it. At least 1."""
    from torch.distributed._composable_state import _module_state_mapping

    states = [state() for outer, state in list(_module_state_mapping.items()) if module in outer.modules()]
    # torch 2.11 has one group or None, and later releases have a list.
    groups = [vars(each).get("_fsdp_param_groups", [vars(each).get("_fsdp_param_group")]) for each in states]
    return max((group.mesh_info.mesh.size() for each in groups for group in each if group), default=1)


def module_attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, which takes a microsecond to reach a parameter, a buffer or a child."""
    state = module.__dict__
    for registry in "_parameters", "_buffers", "_modules":
        if registry in state and name in state[registry]:
            return state[registry][name]
    return getattr(module, name)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which the module itself keeps them."""
    return module._parameters


def profiler_operators() -> tuple[Any, Any]:
    """Those that begin and end a `record_function`."""
    profiler = torch.ops.profiler
    return profiler._record_function_enter_new.default, profiler._record_function_exit._RecordFunction


def all_to_all_operator() -> Any:
    return torch.ops._c10d_functional.all_to_all_single.default


def start_all_to_all(rows: Tensor, received: list[int], sent: list[int], group: "ProcessGroup") -> Tensor:
    """The rows that will arrive. It is a functional collective, whose result a selective checkpoint can save."""
    return torch.ops._c10d_functional.all_to_all_single(rows.contiguous(), received, sent, group.group_name)


def wait_for(result: Tensor) -> Tensor:
    """Ends a functional collective, whose tensors PyTorch holds until then. No selective checkpoint may skip this."""
    with outside_dispatch_modes():
        torch.ops._c10d_functional.wait_tensor(result)
    return result
