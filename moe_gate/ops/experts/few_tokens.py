"""`dispatch`, SwiGLU experts and `combine` as one operator, for a few tokens on cards without our grouped GEMMs.

That saves the host most of its time. Its autograd node holds all that it saved until it returns, which for many tokens
would raise the peak of memory.
"""

from typing import Any

from torch import Tensor

from moe_gate.cuda.experts import few_tokens
from moe_gate.operators import define, refuse_double_backward


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[1:4], output[1])


def _gradient(ctx: Any, d_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    if d_y is None:
        return (None,) * 6
    needs = ctx.needs_input_grad[:4]
    gradients = _few_tokens_backward(d_y, *ctx.saved_tensors, needs[0], *needs[2:])
    return *[gradient if need else None for gradient, need in zip(gradients, needs, strict=True)], None, None


_OPERANDS = "Tensor weights, Tensor gate_up_proj, Tensor down_proj"
few_tokens_swiglu = define(
    f"few_tokens(Tensor x, {_OPERANDS}, Tensor indices, Tensor? kept) -> (Tensor, Tensor)",
    few_tokens.forward,
    few_tokens.allocate,
    _save,
    _gradient,
)
_few_tokens_backward = define(
    f"few_tokens_backward(Tensor d_y, {_OPERANDS}, Tensor steps, bool need_x, bool need_gate_up, bool need_down) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    few_tokens.backward,
    few_tokens.allocate_gradients,
)
