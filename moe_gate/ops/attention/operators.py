"""Attention as `torch.library` operators, on the kernel or the definition, with their shapes and their gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.attention import forward as kernel
from moe_gate.operators import define
from moe_gate.ops.attention import backward
from moe_gate.reference import attention as reference
from moe_gate.reference.attention import Options
from moe_gate.reference.precision import working_dtype

_OPTIONS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, bool causal, int? window, float scale"


def _forward(q: Tensor, k: Tensor, v: Tensor, on_kernel: bool, *options: Any) -> tuple[Tensor, Tensor]:
    return kernel.forward(q, k, v, *options) if on_kernel else reference.forward(q, k, v, Options(*options))


def _forward_fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, length), dtype=working_dtype(q))


def _backward(
    d_out: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any
) -> backward.Gradients:
    on_kernel, options = rest[0], Options(*rest[1:])
    if on_kernel and d_lse is None and backward.serves(q, k, options):
        return backward.backward(d_out, q, k, v, out, lse, options)
    return reference.backward(d_out, d_lse, q, k, v, options)


def _backward_fake(d_out: Tensor, d_lse: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(operand.new_empty(operand.shape) for operand in rest[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output, *inputs[4:7])
    ctx.on_kernel, ctx.settings = inputs[3], inputs[7:]


def _gradient(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_gate.attend has no double backward")
    q, k, v, out, lse, *lengths = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    return *_attend_backward(d_out, d_lse, q, k, v, out, lse, ctx.on_kernel, *lengths, *ctx.settings), *[None] * 7


attend = define(
    f"attend(Tensor q, Tensor k, Tensor v, bool on_kernel, {_OPTIONS}) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
    _save,
    _gradient,
    any_device=True,
)
_attend_backward = define(
    "attend_backward(Tensor d_out, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"bool on_kernel, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward_fake,
    any_device=True,
)
