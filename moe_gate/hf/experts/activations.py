"""The activations of transformers' experts as `Activation`s, read from a module's settings on each call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling

from moe_gate.hf.probe import compare, probing
from moe_gate.hf.swap import Unsupported
from moe_gate.interop.bypass import WEIGHT_LOADERS, may_bypass
from moe_gate.interop.methods import module_of
from moe_gate.interop.torch_internals import assume_constant_result, module_attribute, outside_dispatch_modes
from moe_gate.ops import Activation
from moe_gate.ops.backend import static
from moe_gate.reference.experts.activation import FUNCTIONS

_CLASSES = {
    "silu": "SiLU SiLUActivation",
    "gelu": "GELU GELUActivation",
    "gelu_tanh": "GELUTanh NewGELUActivation FastGELUActivation AccurateGELUActivation",
    "relu": "ReLU",
    "relu2": "ReLUSquaredActivation",
}
_FUNCTIONS = {name: function for function, names in _CLASSES.items() for name in names.split()}
_GATED = {function: Activation(function) for function in FUNCTIONS}
_UNGATED = {function: Activation(function, gated=False) for function in FUNCTIONS}

# Whether an `_apply_gate` computes the activation with this `code`.
_verdicts: dict[tuple[Any, str], bool] = {}


def plain_activation(act_fn: Any, gated: bool = True) -> Activation | None:
    """`act_fn(gate) * up`, or `act_fn(x)`. None if `act_fn` has to be called."""
    function = _function(act_fn)
    return None if function is None else (_GATED if gated else _UNGATED)[function]


def stated_activation(experts: Any) -> Activation | None:
    """That of stacked experts, or None if the module's own has to be called."""
    apply_gate = type(experts)._apply_gate
    if "_apply_gate" in vars(experts) or (read := _READERS.get(_stock_owner(apply_gate))) is None:
        return None
    try:
        activation = read(experts)
    except (AttributeError, ValueError):  # This release of transformers has other settings.
        return None
    if activation is None or is_compiling():
        return None if activation is None or _was_refuted(apply_gate, activation.code) else activation
    if (agrees := _verdicts.get((apply_gate, activation.code))) is None:
        agrees = _verdicts[apply_gate, activation.code] = _states_the_gate(activation, experts)
    return activation if agrees else None


def _states_the_gate(activation: Activation, experts: Any) -> bool:
    """A later release of transformers may have changed its formula."""
    try:
        with outside_dispatch_modes(), probing():  # A selective checkpoint must see the same calls in both passes.
            rows = 8 * torch.randn(32, 16, dtype=torch.float32)  # Large enough to reach a clamp.
            compare("gates", activation(rows), (experts._apply_gate if experts.has_gate else experts.act_fn)(rows))
    except Unsupported:
        return False
    return True


@assume_constant_result
def _was_refuted(apply_gate: Any, code: str) -> bool:
    """A compiler cannot run the comparison, and goes by an earlier call's."""
    return not _verdicts.get((apply_gate, code), True)


@assume_constant_result
def _stock_owner(apply_gate: Callable[..., Any]) -> str:
    return apply_gate.__qualname__.partition(".")[0] if module_of(apply_gate).startswith("transformers.") else ""


def _of_fp8_experts(experts: Any) -> Activation | None:
    """That one class serves all families, and chooses among their gates by its settings."""
    if not experts.has_gate:
        return plain_activation(experts.act_fn, gated=False)
    if vars(experts).get("gate_softcap") is not None:
        return _softcapped(experts.gate_softcap, experts.up_softcap)
    if experts.swiglu_alpha is not None:
        return _clamped("silu", experts.limit, alpha=experts.swiglu_alpha, shift=1.0)
    act_fn = module_attribute(experts, "act_fn")
    return _clamped(_function(act_fn), experts.limit, after=vars(experts).get("limit_after_act", False))


def _of_inkling(experts: Any) -> Activation | None:
    act_fn = module_attribute(experts, "act_fn")
    if not (type(act_fn).__name__.endswith("SoftcappedSwiGLU") and all(map(_is_stock, act_fn.modules()))):
        return None
    return _softcapped(act_fn.gate_softcap.softcap, act_fn.up_softcap.softcap)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("transformers.", "torch.")) and may_bypass(module, allow=WEIGHT_LOADERS)


def _function(act_fn: Any) -> str | None:
    if not isinstance(act_fn, nn.Module):
        return "silu" if act_fn is F.silu else None
    if not _is_stock(act_fn):
        return None
    kind = type(act_fn)
    return "gelu_tanh" if kind is nn.GELU and act_fn.approximate == "tanh" else _FUNCTIONS.get(kind.__name__)


def _clamped(
    function: str | None,
    limit: float | None,
    after: bool = False,
    alpha: float = 1.0,
    shift: float = 0.0,
    interleaved: bool = False,
) -> Activation | None:
    limit = None if limit == math.inf else limit
    if function is None or (limit is not None and limit <= 0):
        return None
    return _activation(function, True, interleaved, alpha, limit, after and limit is not None, shift)


def _softcapped(gate_cap: float, up_cap: float) -> Activation:
    return _activation("silu", True, False, 1.0, None, False, 0.0, gate_cap, up_cap)


def _activation(*fields: Any) -> Activation:
    return Activation(*static(fields)) if is_compiling() else _cached_activation(*fields)


_cached_activation = functools.lru_cache(maxsize=256)(Activation)

# By the class that defines `_apply_gate`.
_TABLE: dict[str, Callable[[Any], Activation | None]] = {
    "_default_apply_gate BeamExperts": lambda m: plain_activation(module_attribute(m, "act_fn"), m.has_gate),
    "FP8Experts": _of_fp8_experts,
    "DeepseekV4Experts": lambda m: _clamped(_function(m.act_fn), m.limit),
    "BailingHybridExperts Step3p7Experts": lambda m: _clamped(_function(m.act_fn), m.limit, after=True),
    "Glm5NextTextExperts HYV4Experts HYV4VLExperts": lambda m: _clamped("silu", m.swiglu_limit),
    "Inkling2Experts Inkling2LoopExperts": _of_inkling,
    "GptOssExperts": lambda m: _clamped("silu", m.limit, alpha=m.alpha, shift=1.0, interleaved=True),
    "OpenAIPrivacyFilterExperts": lambda m: _clamped("silu", m.limit, alpha=m.alpha, shift=1.0),
    "MiniMaxM3VLExperts": lambda m: _clamped("silu", m.swiglu_limit, alpha=m.swiglu_alpha, shift=1.0),
}
_READERS = {name: reader for names, reader in _TABLE.items() for name in names.split()}
