"""Models of Hugging Face transformers, which is imported only when a function or a class here needs it."""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from moe_gate.hf.experts.adapters import wrap_peft
from moe_gate.hf.experts.implementation import register
from moe_gate.hf.patching import check_transformers, patch
from moe_gate.hf.quantizing import quantize_experts
from moe_gate.hf.report import PatchReport
from moe_gate.interop.after_import import after_import

if TYPE_CHECKING:
    from moe_gate.hf.callback import BalancingCallback
    from moe_gate.hf.quantizer import Mxfp4Config

__all__ = ["BalancingCallback", "Mxfp4Config", "PatchReport", "patch", "quantize_experts"]

_SUBCLASSES = {"BalancingCallback": "callback", "Mxfp4Config": "quantizer"}
"""The modules of the names that derive from classes of transformers."""


def __getattr__(name: str) -> Any:
    if name not in _SUBCLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_transformers()
    return getattr(importlib.import_module(f"{__name__}.{_SUBCLASSES[name]}"), name)


def _register_quantizer(_: object) -> None:
    with contextlib.suppress(ImportError):  # A release that is too old for us must still import.
        check_transformers()
        importlib.import_module(f"{__name__}.quantizer")


register()
after_import("transformers.modeling_utils", _register_quantizer)
after_import("peft.tuners.lora.model", wrap_peft)
