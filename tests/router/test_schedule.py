"""The choice of schedule, which is pure and needs no GPU."""

import itertools

import fit_cost_model
import least_squares
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from time_schedules import Timing

from moe_gate import Rule
from moe_gate.cuda.router import Call, decode
from moe_gate.cuda.router.clusters import H100
from moe_gate.cuda.router.cost import FITTED, microseconds
from moe_gate.cuda.router.options import SHARED_BYTES, Card, Decode, Problem, Split, Unfused
from moe_gate.cuda.router.schedule import LARGE_BATCH, bucket, candidates, choose, persistent_tiling
from moe_gate.cuda.router.source import builds_by_kind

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
            assert option.by_tma or option.stages == decode.rounds(option, problem) <= 8
        elif option.kind == "persistent":
            assert not problem.replay
        if problem.batch_invariant:
            assert (option.kind, option.splits, option.packed) == ("split", 1, True)


@pytest.mark.parametrize("experts", [8, 256])
def test_decode_tiles_ascend_as_the_kernel_expects(experts):
    assert decode.tiles(experts) == sorted(decode.tiles(experts))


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


@pytest.mark.parametrize(
    ("experts", "float32_weight", "kind"), [(64, False, "persistent"), (64, True, "split"), (256, True, "persistent")]
)
def test_the_kind_is_settled_for_the_largest_batches(experts, float32_weight, kind):
    for tokens in LARGE_BATCH, 17 * LARGE_BATCH, 2**30:
        assert choose(Problem(Rule(experts, 8), tokens, 2048, float32_weight=float32_weight), H100).kind == kind


@given(problems())
def test_cublas_is_an_option_only_where_its_build_is_listed(problem):
    call = Call(
        problem.rule, torch.bfloat16, torch.bfloat16, problem.hidden, None, batch_invariant=problem.batch_invariant
    )
    assert (Unfused() in candidates(problem, H100)) == ("select" in builds_by_kind(call, "sm_90a"))


@pytest.mark.parametrize("tokens", [8192, LARGE_BATCH])
def test_the_widest_gates_take_cublas_on_large_batches(tokens):
    for rule in Rule(896, 16), Rule(1024, 32):
        assert choose(Problem(rule, tokens, 7168), H100) == Unfused()
    assert choose(Problem(Rule(512, 10), tokens, 2048), H100).kind == "persistent"


def test_the_fit_finds_the_constants_of_another_card():
    other = FITTED._replace(decode_start=2 * FITTED.decode_start, tma=FITTED.tma / 2)
    races = []
    for tokens in 1, 48, 320, 4096:
        problem = Problem(Rule(128, 8), tokens, 4096)
        options = sorted(candidates(problem, H100), key=lambda option: microseconds(option, problem, H100))[::7][:8]
        races.append([Timing(problem, option, microseconds(option, problem, H100, other)) for option in options])
    fitted = least_squares.fit(races, H100, rounds=6)
    for problem, option, time in itertools.chain(*races):
        assert microseconds(option, problem, H100, fitted) == pytest.approx(time, rel=0.1)
    assert max(least_squares.regrets(races, H100, fitted)) < 1.02 < max(least_squares.regrets(races, H100, FITTED))


def test_the_fit_says_that_it_needs_a_card(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        fit_cost_model.main([])
    assert "needs a Hopper GPU" in capsys.readouterr().err
