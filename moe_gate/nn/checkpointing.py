"""Which pass is running: activation checkpointing runs a forward pass once more, inside the backward pass."""

import torch


def recomputing() -> bool:
    """Whether this forward pass is a checkpoint's recomputation: only those run inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def may_train() -> bool:
    """Whether a backward pass may follow this forward pass."""
    if torch.compiler.is_compiling():
        # `add_once` decides when the graph runs. Dynamo reads is_exporting() as true in some releases.
        return not torch.compiler._is_exporting_flag
    return torch.is_grad_enabled() or in_reentrant_checkpoint()


def may_be_recomputed() -> bool:
    """Whether this may be a checkpoint's first pass. The kind that is not reentrant works by saved-tensor hooks."""
    if not torch.is_grad_enabled():
        return in_reentrant_checkpoint()
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_reentrant_checkpoint() -> bool:
    """Its first pass has gradients off, as under `no_grad`, but unlike `no_grad` has forward-mode gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
