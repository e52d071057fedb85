"""The Blackwell router, as far as it can run without such a card: its epilogue on Hopper, and its choice of kernel."""

from pathlib import Path
from typing import NamedTuple

import oracle
import pytest
import torch
from problems import make_problem
from variants import VARIANTS

import moe_gate
from moe_gate import jit
from moe_gate.cuda import card
from moe_gate.cuda.kernel import Kernel, with_defaults
from moe_gate.cuda.router import Call, Forward, forward, schedule, source
from moe_gate.cuda.router.arguments import Arguments
from moe_gate.cuda.router.options import Persistent, Tiling
from moe_gate.cuda.structs import Int, pack

# Each tile's height, each width of SM103's load, padded and full rows, and the cluster of two.
TILINGS = {
    "qwen3": Tiling(128, 128, 1, 1, lanes=1),
    "gpt_oss": Tiling(128, 128, 1, 1, lanes=1),
    "3_of_3": Tiling(128, 16, 1, 1, lanes=1),
    "8_of_60": Tiling(128, 64, 1, 1, lanes=1),
    "softcap": Tiling(128, 48, 1, 1, lanes=1),
    "two_groups": Tiling(64, 16, 1, 1),
    "deepseek_v3": Tiling(64, 256, 2, 1),
}
BIASED = "softcap"  # Built with a linear bias.
WITH_MAXIMA = "qwen3", "gpt_oss", "3_of_3", "8_of_60"
TOKENS = 1031  # Three CTAs take several tiles each. The last tile is ragged, and a cluster of two has an empty one.


class StandIn(NamedTuple):
    has_max: Int


STAND_IN = Kernel("router/blackwell_epilogue.cuh", stand_in=(Arguments, StandIn))


def _on_hopper(variant):
    """The Blackwell kernel's own rule and tiling, with the stand-in in place of its GEMM."""
    rule, dtype, selection_bias = VARIANTS[variant]
    real = source.blackwell(Call(rule, dtype, dtype, 512, None, variant == BIASED, selection_bias), "sm_103a")
    config = real.source[real.source.index("struct Rule") : real.source.index('#include "generated.cuh"')]
    text = STAND_IN.source(config + Path(__file__).with_name("blackwell_epilogue.cu").read_text())
    return jit.Build(f"the epilogue of {real.name}", text, card.HOPPER)


EPILOGUES = {variant: _on_hopper(variant) for variant in TILINGS}
BUILDS = list(EPILOGUES.values())


@pytest.fixture(params=card.BLACKWELL)
def route(request):
    """Routes a problem's logits through the epilogue, by the launcher's own packing and sizing of the records."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the stand-ins are built for Hopper")
    has_max = request.param == "sm_103a"

    def route(variant, problem, extras=True):
        rule, logits, biases = problem.rule, problem.x.float(), (problem.bias, problem.selection_bias)
        if problem.weight is not None:
            logits = (logits.double() @ problem.weight.double().T).float()
        present = (bias is not None for bias in biases)
        call = Call(rule, problem.x.dtype, None, rule.experts, logits.device, *present, logits=extras, stats=extras)
        launcher = Forward(call)
        launcher._launchers = {"persistent": STAND_IN.bind("stand_in", EPILOGUES[variant], logits.device.index)}
        launch = launcher.use(Persistent(TILINGS[variant], 0), logits.shape)
        launcher.launches[logits.shape, False, None] = launch._replace(
            launcher=with_defaults(launch.launcher, packed_schedule=pack(StandIn(has_max)))
        )

        weights, ids, *rest, _, _ = launcher(logits, None, *biases, problem.mask, None)
        (library,) = jit.load([EPILOGUES[variant]])
        assert (library.take_loads_with_max() > 0) == (has_max and variant in WITH_MAXIMA)
        kept = None if problem.mask is None else problem.mask[:, None].expand_as(ids)
        return moe_gate.Routing(weights, ids, rule.experts, kept, *rest)

    return route


def logits_for(variant, tokens=TOKENS, **keywords):
    return make_problem(torch.device("cuda"), variant, tokens, given_logits=True, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", TILINGS)
@pytest.mark.parametrize("integers", [False, True], ids=["floats", "ties"])
@pytest.mark.parametrize("tokens", [1, TOKENS])
def test_the_epilogue_follows_the_rule(route, variant, integers, tokens):
    problem = logits_for(variant, tokens, integers=integers)
    oracle.check(route(variant, problem, extras=False), problem)
    problem = logits_for(variant, tokens, integers=integers, masked=tokens > 1, renormalize=False)
    oracle.check(route(variant, problem), problem)


@pytest.mark.gpu
def test_a_bias_meets_its_own_column(route):
    problem = make_problem(torch.device("cuda"), BIASED, TOKENS, integers=True, bias=True, masked=True)
    oracle.check(route(BIASED, problem), problem)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", TILINGS)
def test_the_lowest_ids_win_a_row_of_ties(route, variant):
    problem = logits_for(variant)
    problem.x.fill_(-3)
    if problem.selection_bias is not None:
        problem.selection_bias.zero_()
    assert (route(variant, problem).indices.cpu() == torch.arange(problem.rule.top_k)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", TILINGS)
def test_rows_that_are_not_finite_harm_no_others(route, variant):
    problem = logits_for(variant)
    before = route(variant, problem)
    problem.x[0::11], problem.x[1::11], problem.x[2::11] = torch.nan, torch.inf, -torch.inf
    problem.x[3::11, -1] = torch.nan
    after = route(variant, problem)
    oracle.check_distinct(after.indices, problem.rule.experts)
    assert after.weights[0::11].isnan().all()
    assert after.weights[3::11].isnan().all()
    assert (after.indices[3::11, 0] == problem.rule.experts - 1).all()
    others = torch.arange(TOKENS, device="cuda") % 11 > 3
    assert oracle.same_bits(after.indices[others], before.indices[others])
    assert oracle.same_bits(after.weights[others], before.weights[others])


@pytest.mark.parametrize("variant", TILINGS)
def test_the_stand_ins_have_the_tiles_that_ship(variant):
    rule, _, selection_bias = VARIANTS[variant]
    assert schedule.blackwell_tiling(rule, selection_bias) == TILINGS[variant]


@pytest.fixture
def plan(monkeypatch):
    """What a launcher would do on a card of some architecture. Nothing is built."""

    def plan(variant, arch, tokens, replay=False, batch_invariant=False):
        rule, dtype, selection_bias = VARIANTS[variant]
        monkeypatch.setattr(forward, "device_arch", lambda device: arch)
        monkeypatch.setattr(Kernel, "bind", lambda kernel, function, build, device: build)
        monkeypatch.setattr(forward, "with_defaults", lambda build, **_: build)
        monkeypatch.setattr(forward, "usable_sms", lambda device: 148)
        call = Call(rule, dtype, dtype, 512, torch.device("cuda", 0), False, selection_bias, stats=True)
        call = call._replace(batch_invariant=batch_invariant)
        launch = Forward(call)._plan(torch.Size([tokens, 512]), replay)
        assert launch.launcher in source.builds(call, arch)
        return launch

    return plan


@pytest.mark.parametrize("arch", card.BLACKWELL)
@pytest.mark.parametrize(
    ("variant", "tokens", "records"),
    [("qwen3", 1, 1), ("qwen3", 129, 2), ("biased_96", 129, 3), ("deepseek_v3", 1, 2), ("deepseek_v3", 65_537, 1026)],
)
def test_the_fused_kernel_takes_any_number_of_tokens(plan, arch, variant, tokens, records):
    launch = plan(variant, arch, tokens)
    assert "launch_blackwell" in launch.launcher.source
    assert (launch.launcher.arch, launch.records) == (arch, records)


@pytest.mark.parametrize(
    ("variant", "arch", "keywords"),
    [
        ("qwen3", "sm_100", {}),
        ("qwen3", "sm_103", {}),
        ("qwen3", "sm_120a", {}),
        ("qwen3", "sm_100a", {"replay": True}),
        ("qwen3", "sm_100a", {"batch_invariant": True}),
        ("biased_257", "sm_100a", {}),
        ("float32", "sm_100a", {}),
    ],
)
def test_the_select_kernel_takes_the_rest(plan, variant, arch, keywords):
    launch = plan(variant, arch, 4096, **keywords)
    assert launch.option.kind == "select"
    assert "launch_select" in launch.launcher.source
