"""Quantile balancing: a histogram of how far each expert's scores lie below the cutoffs, and the bias that it asks for.

A token's cutoff is its (K + 1)-th largest `score + selection_bias`, and an expert's margin is `cutoff - score`. The
expert is chosen where its margin is below its bias. So the `K / experts` quantile of its margins is the bias that would
have given it an even load.
"""

import torch
from torch import Tensor

from moe_gate.reference.router.scores import scores
from moe_gate.rule import HISTOGRAM_BINS, Rule


def check_quantile_rule(rule: Rule) -> None:
    if rule.grouped:
        raise ValueError(
            f'balancing="quantile" takes no groups, and this router keeps {rule.top_groups} of {rule.num_groups}: '
            'use balancing="sign"'
        )
    if rule.top_k == rule.experts:
        raise ValueError(f'balancing="quantile" needs an expert that is not chosen, and top_k is all {rule.experts}')


def histogram(z: Tensor, rule: Rule, selection_bias: Tensor, mask: Tensor | None) -> Tensor:
    """`[experts, HISTOGRAM_BINS]` int32 counts of the margins. A margin beyond the bins goes in the nearest.

    Masked tokens are left out, and so are those with a NaN score or with no finite cutoff.
    """
    values, bias = scores(z.reshape(-1, rule.experts), rule.score), selection_bias.to(z.dtype)
    keys = values + bias
    cutoffs = keys.topk(rule.top_k + 1).values[:, -1:]
    counted = cutoffs.isfinite() & ~keys.isnan().any(-1, keepdim=True)
    if mask is not None:
        counted = counted & mask.reshape(-1, 1)
    low, width = _bins(bias)
    places = ((cutoffs - values - low) / width).nan_to_num().clamp(0, HISTOGRAM_BINS - 1).long().T
    return places.new_zeros(rule.experts, HISTOGRAM_BINS, dtype=torch.int32).scatter_add(
        1, places, counted.int().T.expand_as(places)
    )


def quantile_bias(counts: Tensor, top_k: int, selection_bias: Tensor) -> Tensor:
    """The next bias, from a `histogram` that was taken with `selection_bias`. Margins lie evenly within their bin.

    If no token was counted, nothing changes. Nor does a bias that is not finite, such as -inf for a retired expert.
    """
    is_free = selection_bias.isfinite()
    experts = is_free.sum()
    # In integers, and so times the number of experts: float32 cannot count past 2**24.
    reached = counts.cumsum(1) * experts
    wanted = counts.sum(1, keepdim=True) * top_k
    place = (reached < wanted).sum(1, keepdim=True).clamp(max=HISTOGRAM_BINS - 1)
    beyond = (reached.gather(1, place) - wanted) / (counts.gather(1, place).long() * experts)
    low, width = _bins(selection_bias)
    quantiles = low + width * (place + 1 - beyond).squeeze(1).to(selection_bias.dtype)
    centred = quantiles - quantiles.where(is_free, 0).sum() / experts
    return torch.where(is_free & (wanted.squeeze(1) > 0), centred, selection_bias)


def _bins(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where they start, and the width of one. They span the finite biases, and 1 more on either side."""
    is_finite = bias.isfinite()
    low, high = bias.where(is_finite, torch.inf).min() - 1, bias.where(is_finite, -torch.inf).max() + 1
    return low, (high - low) / HISTOGRAM_BINS
