"""The router's argument checks."""

import torch
from torch import Tensor

from moe_gate.ops.checks import FLOATS, INDEX_DTYPES, Spec, check_kind, check_tensor


def check_tensors(x: Tensor, weight: Tensor | None, bias: Tensor | None, selection_bias: Tensor | None) -> None:
    """`check_operands`, on values that may not even be tensors."""
    check_tensor("logits" if weight is None else "x", x)
    others = {"weight": weight, "bias": bias, "selection_bias": selection_bias}
    for name, value in others.items():
        check_tensor(name, value, optional=True)
    specs = [None if each is None else Spec(each.shape, each.dtype, each.device) for each in others.values()]
    check_operands(Spec(x.shape[-1:], x.dtype, x.device), *specs)


def check_operands(x: Spec, weight: Spec | None, bias: Spec | None, selection_bias: Spec | None) -> int:
    """Returns the number of experts. Without a weight, `x` holds logits."""
    name, last = ("logits", "experts") if weight is None else ("x", "hidden")
    if not x.shape or x.shape[0] == 0:
        raise ValueError(f"{name} has {'an empty last' if x.shape else 'no'} dimension, but must be [..., {last}]")
    check_kind(name, x, FLOATS, x.device)
    experts = x.shape[0]
    if weight is not None:
        if len(weight.shape) != 2 or weight.shape[1] != x.shape[0]:
            raise ValueError(f"weight has shape {list(weight.shape)}, but must be [experts, {x.shape[0]}] to match x")
        check_kind("weight", weight, FLOATS, x.device)
        experts = weight.shape[0]
    for name, vector in ("bias", bias), ("selection_bias", selection_bias):
        if vector is not None:
            _check_shape(name, vector, (experts,), "one value per expert")
            check_kind(name, vector, FLOATS, x.device)
    return experts


def check_per_token(x: Tensor, top_k: int, mask: Tensor | None, indices: Tensor | None) -> None:
    tokens = tuple(x.shape[:-1])
    for name, tensor, shape, dtypes, meaning in (
        ("mask", mask, tokens, (torch.bool,), "one value per token"),
        ("indices", indices, (*tokens, top_k), INDEX_DTYPES, "top_k ids per token"),
    ):
        if tensor is not None:
            check_tensor(name, tensor)
            spec = Spec(tensor.shape, tensor.dtype, tensor.device)
            _check_shape(name, spec, shape, meaning)
            check_kind(name, spec, dtypes, x.device)


def _check_shape(name: str, spec: Spec, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(spec.shape) != shape:
        raise ValueError(f"{name} has shape {list(spec.shape)}, but must be {list(shape)}: {meaning}")
