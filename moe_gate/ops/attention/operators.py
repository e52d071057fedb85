"""Attention as `torch.library` operators, on the kernels or the definition, with their shapes and their gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import attention as kernels
from moe_gate.operators import define
from moe_gate.reference import attention as reference
from moe_gate.reference.attention import Options
from moe_gate.reference.precision import working_dtype

_OPTIONS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, bool causal, int? window, float scale"
_BACKWARD = (
    f"Tensor d_out, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, bool on_kernel, {_OPTIONS}"
)


def _forward(q: Tensor, k: Tensor, v: Tensor, on_kernel: bool, *options: Any) -> tuple[Tensor, Tensor]:
    return kernels.forward.forward(q, k, v, *options) if on_kernel else reference.forward(q, k, v, Options(*options))


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_dim = q.shape
    return q.new_empty(batch, length, heads, v.shape[-1]), q.new_empty((batch, heads, length), dtype=working_dtype(q))


def _backward(
    d_out: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    on_kernel, options = rest[0], Options(*rest[1:])
    if on_kernel:  # The log-sum-exp holds all that the kernel needs of the sinks.
        *gradients, delta = kernels.backward.backward(d_out, d_lse, q, k, v, out, lse, *options[:-1])
    else:
        *gradients, delta = reference.backward(d_out, d_lse, q, k, v, options)
    if options.sinks is not None:
        gradients.append(reference.sinks_gradient(options.sinks, lse, delta))
    return tuple(gradients)


def _backward_fake(d_out: Tensor, d_lse: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    operands = *rest[:3], Options(*rest[6:]).sinks
    return tuple(operand.new_empty(operand.shape) for operand in operands if operand is not None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options = Options(*inputs[4:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output, *options[:3], options.sinks)
    ctx.on_kernel, ctx.settings = inputs[3], (options.causal, options.window, options.scale)


def _gradient(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_gate.attend has no double backward")
    q, k, v, out, lse, *lengths, sinks = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    arguments = d_out, d_lse, q, k, v, out, lse, ctx.on_kernel, *lengths, *ctx.settings
    gradients = _attend_backward(*arguments) if sinks is None else _attend_sinks_backward(*arguments, sinks)
    d_q, d_k, d_v, d_sinks = (*gradients, None)[:4]
    return d_q, d_k, d_v, *[None] * 7, d_sinks


attend = define(
    f"attend(Tensor q, Tensor k, Tensor v, bool on_kernel, {_OPTIONS}, Tensor? sinks=None) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
    _save,
    _gradient,
    any_device=True,
)
_attend_backward = define(
    f"attend_backward({_BACKWARD}) -> (Tensor, Tensor, Tensor)", _backward, _backward_fake, any_device=True
)
_attend_sinks_backward = define(
    f"attend_sinks_backward({_BACKWARD}, Tensor sinks) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_fake,
    any_device=True,
)
