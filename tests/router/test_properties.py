"""What holds for any input bits. Only data is drawn, never a rule, since each rule is a compile."""

import math
import random
from dataclasses import replace

import oracle
import pytest
import torch
from backends import on_select
from hypothesis import given
from hypothesis import strategies as st

TOKENS = 5
RANKED_BY_LOGIT = ["3_of_3", "sigmoid", "8_of_60", "softcap", "qwen3_next"]
RANKED_OTHERWISE = ["deepseek_v3", "sqrt_softplus", "biased_257", "groups_of_20"]

# float32 patterns, of either sign: zero, the least denormals, one and its neighbour, the largest, infinity, and NaNs.
EDGES = [0, 1, 0x0001_0000, 0x3F80_0000, 0x3F80_0001, 0x7F7F_FFFF, 0x7F80_0000, 0x7F80_0001, 0x7FC0_0000, 0x7FFF_FFFF]
patterns = st.sampled_from(EDGES + [edge - 2**31 for edge in EDGES]) | st.integers(-(2**31), 2**31 - 1)


@st.composite
def fillers(draw):
    """Makes tensors like a given one, out of a few patterns that tie often and some share of random ones."""
    palette = draw(st.lists(patterns, min_size=1, max_size=6))
    noise = draw(st.sampled_from([0.0, 0.1, 1.0]))
    source = random.Random(draw(st.integers(0, 2**32)))

    def pattern():
        return source.getrandbits(32) - 2**31 if source.random() < noise else source.choice(palette)

    def fill(like):
        bits = torch.tensor([pattern() for _ in range(like.numel())], dtype=torch.int32)
        bits = bits if like.dtype == torch.float32 else (bits >> 16).to(torch.int16)
        return bits.view(like.dtype).view(like.shape).to(like.device)

    return fill


def stable_order(logits):
    """Python's sort is stable, and its -0.0 equals its 0.0."""
    return sorted(range(len(logits)), key=lambda e: (0, 0) if math.isnan(logits[e]) else (1, -logits[e]))


def check_any_bits(backend, problem):
    routing = backend.run(problem, return_logits=True, stats=True)
    rule = problem.rule
    oracle.check_distinct(routing.indices, rule.experts)
    assert torch.equal(routing.counts, routing.indices.flatten().bincount(minlength=rule.experts))
    assert routing.weights[routing.logits.isnan().any(-1)].isnan().all()
    if problem.selection_bias is None and not rule.grouped:
        assert routing.indices.tolist() == [stable_order(logits)[: rule.top_k] for logits in routing.logits.tolist()]
    return routing


@on_select
@pytest.mark.parametrize("variant", [*RANKED_BY_LOGIT, *RANKED_OTHERWISE, "float32", "float32_deepseek_v3", "fp16"])
@given(fill=fillers())
def test_any_logits_give_distinct_ids_in_stable_order(backend, variant, fill):
    problem = backend.problem(variant, TOKENS, given_logits=True)
    problem = replace(problem, x=fill(problem.x))
    routing = check_any_bits(backend, problem)
    if problem.rule.softcap is None:
        torch.testing.assert_close(routing.logits, problem.x.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("variant", RANKED_BY_LOGIT + RANKED_OTHERWISE)
@given(fill=fillers())
def test_any_biases_give_distinct_ids_in_stable_order(backend, variant, fill):
    # The bias carries any float32 into a fused kernel's logits. The first token adds nothing to it.
    problem = backend.problem(variant, TOKENS, hidden=128, bias=True)
    problem.x[0] = 0
    selection_bias = None if problem.selection_bias is None else fill(problem.selection_bias)
    check_any_bits(backend, replace(problem, bias=fill(problem.bias), selection_bias=selection_bias))


@pytest.mark.parametrize("variant", ["olmoe", "deepseek_v3", "biased_257", "groups_of_20"])
@given(fill=fillers(), token=st.integers(0, 16))
def test_any_token_leaves_the_others_alone(backend, variant, fill, token):
    problem = backend.problem(variant, 17, hidden=128)
    before = backend.run(problem, return_logits=True, stats=True)
    problem.x[token] = fill(problem.x[token])
    after = check_any_bits(backend, problem)
    others = torch.arange(17, device=backend.device) != token
    for name in "indices", "weights", "logits":
        assert oracle.same_bits(getattr(after, name)[others], getattr(before, name)[others]), name
