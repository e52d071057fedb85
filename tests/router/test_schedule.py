"""The choice of schedule, which is pure and needs no GPU."""

import json

import fit_cost_model
import least_squares
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from time_schedules import GATES, Race, draw_shapes

from moe_gate import Rule
from moe_gate.cuda.router import Call, decode, team, tiled
from moe_gate.cuda.router.clusters import H100
from moe_gate.cuda.router.cost import FITTED, microseconds
from moe_gate.cuda.router.options import SHARED_BYTES, Card, Decode, Problem, Split, Tiled, Unfused, math_warps
from moe_gate.cuda.router.schedule import LARGE_BATCH, bucket, candidates, choose, persistent_tiling
from moe_gate.cuda.router.source import builds_by_kind

SMALLEST_MIG_SLICE = Card((16, 8, 5, 4, 3, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0))


@st.composite
def problems(draw):
    experts = draw(st.integers(1, 1024))
    rule = Rule(experts, draw(st.integers(1, min(32, experts))))
    tokens = draw(st.integers(1, 3) | st.integers(1, 300) | st.integers(1, 2**31 - 1024))
    return Problem(rule, tokens, draw(st.integers(1, 20_000)), draw(st.booleans()), draw(st.booleans()))


@pytest.mark.parametrize("float32_weight", [False, True])
def test_a_large_replayed_batch_may_still_take_the_split_kernel(float32_weight):
    problem = Problem(Rule(256, 8), 2**20, 2048, float32_weight=float32_weight, replay=True)
    fastest = min(candidates(problem, H100), key=lambda option: microseconds(option, problem, H100))
    assert isinstance(fastest, Split)
    assert choose(problem, H100) == fastest


@given(problems(), st.sampled_from([H100, SMALLEST_MIG_SLICE]))
def test_every_problem_has_options_and_each_can_be_launched(problem, card):
    options = list(candidates(problem, card))
    assert choose(problem, card) in options
    experts = problem.rule.experts
    for option in options:
        if isinstance(option, Split):
            assert card.resident(option.per_tile_of_tokens(experts)) > 0
            assert math_warps(option.tile_experts) < option.warps <= 16
            assert option.stages * (option.tile_tokens + min(experts, option.tile_experts)) * 128 < SHARED_BYTES
            assert option.stages >= min(2, problem.steps // option.splits) >= 1
        elif isinstance(option, Decode):
            assert 1 <= option.selectors <= problem.tokens and problem.hidden % 8 == 0
            if option.is_gemv:
                assert problem.tokens == 1 and problem.hidden <= 8192 * option.splits
            else:
                assert option.by_tma or option.stages == decode.rounds(option, problem) <= 8
        elif isinstance(option, Tiled):
            is_one_wave = option.tiles(problem.tokens, experts) <= option.ctas
            assert option.tile_tokens in (tiled.ONE_WAVE_SIZES if is_one_wave else tiled.PING_PONG_SIZES)
            assert option.splits <= problem.steps
            assert option.stages >= 4 and option.stages * (option.tile_tokens + 128) * 128 < SHARED_BYTES - 1024
            assert option.tiles(problem.tokens, experts) < 2**31
        elif option.kind == "persistent":
            assert not problem.replay
        if problem.batch_invariant:
            assert (option.kind, option.splits, option.packed) == ("split", 1, True)


@given(problems(), st.sampled_from(tiled.PING_PONG_SIZES), st.integers(1, 132))
def test_shortened_tiles_cover_the_batch_in_no_more_waves(problem, size, sms):
    option, experts = Tiled(size, 128, splits=1, stages=4, ctas=sms), problem.rule.experts
    rows, full_rows = tiled.cut_batch(option, problem)
    covered, last = rows * size - 8 * (rows - full_rows), size - 8 * (full_rows < rows)
    assert covered - last < problem.tokens <= covered
    assert 1 <= full_rows <= rows and last in tiled.PING_PONG_SIZES
    assert -(-rows * option.per_tile_of_tokens(experts) // sms) == -(-option.tiles(problem.tokens, experts) // sms)


def test_shortened_tiles_fill_the_last_wave():
    option, problem = Tiled(144, 128, splits=1, stages=4, ctas=132), Problem(Rule(896, 16), 7680, 7168)
    assert tiled.cut_batch(option, problem) == (56, 8)  # 8 * 144 + 48 * 136 tokens, in 392 of three waves' 396 tiles


@pytest.mark.parametrize("experts", [8, 256])
def test_decode_tiles_ascend_as_the_kernel_expects(experts):
    tiles = decode.tiles(Problem(Rule(experts, 2), 1, 2048))
    assert tiles == sorted(tiles)


@given(st.integers(1, 2**31))
def test_a_bucket_is_at_most_a_sixteenth_larger(tokens):
    assert tokens <= bucket(tokens) == bucket(bucket(tokens)) <= tokens * 17 / 16


@pytest.mark.parametrize("tile_tokens", [8, 16, 32, 64, 128, 256])
def test_a_full_wave_of_these_tiles_is_not_rounded_up_to_two(tile_tokens):
    assert bucket(128 * tile_tokens + 1) == bucket(132 * tile_tokens) == 132 * tile_tokens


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
    assert chosen[0].kind == "decode"
    assert chosen[counts.index(bucket(round(1.25**34)))].kind in ("split" if experts <= 512 else "select", "tiled")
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
    assert {option.kind for option in candidates(problem, H100)} <= set(builds_by_kind(call, "sm_90a"))


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_teams_are_offered_only_to_gates_whose_kernels_have_them(gate):
    call = Call.of_preset(gate, torch.bfloat16, None)
    kinds = {option.kind for option in candidates(call.problem(37), H100) if getattr(option, "team", False)}
    assert kinds == ({"decode", "tiled"} if team.is_built(call) else set())
    assert team.is_built(call) == (gate.rule.experts > 256)


def test_a_team_is_launched_for_each_token_and_no_more():
    problem = Problem(Rule(896, 16), bucket(45), 7168)
    option = next(each for each in candidates(problem, H100) if isinstance(each, Decode) and each.team)
    assert (option.selectors, decode.lay_out(option, problem._replace(tokens=45)).selectors) == (46, 45)


def test_faster_memory_shortens_what_is_limited_by_it():
    problem = Problem(Rule(8, 2), 16384, 4096)
    option, faster = choose(problem, H100), H100._replace(bandwidth=1.5 * H100.bandwidth)
    assert microseconds(option, problem, faster) < 0.85 * microseconds(option, problem, H100)


@pytest.mark.parametrize("tokens", [8192, LARGE_BATCH])
def test_the_widest_gates_select_after_the_gemm_on_large_batches(tokens):
    assert choose(Problem(Rule(896, 16), tokens, 7168), H100).kind == "tiled"
    for rule in Rule(512, 22), Rule(1024, 32):
        assert choose(Problem(rule, tokens, 7168), H100).kind in ("tiled", "select")
    assert choose(Problem(Rule(512, 10), tokens, 2048), H100).kind == "persistent"


def races_on(constants):
    """As a card that has these constants would run them."""
    for tokens in 1, 48, 320, 4096, 640:
        problem = Problem(Rule(128, 8), tokens, 4096)
        options = sorted(candidates(problem, H100), key=lambda option: microseconds(option, problem, H100))[::7][:8]
        times = {option: microseconds(option, problem, H100, constants) for option in (*options, Unfused())}
        yield Race(problem, H100, times, left_out=tokens == 640)


def test_the_fit_finds_the_constants_of_another_card():
    races = list(races_on(FITTED._replace(decode_start=2 * FITTED.decode_start, tma=FITTED.tma / 1.5)))
    fitted = least_squares.fit(races, rounds=8)
    for problem, _, times, _ in races:
        assert {each: microseconds(each, problem, H100, fitted) for each in times} == pytest.approx(times, rel=0.1)
    after, before = (max(least_squares.losses(race, each)[0] for race in races) for each in (fitted, FITTED))
    assert after < 1.02 < before


def test_the_tool_fits_saved_timings_without_a_card(tmp_path, capsys):
    problem, faster = Problem(Rule(512, 10), 16384, 2048), H100._replace(bandwidth=4.8e6)
    races = [*races_on(FITTED), Race(problem, faster, {choose(problem, H100, "persistent"): 55.0, Unfused(): 62.0})]
    path = tmp_path / "timings.jsonl"
    path.write_text("\n".join(json.dumps(race.as_json()) for race in races))
    assert fit_cost_model.load([path]) == races
    fit_cost_model.main(["--load", str(path), "--rounds", "1"])
    output = capsys.readouterr().out
    assert "On 1 shapes left out of the fit, the shipped constants choose 0.0% behind" in output
    assert all(f"    {name}: float = " in output for name in FITTED._fields)


def test_a_third_of_the_random_shapes_are_left_out_of_the_fit():
    shapes = draw_shapes([(GATES["kimi-k3"], torch.bfloat16)], 30, seed=0)
    assert sum(shape.left_out for shape in shapes) == 10 and not any(shape.left_out for shape in shapes[:-30])


def test_the_fit_says_that_it_needs_a_card(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        fit_cost_model.main([])
    assert "needs a Hopper GPU" in capsys.readouterr().err
