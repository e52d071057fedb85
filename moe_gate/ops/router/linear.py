"""The router's linear layer where cuBLAS computes it: the logits ahead of the select kernel, and the gradients."""

import torch
from torch import Tensor

from moe_gate import reference
from moe_gate.cuda.router import Forward, Outputs

_WIDENED_AT_ONCE = 2**24  # elements


def run_forward(
    forward: Forward,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    indices: Tensor | None,
) -> Outputs:
    """Runs the kernels, behind a GEMM if none of them has its own for this call."""
    if weight is not None and not forward.fuses(indices is not None):
        x, weight = _logits(as_matrix(x), weight, forward.call.batch_invariant).view(*x.shape[:-1], len(weight)), None
    return forward(x, weight, bias, selection_bias, mask, indices)


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` as a gradient in `dtype`. Both operands are matrices, or `a` has leading dimensions."""
    rows = as_matrix(a)
    result = reference.linear(rows, b.T, None) if a.dtype == torch.float32 else torch.mm(rows, b)
    result = result if result.dtype == dtype else result.to(dtype)
    return result if a.ndim == 2 else result.view(*a.shape[:-1], b.shape[1])


def _logits(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """`x @ weight.T` in float32."""
    # With that flag on, PyTorch refuses a float32 result from float16 operands.
    refused = x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if x.dtype == weight.dtype != torch.float32 and not (batch_invariant or refused):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    # The definition widens its operands, so it gets the tokens a few at a time.
    chunks = x.split(max(1, _WIDENED_AT_ONCE // x.shape[-1]))
    logits = [reference.linear(chunk, weight, None, batch_invariant=batch_invariant) for chunk in chunks]
    return torch.cat(logits) if len(logits) > 1 else logits[0]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
