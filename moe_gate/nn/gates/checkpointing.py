"""Which pass is running. A checkpoint repeats a forward pass in the backward pass, and a pipeline rehearses one."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from moe_gate.interop.after_import import after_import
from moe_gate.interop.methods import wrap_method
from moe_gate.interop.torch_internals import (
    PIPELINE_DRY_RUN,
    assume_constant_result,
    backward_pass_id,
    is_forward_grad_enabled,
)

_in_dry_run = ContextVar("in_dry_run", default=False)


def recomputing() -> bool:
    """Whether this forward pass is a checkpoint's recomputation: only those run inside a backward pass."""
    return backward_pass_id() != -1


def is_extra_pass() -> bool:
    """Whether this forward pass must not be counted: it is a recomputation, or a pipeline's run to find its shapes."""
    return recomputing() or _in_dry_run.get()


def may_train() -> bool:
    """Whether a backward pass may follow this forward pass."""
    if torch.compiler.is_compiling():
        return not _is_exporting()  # `add_once` decides when the graph runs.
    return torch.is_grad_enabled() or in_reentrant_checkpoint()


def in_reentrant_checkpoint() -> bool:
    """Its first pass has gradients off, as under `no_grad`, but unlike `no_grad` has forward-mode gradients off too."""
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


@assume_constant_result
def _is_exporting() -> bool:
    """Run, and not traced: the Dynamo of torch 2.11 reads `is_exporting()` as true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _mark_dry_runs(module: ModuleType) -> None:
    """A stage gives its module no sign of the dry run, so the method that makes it is wrapped."""
    if hasattr(module.PipelineStage, PIPELINE_DRY_RUN):  # Older releases turn gradients off for it.
        wrap_method(module.PipelineStage, PIPELINE_DRY_RUN, _dry_run)


def _dry_run(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _in_dry_run.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _in_dry_run.reset(token)


after_import("torch.distributed.pipelining.stage", _mark_dry_runs)
