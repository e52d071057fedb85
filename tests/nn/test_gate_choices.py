"""Other ways to choose: capacity limits, Sinkhorn balancing and expert choice."""

import math
from fractions import Fraction

import pytest
import torch
from gate_models import HIDDEN, gate_on, tokens
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import moe_gate
from moe_gate import ExpertChoiceGate

factors = st.sampled_from(
    [Fraction(1, 3), Fraction(2, 3), Fraction(1), Fraction(11, 10), Fraction(2), Fraction(10**30)]
)


@st.composite
def batches(draw):
    """Logits with many ties, and a mask."""
    count, experts = draw(st.integers(0, 20)), draw(st.integers(2, 6))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    logits = torch.randint(-2, 3, (count, experts), generator=generator).float()
    return logits, torch.rand(count, generator=generator) < draw(st.sampled_from([0.0, 0.7, 1.0]))


@given(batches(), factors, st.sampled_from(["weight", "position"]))
def test_capacity_matches_filling_each_expert_in_turn(batch, factor, drop_by):
    logits, mask = batch
    before = moe_gate.select(logits, 2, mask=mask, index_dtype=torch.int32)
    after = moe_gate.limit_capacity(before, float(factor), drop_by)

    room = math.ceil(factor * mask.sum().item() * 2 / before.num_experts)
    kept = torch.zeros_like(before.kept)
    for expert in range(before.num_experts):
        slots = [tuple(slot) for slot in ((before.indices == expert) & before.kept).nonzero().tolist()]
        if drop_by == "weight":
            slots.sort(key=lambda slot: -before.weights[slot].item())
        for slot in slots[:room]:
            kept[slot] = True
    assert torch.equal(after.kept, kept)
    assert torch.equal(after.dropped, before.kept & ~kept)
    assert torch.equal(after.weights, before.weights * kept)
    assert after.indices is before.indices


@pytest.mark.parametrize("drop_by", ["weight", "position"])
def test_negative_logits_that_fit_are_not_dropped(drop_by):
    logits = [[-1, -2], [-1, -3], [-2, -1], [-3, -1]]
    gate, x = gate_on(logits, 1, renormalize=False, capacity_factor=1.0, drop_by=drop_by)
    routing = gate(x)
    assert routing.kept.all() and not routing.dropped.any()


@pytest.mark.parametrize(("drop_by", "survivor"), [("weight", 1), ("position", 0)])
def test_a_dropped_slot_has_no_gradient(drop_by, survivor):
    gate, x = gate_on([[1, 0], [2, 0]], 1, renormalize=False, capacity_factor=1.0, drop_by=drop_by)
    gate.eval()(x.requires_grad_()).weights.sum().backward()
    assert x.grad.any(-1).nonzero().tolist() == [[survivor]]


def test_room_is_not_rounded_up_by_float_error():
    routing = moe_gate.select(torch.eye(10)[[0] * 100], 1, renormalize=False)
    assert moe_gate.limit_capacity(routing, 1.1).kept.sum() == 11


def test_a_second_limit_adds_to_what_was_dropped():
    routing = moe_gate.select(torch.eye(2)[[0] * 8], 1, renormalize=False)
    twice = moe_gate.limit_capacity(moe_gate.limit_capacity(routing, 1.0), 1.0)
    assert (twice.kept.sum(), twice.dropped.sum()) == (2, 6)


def skewed_logits():
    return torch.randn(512, 8, generator=torch.Generator().manual_seed(0)) + torch.linspace(0, 4, 8)


def test_sinkhorn_balances_the_choice_in_training_and_leaves_the_weights_to_the_rule():
    gate, x = gate_on(skewed_logits(), 2, sinkhorn_iterations=10, stats=True)
    routing = gate(x)
    assert moe_gate.load_stats(routing.counts).max_over_mean < 1.2
    torch.testing.assert_close(routing.weights, x.gather(-1, routing.indices).softmax(-1))
    assert moe_gate.load_stats(gate.eval()(x).counts).max_over_mean > 2.5


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_diverged_token_does_not_change_sinkhorns_other_choices(value):
    gate, x = gate_on(skewed_logits(), 2, sinkhorn_iterations=5)
    routing = gate(torch.cat([x, torch.full((1, 8), value)]))
    assert torch.equal(routing.indices[:-1], gate(x).indices)
    assert routing.weights[-1].isnan().all() and routing.indices[-1].unique().numel() == 2


def test_sinkhorn_takes_logits_whose_exponential_overflows():
    gate, x = gate_on(skewed_logits(), 2, sinkhorn_iterations=5)
    assert (gate(x + 200).indices == gate(x).indices).float().mean() > 0.99


def choice_gate(experts, factor, **options):
    gate = ExpertChoiceGate(experts, experts, factor, **options)
    nn.init.eye_(gate.weight)
    return gate


@given(batches(), factors, st.sampled_from([None, 1, 2]))
def test_expert_choice_matches_each_expert_picking_in_turn(batch, factor, max_experts):
    logits, mask = batch
    count, experts = logits.shape
    gate = choice_gate(experts, float(factor), score="sigmoid", max_experts=max_experts)
    routing = gate(logits.masked_fill(~mask[:, None], math.nan), mask)

    z, real = logits.tolist(), mask.nonzero().flatten().tolist()
    picks = [[] for _ in range(count)]
    for expert in range(experts):
        for token in sorted(real, key=lambda token: -z[token][expert])[: math.ceil(factor * len(real) / experts)]:
            picks[token].append(expert)
    for token in range(count):
        wanted = sorted(picks[token], key=lambda expert: -z[token][expert])[:max_experts]
        assert routing.indices[token][routing.kept[token]].tolist() == wanted
        assert len(set(routing.indices[token].tolist())) == (max_experts or experts)
    torch.testing.assert_close(routing.weights, logits.sigmoid().gather(-1, routing.indices) * routing.kept)
    assert torch.equal(gate.load, routing.indices[routing.kept].bincount(minlength=experts))
    assert torch.equal(routing.counts, gate.load)


def test_expert_choice_is_even_over_all_leading_dimensions_and_trains():
    gate = ExpertChoiceGate(HIDDEN, 8, 2.0, bias=True, index_dtype=torch.int32, return_logits=True)
    x = tokens(4, 10)
    routing = gate(x)
    assert routing.counts.tolist() == [10] * 8
    assert routing.indices.shape == (4, 10, 8) and routing.indices.dtype == torch.int32

    scores = nn.functional.linear(x, gate.weight, gate.bias).softmax(-1)
    wanted = scores * (scores >= scores.flatten(0, 1).topk(10, dim=0).values[-1])
    torch.testing.assert_close(routing.dense(), wanted)
    inputs = [x, *gate.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(w.square().sum(), inputs) for w in (routing.dense(), wanted)))


def test_expert_choice_does_not_hide_a_diverged_token():
    logits = skewed_logits()
    logits[-1] = math.nan
    weights = choice_gate(8, 1.0)(logits).weights
    assert weights[-1].isnan().all() and weights[:-1].isfinite().all()


@pytest.mark.parametrize("options", [{"capacity_factor": -1}, {"max_experts": 9}, {"score": "tanh"}, {"backend": ""}])
def test_expert_choice_refuses_bad_settings(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        ExpertChoiceGate(16, 8, **({"capacity_factor": 1.0} | options))
