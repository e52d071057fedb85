"""The routing rule, step by step. Arguments arrive validated, with any leading dimensions."""

import torch
from torch import Tensor

from moe_gate.interop.torch_internals import assert_on_device
from moe_gate.operators import is_exporting_onnx
from moe_gate.options import RouterOptions
from moe_gate.reference.precision import product, round_to, working_dtype
from moe_gate.reference.router.invariant import invariant_product, row_sum
from moe_gate.reference.router.quantile import histogram
from moe_gate.reference.router.scores import log_scores, scores, softmax
from moe_gate.reference.sorting import best
from moe_gate.routing import Routing
from moe_gate.rule import Rule


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, batch_invariant: bool = False) -> Tensor:
    """`x @ weight.T + bias` in float32 (float64 if an operand is), whatever autocast and the matmul flags say."""
    dtype = working_dtype(x, weight, bias)
    if batch_invariant:
        if is_exporting_onnx():
            raise NotImplementedError("ONNX cannot keep a sum's order fixed: export a gate with batch_invariant=False")
        z = invariant_product(x.reshape(-1, x.shape[-1]), weight, dtype).view(*x.shape[:-1], weight.shape[0])
    else:
        z = product(x, weight, dtype)
    return z if bias is None else z + bias.to(dtype)


def route(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    indices: Tensor | None,
    options: RouterOptions,
) -> Routing:
    """Chooses and weighs each token's experts. Without a weight, `x` holds logits, and this is batch invariant."""
    z = x
    if weight is not None:
        # Masking the logits is not enough: the weight's gradient would multiply their zero by a NaN row of x.
        z = linear(_zero_masked(x, mask), weight, bias, batch_invariant=options.batch_invariant)
        if rule.round_logits and x.dtype != z.dtype:
            z = round_to(z, x.dtype)
    z = _zero_masked(z.to(working_dtype(z)), mask)
    if rule.softcap is not None:
        z = rule.softcap * (z / rule.softcap).tanh()

    ids = _choose(z.detach(), rule, selection_bias) if indices is None else indices.long()
    kept = None
    if mask is not None:
        kept = mask.unsqueeze(-1).expand(ids.shape)
        ids = torch.where(kept, ids, torch.arange(rule.top_k, device=z.device))
    if indices is not None:
        check_range(ids, rule.experts)

    weights = _zero_masked(_weigh(z, ids, rule), mask)
    counts, shares, balance, z_loss = _statistics(z, ids, rule, mask) if options.stats else (None, None, None, None)
    margins = None
    if options.histogram and selection_bias is not None:
        margins = histogram(z.detach(), rule, selection_bias.detach(), mask)
    return Routing(
        weights=weights.contiguous(),
        indices=ids.to(options.index_dtype).contiguous(),
        num_experts=rule.experts,
        kept=kept,
        logits=z if options.return_logits else None,
        counts=counts,
        shares=shares,
        balance=balance,
        z=z_loss,
        histogram=margins,
    )


def _choose(z: Tensor, rule: Rule, selection_bias: Tensor | None) -> Tensor:
    """`[..., K]`: the best experts of the best groups."""
    keys = z if selection_bias is None else scores(z, rule.score) + selection_bias.detach().to(z.dtype)
    if not rule.grouped:
        return best(keys, rule.top_k)

    values = scores(z, rule.score) if selection_bias is None else keys
    members = values.unflatten(-1, (rule.num_groups, rule.group_size))
    group_keys = row_sum(members.gather(-1, best(members, rule.group_top))).squeeze(-1)
    groups = best(group_keys, rule.top_groups).sort(-1).values  # Back in order of id, for the ties to come.
    # The other groups are left out, not set to -inf, where they could tie with an expert on offer.
    on_offer = (groups.unsqueeze(-1) * rule.group_size + torch.arange(rule.group_size, device=z.device)).flatten(-2)
    return on_offer.gather(-1, best(keys.gather(-1, on_offer), rule.top_k))


def _weigh(z: Tensor, ids: Tensor, rule: Rule) -> Tensor:
    """`[..., K]`: the weights of the experts `ids`."""
    if rule.renormalize:
        weights = softmax(log_scores(z.gather(-1, ids), rule.score))
    elif rule.weighs_by_row:
        weights = scores(z, rule.score).gather(-1, ids)
    else:
        weights = scores(z.gather(-1, ids), rule.score)
    # A NaN must show even if its expert was not chosen. As a factor, it shows in the gradient too.
    diverged = z.isnan().any(-1, keepdim=True)
    return weights * torch.full_like(weights, rule.scale).masked_fill(diverged, torch.nan)


def _statistics(z: Tensor, ids: Tensor, rule: Rule, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The counts, the shares, the balance loss and the z-loss, over the real tokens."""
    z, ids = z.reshape(-1, rule.experts), ids.reshape(-1, rule.top_k)
    real = torch.ones_like(ids[:, :1]) if mask is None else mask.reshape(-1, 1).long()
    tokens = real.sum().clamp_min(1)  # With none, every sum below is 0 already.

    # Not bincount, which asks the host how long its result is.
    counts = ids.new_zeros(rule.experts).scatter_add(0, ids.flatten(), real.expand_as(ids).flatten())
    shares = (log_scores(z, rule.score).softmax(-1) * real).sum(0) / tokens
    fractions = counts.to(z.dtype) / (tokens * rule.top_k)
    balance = rule.experts * (fractions * shares).sum()
    z_loss = (z.logsumexp(-1, keepdim=True).square() * real).sum() / tokens
    return counts, shares, balance, z_loss


def _zero_masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else torch.where(mask.unsqueeze(-1), rows, 0.0)


def check_range(ids: Tensor, experts: int) -> None:
    valid = (ids >= 0) & (ids < experts)
    if ids.device.type in ("cuda", "meta") or torch.compiler.is_compiling():
        assert_on_device(valid.all(), "indices must be from 0 to the number of experts less one")
    elif not valid.all():
        raise ValueError(f"indices holds {ids[~valid][0].item()}, but an id must be from 0 to {experts - 1}")
