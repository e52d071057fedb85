"""Hopper's kernels for the whole layer of experts as one operator, with its gradient."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.experts import backward, forward
from moe_gate.cuda.experts.backward import Gradients
from moe_gate.cuda.experts.operands import Factors, Operands, Saved, Settings, allocate_saved
from moe_gate.interop.torch_internals import may_be_transformed
from moe_gate.operators import define, is_plain, refuse_double_backward

# An operator takes flat arguments, so the named tuples are spread out on the way in and gathered again behind it.
_TENSOR_NAMES = *Operands._fields, *Factors._fields
_TENSORS = ", ".join(f"Tensor? {name}" for name in _TENSOR_NAMES)
_SAVED = ", ".join(f"Tensor? saved_{name}" for name in Saved._fields)
_SETTINGS = (
    "SymInt rows, str activation, bool weigh_inputs, bool up_halves, bool down_halves, float up_scale, float down_scale"
)


def fused_experts(operands: Operands, factors: Factors, settings: Settings) -> Tensor:
    # Under vmap, a tensor does not show whether it requires a gradient.
    trains = any(each is not None and each.requires_grad for each in (*operands, *factors))
    save = torch.is_grad_enabled() and (trains or may_be_transformed())
    return _experts(*operands, *factors, *settings, save)[0]


class PlainExperts(torch.autograd.Function):
    """`fused_experts` for plain tensors of which some need gradients. It spares the host the operator's settings and
    its further results. Its arguments are the fields of `Operands` and of `Factors`, and then the `Settings`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        (operands, factors), settings = _gather_tensors(arguments), arguments[-1]
        y, saved = forward.run(operands, factors, settings, True)
        _keep(ctx, operands, factors, saved, settings)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor | None) -> Any:
        return *_tensor_gradients(ctx, d_y), None


def _gatherer(*kinds: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns a function that makes named tuples of these kinds from the leading arguments."""
    bounds = itertools.pairwise(itertools.accumulate((len(kind._fields) for kind in kinds), initial=0))
    parts = [(kind, slice(*each)) for kind, each in zip(kinds, bounds, strict=True)]
    return lambda arguments: [tuple.__new__(kind, arguments[part]) for kind, part in parts]


_gather_tensors, _gather_inputs = _gatherer(Operands, Factors), _gatherer(Operands, Factors, Settings)
_gather_kept, _gather_backward = _gatherer(Operands, Factors, Saved), _gatherer(Operands, Factors, Saved, Settings)
_differentiable = operator.itemgetter(*map(_TENSOR_NAMES.index, Gradients._fields))
# From the gradients, followed by None, to one for each tensor.
_spread = operator.itemgetter(*(Gradients._fields.index(n) if n in Gradients._fields else -1 for n in _TENSOR_NAMES))


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, factors, settings = _gather_inputs(arguments)
    y, saved = forward.run(operands, factors, settings, save=arguments[-1])
    return y, *_filled(saved, y)


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    operands, factors, settings = _gather_inputs(arguments)
    y = operands.x.new_empty(operands.x.shape)
    return y, *_filled(allocate_saved(operands, factors, settings, save=arguments[-1]), y)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (operands, factors, settings), saved, ctx.has_saved = _gather_inputs(inputs), Saved._make(output[1:]), inputs[-1]
    ctx.mark_non_differentiable(saved.pre_activation, saved.narrow)
    is_adapted = factors.up_a is not None or factors.down_a is not None
    _keep(ctx, operands, factors, saved if is_adapted else saved._replace(narrow=None), settings)


def _keep(ctx: Any, operands: Operands, factors: Factors, saved: Saved, settings: Settings) -> None:
    """The operator and `PlainExperts` must keep the same tensors, since a checkpoint may repeat one as the other."""
    ctx.settings, needs = settings, Gradients._make(_differentiable(ctx.needs_input_grad))
    ctx.set_materialize_grads(False)
    x, *weights, _indices, _kept, _expert_map, offsets = operands
    x_if_read = x if needs.up_proj or needs.up_a else None
    ctx.save_for_backward(x_if_read, *weights, None, None, None, offsets, *factors, *saved)


def _gradient(ctx: Any, d_y: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if not ctx.has_saved:
        raise RuntimeError("this graph was traced without gradients: trace it again with inputs that require them")
    return *_tensor_gradients(ctx, d_y), *[None] * len(ctx.settings), None


def _tensor_gradients(ctx: Any, d_y: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    needs, tensors = Gradients._make(_differentiable(ctx.needs_input_grad)), ctx.saved_tensors
    if d_y is None:
        gradients = Gradients()
    elif is_plain(d_y, *tensors):  # which spares the operator's empty results
        operands, factors, saved = _gather_kept(tensors)
        gradients = backward.run(d_y, operands, factors, saved, ctx.settings, needs)
    else:
        results = _experts_backward(d_y, *tensors, *ctx.settings, list(needs))
        gradients = Gradients._make(each if need else None for each, need in zip(results, needs, strict=True))
    return _spread((*gradients, None))


def _backward(d_y: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    operands, factors, saved, settings = _gather_backward(arguments)
    return _filled(backward.run(d_y, operands, factors, saved, settings, Gradients._make(arguments[-1])), d_y)


def _backward_fake(d_y: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    operands, factors = _gather_tensors(arguments)
    return _filled(backward.allocate(d_y, operands, factors, Gradients._make(arguments[-1])), d_y)


def _filled(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if each is None else each for each in results)


_experts = define(
    f"experts({_TENSORS}, {_SETTINGS}, bool save) -> (Tensor{', Tensor' * len(Saved._fields)})",
    _forward,
    _forward_fake,
    _save,
    _gradient,
)
_experts_backward = define(
    f"experts_backward(Tensor d_y, {_TENSORS}, {_SAVED}, {_SETTINGS}, bool[] needs) "
    f"-> ({', '.join(['Tensor'] * len(Gradients._fields))})",
    _backward,
    _backward_fake,
)
