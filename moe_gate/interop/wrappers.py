"""Finding one's way in a model that PEFT, DDP, FSDP or `torch.compile` has wrapped, by the names that they add.

torch 2.11 cannot trace `re`, so the functions of a name that compiled code reaches are marked as constant.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from moe_gate.interop.torch_internals import assume_constant_result

M = TypeVar("M", bound=nn.Module)

# These hold a module for the length of a run. A checkpoint is opened without them.
_RUNTIME = r"module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
# PEFT's `modules_to_save` keeps the original of a module beside a copy for each adapter.
_VERSION = r"original_module|modules_to_save\.[^.]+"
_ANY = rf"{_RUNTIME}|{_VERSION}|base_model(\.model)?|base_layer"


def plain_name(name: str) -> str:
    """The same for a module, however its model is wrapped.

    It has no `model` in it, since LoRA adds `base_model.model` where prompt learning adds only `base_model`.
    """
    return re.sub(rf"\.({_ANY}|model)(?=\.|$)", "", f".{name}")[1:]


@assume_constant_result
def block_name(name: str) -> str | None:
    """Of the module that holds the module `name` or its wrappers. None if that lies outside the model."""
    outermost = re.sub(rf"(\.({_ANY}))+$", "", f".{name}")
    return outermost.rpartition(".")[0][1:] if outermost[1:] else None


def wrapped_modules(module: nn.Module) -> list[nn.Module]:
    """What `module` wraps, if it is one of those wrappers."""
    return [child for name, child in module.named_children() if re.fullmatch(_ANY, name)]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside all such wrappers."""
    return unwrapped(inner[0]) if (inner := wrapped_modules(module)) else module


def is_parameter_adapter(module: nn.Module) -> bool:
    """Whether it is the wrapper that PEFT's `target_parameters` makes. `fully_shard` gives it a subclass."""
    return "parameter_name" in vars(module) and any(kind.__name__ == "ParamWrapper" for kind in type(module).__mro__)


def without_parameter_adapters(module: Any) -> Any:
    """The module inside those wrappers, which pass on whatever they are called with."""
    return without_parameter_adapters(module.base_layer) if is_parameter_adapter(module) else module


def in_use(model: nn.Module, modules: Mapping[str, M]) -> dict[str, M]:
    """Without the originals and copies of `modules_to_save` that a forward pass would not call."""
    return {
        name: module
        for name, module in modules.items()
        if all(_called_version(model.get_submodule(wrapper), version) for wrapper, version in _versions(name))
    }


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its buffers and parameters, named with PEFT's wrappers alone. Unlike `state_dict`, this gathers no shards."""
    named = (*model.named_buffers(), *model.named_parameters())
    return {re.sub(rf"\.({_RUNTIME})(?=\.)", "", f".{name}")[1:]: tensor for name, tensor in named}


@assume_constant_result
def _versions(name: str) -> tuple[tuple[str, str], ...]:
    """Each wrapper of `modules_to_save` on the way to a module, and the version in it that the way takes."""
    matches = re.finditer(rf"\.({_VERSION})(?=\.|$)", f".{name}")
    return tuple((name[: max(match.start() - 1, 0)], match[1]) for match in matches)


def _called_version(wrapper: Any, version: str) -> bool:
    copies = dict(wrapper.named_children()).get("modules_to_save")
    if not isinstance(copies, nn.ModuleDict):
        return True  # Not PEFT's, but a child that happens to have the name.
    active = [] if wrapper.disable_adapters else [each for each in wrapper.active_adapters if each in copies]
    return version == (f"modules_to_save.{active[0]}" if active else "original_module")
