"""`patch`, for models of Hugging Face transformers, which is imported only when `patch` is called."""

from moe_gate.hf.patching import patch
from moe_gate.hf.report import PatchReport

__all__ = ["PatchReport", "patch"]
