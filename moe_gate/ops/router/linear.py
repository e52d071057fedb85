"""The router's linear layer outside the fused kernels: the logits ahead of the select kernel, and the gradients.

Beside 16-bit tokens, a float32 operand is cut into three bfloat16 terms that sum to it, so the tensor cores take every
bit of it whatever PyTorch's flags allow, and the tokens are never widened.
"""

import torch
from torch import Tensor

from moe_gate import reference
from moe_gate.cuda.card import HALVES
from moe_gate.cuda.router import invariant, terms
from moe_gate.operators import define

_WIDENED_AT_ONCE = 2**24  # elements


def token_gradient(dz: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`dz @ weight` in the tokens' `dtype`."""
    rows = as_matrix(dz)
    result = _token_gradient(rows, weight, dtype) if _takes_terms(dz, dtype) else _product(rows, weight, dtype)
    return result if dz.ndim == 2 else result.view(*dz.shape[:-1], weight.shape[1])


def weight_gradient(dz: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`dz.T @ x` over all tokens, in the weight's `dtype`."""
    dz, x = as_matrix(dz), as_matrix(x)
    return _weight_gradient(dz, x).to(dtype) if _takes_terms(dz, x.dtype) else _product(dz.T, x, dtype)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def logits_of(x: Tensor, weight: Tensor, mask: Tensor | None, batch_invariant: bool) -> Tensor:
    """`x @ weight.T` as a float32 matrix, for the select kernel."""
    x = as_matrix(x)
    if x.dtype in HALVES:
        multiply = invariant.product if batch_invariant else lambda a, b: torch.mm(a, b.T, out_dtype=torch.float32)
        # With that flag on, PyTorch refuses a float32 result from float16 operands.
        refused = x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        if x.dtype == weight.dtype and not refused:
            return multiply(x, weight)
        weight = weight.float()
        right = terms.split(weight, marked=True).flatten(0, 1)
        first, *rest = (multiply(part, right) for part in _in_bfloat16(x))
        return terms.sum_products(sum(rest, first), x, weight, mask)
    # The reference widens its operands, so it gets the tokens a few at a time.
    chunks = x.split(max(1, _WIDENED_AT_ONCE // x.shape[-1]))
    logits = [reference.linear(chunk, weight, None, batch_invariant=batch_invariant) for chunk in chunks]
    return torch.cat(logits) if len(logits) > 1 else logits[0]


def _takes_terms(dz: Tensor, x_dtype: torch.dtype) -> bool:
    return dz.dtype == torch.float32 and x_dtype in HALVES


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    result = reference.linear(a, b.T, None) if a.dtype == torch.float32 else torch.mm(a, b)
    return result if result.dtype == dtype else result.to(dtype)


def _in_bfloat16(x: Tensor) -> list[Tensor]:
    """Parts that sum to 16-bit tokens. The 11 bits of float16 take two."""
    if x.dtype == torch.bfloat16:
        return [x]
    high = (x.view(torch.int16) & -8).view(x.dtype)
    return [high.bfloat16(), (x - high).bfloat16()]


def _token_gradient_by_terms(dz: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The three largest of the nine products of terms, in one GEMM. The rest lie below a 16-bit result's last bit."""
    (dz_high, dz_middle, _), (high, middle, _) = (terms.split(m.float(), marked=False).unbind(1) for m in (dz, weight))
    left, right = torch.cat([dz_middle, dz_high, dz_high], 1), torch.cat([high, middle, high])
    return torch.mm(left, right) if dtype == left.dtype else torch.mm(left, right, out_dtype=dz.dtype).to(dtype)


def _weight_gradient_by_terms(dz: Tensor, x: Tensor) -> Tensor:
    left = terms.split(dz, marked=False).flatten(1).T
    first, *rest = (torch.mm(left, part, out_dtype=dz.dtype) for part in _in_bfloat16(x))
    return sum(rest, first).unflatten(0, (-1, dz.shape[1])).sum(0)


_token_gradient = define(
    "route_token_gradient(Tensor dz, Tensor weight, ScalarType dtype) -> Tensor",
    _token_gradient_by_terms,
    lambda dz, weight, dtype: dz.new_empty(dz.shape[0], weight.shape[1], dtype=dtype),
)
_weight_gradient = define(
    "route_weight_gradient(Tensor dz, Tensor x) -> Tensor",
    _weight_gradient_by_terms,
    lambda dz, x: dz.new_empty(dz.shape[1], x.shape[1]),
)
