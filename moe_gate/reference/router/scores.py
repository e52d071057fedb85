"""The score functions.

They are spelled out in `exp` and `log1p` because PyTorch's own `sigmoid` and `softplus` round the last few elements
of a CPU tensor differently from the rest. That would break ties between equal logits, and batch invariance.
"""

import torch
from torch import Tensor

from moe_gate.reference.router.invariant import row_sum

# Below this, softplus(z) equals exp(z) to float64's precision. Above it, float32 is far from underflow.
SOFTPLUS_TAIL = -40.0


def scores(z: Tensor, score: str) -> Tensor:
    """The score `s` of each logit."""
    if score == "softmax":
        return softmax(z)
    if score == "sigmoid":
        decay = _decay(z)
        return torch.where(z < 0, decay, 1.0) / (1 + decay)
    tail = z < SOFTPLUS_TAIL
    # The branch not taken gets a harmless input: its zero gradient times an infinite slope would be NaN.
    return torch.where(tail, (z.masked_fill(~tail, 0) / 2).exp(), _softplus(z.masked_fill(tail, 0)).sqrt())


def log_scores(z: Tensor, score: str) -> Tensor:
    """`log(s)` up to a constant per row, finite where `s` underflows. Its softmax is `s / s.sum(-1)`."""
    if score == "softmax":
        return z
    if score == "sigmoid":
        return -_softplus(-z)
    tail = z < SOFTPLUS_TAIL
    return torch.where(tail, z, _softplus(z.masked_fill(tail, 0)).log()) / 2


def softmax(z: Tensor) -> Tensor:
    """Softmax over the last dimension, with a fixed order of summation."""
    powers = (z - z.detach().amax(-1, keepdim=True)).exp()
    return powers / row_sum(powers)


def _softplus(z: Tensor) -> Tensor:
    return torch.where(z < 0, 0.0, z) + _decay(z).log1p()


def _decay(z: Tensor) -> Tensor:
    """`exp(-|z|)`. With `abs`, whose slope at 0 is 0, a zero logit would get a wrong gradient."""
    return torch.where(z < 0, z, -z).exp()
