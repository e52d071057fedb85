"""Attention as `torch.library` operators, on the kernels or the reference, with their shapes and their gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import attention as kernels
from moe_gate.operators import define
from moe_gate.options import AttentionOptions
from moe_gate.reference import attention as reference
from moe_gate.reference.precision import working_dtype

_OPTIONS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, bool causal, int? window, float scale, "
    "Tensor? sinks, Tensor? blocks=None, int block_size=128"
)


def _forward(q: Tensor, k: Tensor, v: Tensor, on_kernel: bool, *options: Any) -> tuple[Tensor, Tensor]:
    return (kernels.forward if on_kernel else reference).forward(q, k, v, AttentionOptions(*options))


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_dim = q.shape
    return q.new_empty(batch, length, heads, v.shape[-1]), q.new_empty((batch, heads, length), dtype=working_dtype(q))


def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    on_kernel, *fields = rest
    options = AttentionOptions(*fields)
    if on_kernel:  # The log-sum-exp holds all that the kernel needs of the sinks.
        d_q, d_k, d_v, delta = kernels.backward.backward(d_out, d_lse, q, k, v, out, lse, options)
    else:
        d_q, d_k, d_v, delta = reference.backward(d_out, d_lse, q, k, v, options)
    d_sinks = lse.new_empty(0) if options.sinks is None else reference.sinks_gradient(options.sinks, lse, delta)
    return d_q, d_k, d_v, d_sinks


def _backward_fake(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _d_out, _d_lse, _on_kernel, *fields = rest
    sinks = AttentionOptions(*fields).sinks
    d_sinks = lse.new_empty(0 if sinks is None else sinks.shape)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), d_sinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.on_kernel, *lengths, causal, window, scale, sinks, blocks, ctx.block_size = inputs
    ctx.settings = causal, window, scale
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(q, k, v, *output, *lengths, sinks, blocks)


def _gradient(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_gate.attend has no double backward")
    q, k, v, out, lse, *lengths, sinks, blocks = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    settings = ctx.on_kernel, *lengths, *ctx.settings
    d_q, d_k, d_v, d_sinks = _attend_backward(q, k, v, out, lse, d_out, d_lse, *settings, sinks, blocks, ctx.block_size)
    return d_q, d_k, d_v, *[None] * len(settings), None if sinks is None else d_sinks, None, None


attend = define(
    f"attend(Tensor q, Tensor k, Tensor v, bool on_kernel, {_OPTIONS}) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
    _save,
    _gradient,
    any_device=True,
)
# Returns the gradients of q, k, v and the sinks. The last is empty if there are no sinks.
_attend_backward = define(
    "attend_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, "
    f"bool on_kernel, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_fake,
    any_device=True,
)
