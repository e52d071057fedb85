"""Models of Hugging Face transformers, which is imported only when `patch` is called or the callback is named."""

from typing import TYPE_CHECKING, Any

from moe_gate.hf.patching import check_transformers, patch
from moe_gate.hf.report import PatchReport

if TYPE_CHECKING:
    from moe_gate.hf.callback import BalancingCallback

__all__ = ["BalancingCallback", "PatchReport", "patch"]


def __getattr__(name: str) -> Any:
    if name != "BalancingCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_transformers()
    from moe_gate.hf.callback import BalancingCallback

    return BalancingCallback
