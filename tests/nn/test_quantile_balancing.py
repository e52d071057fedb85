"""`balancing="quantile"`: the update against exact quantiles, and what it counts however a step runs."""

import copy
import io

import pytest
import torch
from gate_models import CHECKPOINTS, HIDDEN, Model, gate_on, tokens
from hypothesis import given
from hypothesis import strategies as st
from parallel_cases import own_part
from ranks import on_ranks
from test_compile_and_checkpoint import on, padding, place  # noqa: F401

import moe_gate
from moe_gate import TopKGate

QUANTILE = {"selection_bias": True, "balancing": "quantile", "score": "sigmoid"}


def skewed(count, experts, seed=0):
    draw = {"generator": torch.Generator().manual_seed(seed)}
    return torch.randn(count, experts, **draw) + torch.linspace(-1, 1, experts)


def exact_model(*arguments, **options):
    """With whole numbers for tokens, its logits are exact in any order. So no margin changes its bin by rounding."""
    model = Model(*arguments, balancing="quantile", **options)
    for gate in model.gates:
        gate.weight.data.mul_(16).round_().div_(16)
    return model


def next_bias(model, rate=1.0):
    moe_gate.update_selection_bias(model, rate)
    return [gate.selection_bias.clone() for gate in model.modules() if isinstance(gate, TopKGate)]


@given(st.sampled_from([(8, 2), (16, 4), (40, 5)]), st.sampled_from([0.25, 1.0]), st.integers(0, 99))
def test_the_bias_moves_that_fraction_of_the_way_to_the_exact_quantiles(shape, rate, seed):
    experts, top_k = shape
    gate, z = gate_on(skewed(400, experts, seed), top_k, **QUANTILE)
    start = gate.selection_bias.copy_(skewed(1, experts, seed + 1)[0] / 10).clone()
    gate(z)
    scores = z.sigmoid()
    margins = (scores + start).topk(top_k + 1).values[:, -1:] - scores
    exact = margins.kthvalue(400 * top_k // experts, 0).values
    two_bins = 2 * (start.max() - start.min() + 2).item() / 1000
    torch.testing.assert_close(next_bias(gate, rate), [start.lerp(exact - exact.mean(), rate)], rtol=0, atol=two_bins)


@pytest.mark.parametrize("score", ["sigmoid", "softmax", "sqrt_softplus"])
def test_five_steps_even_out_a_load_that_the_sign_rule_leaves(score):
    busiest = {}
    for balancing, rate in ("quantile", 1.0), ("sign", 1e-3):
        gate, _ = gate_on(skewed(1, 32), 4, **QUANTILE | {"balancing": balancing, "score": score})
        for seed in range(6):
            gate(skewed(4096, 32, seed))
            busiest[balancing] = moe_gate.load_stats(moe_gate.update_selection_bias(gate, rate)).max_over_mean
    assert busiest["quantile"] < 1.25 and busiest["sign"] > 2.5


@pytest.mark.parametrize("checkpointing", CHECKPOINTS)
@pytest.mark.parametrize("compiled", [False, True])
def test_padded_micro_batches_count_once_however_they_run(place, checkpointing, compiled):  # noqa: F811
    model, plain = exact_model(["kimi-k2"], checkpointing, **on(place)), exact_model(["kimi-k2"], **on(place))
    x = tokens(2, 30, **place).detach().round().requires_grad_()
    mask, forward = padding(x), torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for part, real in zip(x, mask, strict=True):
        forward(part, real).square().mean().backward()
        with torch.no_grad():
            model.gates[0](part)
    expected = sum(plain.gates[0](part, real).histogram for part, real in zip(x, mask, strict=True))
    assert (expected.sum(1) == mask.sum()).all()
    assert torch.equal(model.gates[0].accumulators().histogram, expected)
    (bias,) = next_bias(model)
    assert bias.any() and torch.equal(bias, *next_bias(plain))
    assert not model.gates[0].accumulators().histogram.any()


@on_ranks
def test_ranks_reach_the_bias_of_one_process(world):
    alone = exact_model(["kimi-k2"] * 2, num_experts=16, top_k=2, backend="torch").to(world.device)
    counts = [0] + [37] * (world.size - 1)
    model, x = copy.deepcopy(alone), tokens(sum(counts), device=world.device).round()
    alone(x)
    model(x[own_part(world, counts)])
    expected = next_bias(alone)  # Every rank counted all the tokens, which moves no quantile.
    assert expected[0].any()
    torch.testing.assert_close(next_bias(model), expected, rtol=0, atol=1e-6)


def test_a_step_without_tokens_and_a_retired_expert_keep_their_bias():
    gate, z = gate_on(skewed(400, 8), 2, **QUANTILE)
    gate.selection_bias[:2] = torch.tensor([-torch.inf, 0.25])
    start = gate.selection_bias.clone()
    assert torch.equal(*next_bias(gate, 0.5), start)
    for _ in range(6):
        gate(z)
        (load,) = moe_gate.update_selection_bias(gate, 1.0).values()
    assert gate.selection_bias[0] == -torch.inf and load[0] == 0
    assert moe_gate.load_stats(load[1:]).max_over_mean < 1.1


def test_the_counts_go_with_a_pickle_and_stay_out_of_the_state_dict():
    gate, z = gate_on(skewed(400, 8), 2, **QUANTILE)
    gate(z)
    moe_gate.expert_load(gate, reset=True)  # A reset for logging takes nothing from the update.
    torch.save(gate, file := io.BytesIO())
    file.seek(0)
    (bias,) = next_bias(torch.load(file, weights_only=False))
    assert bias.any() and torch.equal(bias, *next_bias(gate.double()))
    assert list(gate.state_dict()) == ["weight", "selection_bias"]


def test_it_can_be_turned_on_and_off_and_survives_the_meta_device():
    gate = TopKGate(HIDDEN, 8, 2, selection_bias=True, device="meta")
    gate.balancing = "quantile"
    gate.to_empty(device="cpu").reset_parameters()
    assert "balancing='quantile'" in repr(gate)
    assert gate(tokens(9)).histogram.sum() == gate.accumulators().histogram.sum() == 9 * 8
    assert gate.eval()(tokens(9)).histogram is None
    gate.train().balancing = "sign"
    assert gate(tokens(9)).histogram is None
    assert set(next_bias(gate, 0.5)[0].tolist()) <= {-0.5, 0, 0.5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection_bias": False}, "needs selection_bias=True"),
        ({"num_groups": 4, "top_groups": 2}, "takes no groups"),
        ({"top_k": 8}, "needs an expert that is not chosen"),
        ({"balancing": "median"}, "balancing"),
    ],
)
def test_what_has_no_quantile_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        TopKGate(HIDDEN, 8, **{"top_k": 2} | QUANTILE | options)


def test_a_rate_above_one_and_counts_that_may_have_overflowed_are_refused():
    gate, z = gate_on(skewed(40, 8), 2, **QUANTILE)
    gate(z)
    with pytest.raises(ValueError, match="at most 1"):
        next_bias(gate, 1.5)
    gate.load.fill_(2**29)
    with pytest.raises(RuntimeError, match="more often"):
        next_bias(gate)
    assert not gate.selection_bias.any()
