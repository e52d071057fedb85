"""The choice of schedule, which is pure and needs no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_gate import Rule
from moe_gate.cuda.router.clusters import H100
from moe_gate.cuda.router.cost import microseconds
from moe_gate.cuda.router.options import SHARED_BYTES, Card, Decode, Problem, Split
from moe_gate.cuda.router.schedule import bucket, candidates, choose, persistent_tiling

SMALLEST_MIG_SLICE = Card((16, 8, 5, 4, 3, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0))


@st.composite
def problems(draw):
    experts = draw(st.integers(1, 1024))
    rule = Rule(experts, draw(st.integers(1, min(32, experts))))
    tokens = draw(st.integers(1, 300) | st.integers(1, 2**31 - 1024))
    return Problem(rule, tokens, draw(st.integers(1, 20_000)), draw(st.booleans()), draw(st.booleans()))


@given(problems(), st.sampled_from([H100, SMALLEST_MIG_SLICE]))
def test_every_problem_has_options_and_each_can_be_launched(problem, card):
    options = list(candidates(problem, card))
    assert choose(problem, card) in options
    experts = problem.rule.experts
    for option in options:
        if isinstance(option, Split):
            assert card.resident(option.per_tile_of_tokens(experts)) > 0
            assert option.tile_experts // 16 < option.warps <= 16
            assert option.stages * (option.tile_tokens + min(experts, option.tile_experts)) * 128 < SHARED_BYTES
            assert option.stages >= min(2, problem.steps // option.splits) >= 1
        elif isinstance(option, Decode):
            assert 1 <= option.selectors <= problem.tokens and problem.hidden % 8 == 0
        else:
            assert not problem.replay
        if problem.batch_invariant:
            assert (option.kind, option.splits, option.packed) == ("split", 1, True)


@given(st.integers(1, 2**31))
def test_a_bucket_is_at_most_a_sixteenth_larger(tokens):
    assert tokens <= bucket(tokens) == bucket(bucket(tokens)) <= tokens * 17 / 16


def test_every_part_of_a_wide_row_can_send_k_experts():
    for experts in range(1, 1025):
        tiling = persistent_tiling(Rule(experts, 1))
        in_last = experts - (tiling.parts - 1) * tiling.experts
        assert min(32, experts) <= in_last <= tiling.experts <= 256


def test_lists_too_long_for_shared_memory_leave_the_persistent_kernel_out():
    assert persistent_tiling(Rule(896, 16)) and persistent_tiling(Rule(512, 24))
    assert persistent_tiling(Rule(1024, 32)) is None


@pytest.mark.parametrize(("experts", "hidden"), [(60, 2048), (160, 5120), (288, 4096), (768, 6144), (64, 1024)])
def test_the_kinds_come_in_order_and_the_estimate_has_no_cliff(experts, hidden):
    counts = sorted({bucket(round(1.25**power)) for power in range(51)})
    cases = [Problem(Rule(experts, 8), tokens, hidden) for tokens in counts]
    chosen = [choose(case, H100) for case in cases]
    assert chosen[0].kind == "decode" and chosen[counts.index(bucket(round(1.25**34)))].kind == "split"
    times = [microseconds(option, case, H100) for option, case in zip(chosen, cases, strict=True)]
    for n in range(1, len(counts)):
        assert 0.95 < times[n] / times[n - 1] < 1.3 * counts[n] / counts[n - 1], counts[n]
