"""`experts_implementation="moe_gate"`: our entry in transformers' two registries of experts' functions."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_gate.hf.experts.call import run_experts
from moe_gate.hf.experts.stacked import is_parallel, is_stacked_experts
from moe_gate.interop.after_import import after_import
from moe_gate.interop.bypass import HOOKS, may_bypass
from moe_gate.interop.methods import module_of
from moe_gate.interop.torch_internals import assume_constant_result
from moe_gate.nn.moe.experts import Adapters
from moe_gate.operators import is_capturing, is_plain
from moe_gate.routing import Routing

_maps: dict[tuple[int, torch.device], Tensor] = {}


def register() -> None:
    """Imports nothing: each registry gets the entry when the program imports it."""
    for module in "moe", "finegrained_fp8":
        after_import(f"transformers.integrations.{module}", _add_to_registries)


def names_us(experts: Any) -> bool:
    """Whether a call of the module ends in `experts_forward`, on all the experts' weights."""
    if not is_stacked_experts(experts) or is_parallel(experts) or not may_bypass(experts, allow=HOOKS):
        return False
    chosen = getattr(vars(experts).get("config"), "_experts_implementation", None)
    return chosen == "moe_gate" and _asks_the_registry(type(experts))


@assume_constant_result
def _asks_the_registry(kind: Any) -> bool:
    return module_of(kind.forward) == "transformers.integrations.moe"


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, adapters: Adapters | None = None
) -> Tensor:
    """Under transformers' expert parallelism, a slot of another rank has the id `experts.num_experts`."""
    if vars(experts).get("has_post_expert_norm"):
        raise ValueError(
            f"{type(experts).__name__} normalises each expert's output, which experts_implementation='moe_gate' "
            "does not do: choose another implementation"
        )
    count = experts.num_experts
    routing, expert_map = Routing(top_k_weights, top_k_index, count + 1), _skip_marker(count, top_k_index)
    return run_experts(experts, hidden_states, routing, "auto", adapters, expert_map)


def _add_to_registries(module: ModuleType) -> None:
    for name in "ALL_EXPERTS_FUNCTIONS", "ALL_FP8_EXPERTS_FUNCTIONS":
        if name in vars(module):  # Old releases have neither.
            vars(module)[name].register("moe_gate", experts_forward)


def _skip_marker(count: int, like: Tensor) -> Tensor:
    """The `expert_map` that leaves `count` experts in their places, and skips the id after them."""
    may_keep = not is_compiling() and is_plain(like)
    if may_keep and (known := _maps.get((count, like.device))) is not None:
        return known
    if not may_keep or is_capturing(like):
        ids = torch.arange(count + 1, dtype=torch.int32, device=like.device)
        return torch.where(ids < count, ids, -1)
    with torch.inference_mode(False):  # The copy from the host is finished when it returns, so any stream may read it.
        _maps[count, like.device] = torch.tensor([*range(count), -1], dtype=torch.int32, device=like.device)
    return _maps[count, like.device]
