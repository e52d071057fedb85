"""Attention as `torch.library` operators, on the kernel or the definition, with their shapes and their gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda import attention as kernel
from moe_gate.ops import attention_backward
from moe_gate.ops.eager import is_plain
from moe_gate.reference import attention as reference
from moe_gate.reference.attention import Options
from moe_gate.reference.precision import working_dtype

_OPTIONS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, bool causal, int? window, float scale"
_library = torch.library.Library("moe_gate", "FRAGMENT")


def attend(q: Tensor, k: Tensor, v: Tensor, on_kernel: bool, options: Options) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp. A plain call that needs no gradient skips the dispatcher."""
    needs_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if needs_gradient or not is_plain(q, k, v, *options) or q.is_meta:
        return torch.ops.moe_gate.attend.default(q, k, v, on_kernel, *options)
    return _forward(q, k, v, on_kernel, *options)


def _forward(q: Tensor, k: Tensor, v: Tensor, on_kernel: bool, *options: Any) -> tuple[Tensor, Tensor]:
    return kernel.forward(q, k, v, *options) if on_kernel else reference.forward(q, k, v, Options(*options))


def _forward_fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, length), dtype=working_dtype(q))


def _backward(
    d_out: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any
) -> attention_backward.Gradients:
    on_kernel, options = rest[0], Options(*rest[1:])
    if on_kernel and d_lse is None and attention_backward.serves(q, k, options):
        return attention_backward.backward(d_out, q, k, v, out, lse, options)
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
    operator = torch.ops.moe_gate.attend_backward.default
    return *operator(d_out, d_lse, q, k, v, out, lse, ctx.on_kernel, *lengths, *ctx.settings), *[None] * 7


_library.define(f"attend(Tensor q, Tensor k, Tensor v, bool on_kernel, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    "attend_backward(Tensor d_out, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"bool on_kernel, {_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)
_library.impl("attend", _forward, "CompositeExplicitAutograd")
_library.impl("attend_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("moe_gate::attend", _forward_fake, lib=_library)
torch.library.register_fake("moe_gate::attend_backward", _backward_fake, lib=_library)
torch.library.register_autograd("moe_gate::attend", _gradient, setup_context=_save, lib=_library)
