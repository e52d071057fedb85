"""`moe-gate check`. On the CPU the definition in 16 and 32 bits stands in for the kernels, and is made to go wrong."""

import os
import time
from functools import partial

import pytest
import torch

from moe_gate import PRESETS, Preset, Rule, check, cli, cuda, jit, ops
from moe_gate.check import inputs, router
from moe_gate.check.case import Case, Gap, close, judge
from moe_gate.cuda.router import forward
from moe_gate.cuda.router.options import Split
from moe_gate.ops.router import plan
from moe_gate.reference import experts as reference

CPU = check.Target(torch.device("cpu"), torch.bfloat16, "torch")
SMALL = Preset(64, Rule(16, 4), bias=True)
GROUPED = Preset(72, Rule(24, 3, "sigmoid", scale=2.5, num_groups=4, top_groups=2), selection_bias=True)
ODD = Preset(100, Rule(12, 1, "sqrt_softplus", renormalize=False, softcap=5.0, round_logits=True), True, True)
GEMMS = [f"{name} GEMM" for name in ("grouped", "fp8", "mxfp4", "int4")]
BOTH_GRADIENTS = "the gradient of the rows, the gradient of the weights"
LAYER_GRADIENTS = ", ".join(
    f"the gradient of {each}" for each in ("x", "the routing's weights", "up_proj", "down_proj")
)
QKV = ", ".join(f"the gradient of {each}" for each in "qkv")
BIASED_LAYER_GRADIENTS = f"{LAYER_GRADIENTS}, the gradient of up_bias, the gradient of down_bias"


def case_of(kernel, name):
    (case,) = (
        each for each in check.cases({"g": SMALL}, CPU.dtype, "sm_90a") if (each.kernel, each.name) == (kernel, name)
    )
    return case


@pytest.mark.parametrize(
    ("gate", "dtype", "arch"),
    [(SMALL, torch.bfloat16, "sm_90a"), (GROUPED, torch.float32, "sm_80"), (ODD, torch.float16, "sm_80")],
)
def test_right_results_pass(gate, dtype, arch):
    for case in check.cases({"g": gate}, dtype, arch):
        if case.kernel == "persistent" or case.name.startswith(("heads of 1", "heads of 2")):
            continue  # Slow, and on the CPU the same as another row.
        outcome = judge(case, CPU._replace(dtype=dtype))
        assert outcome.verdict == ("not used" if isinstance(case.compare, str) else "ok"), (case[:2], outcome)


def test_a_bias_gradient_of_many_rows_passes_in_float16():
    case = case_of("grouped GEMM", "gpt-oss with biases, 1,031 tokens")
    assert judge(case, CPU._replace(dtype=torch.float16)).verdict == "ok"


def nudged(values):
    """Its last row is a tenth too large."""
    factor = torch.ones_like(values)
    factor[-1 if values.ndim else ()] = 1.1
    return values * factor


def wrong_gradient(values):
    return values.detach() + 1.1 * (values - values.detach())


def swapped(ids):
    return torch.cat([ids[:-1], ids[-1:].flip(-1)])


def field(name, change):
    return lambda result: result._replace(**{name: change(getattr(result, name))})


def item(index, change):
    return lambda result: tuple(change(each) if at == index else each for at, each in enumerate(result))


@pytest.mark.parametrize(
    ("kernel", "name", "verb", "fault", "named"),
    [
        ("decode", "g: ties", "route", field("indices", swapped), "ids"),
        ("decode", "g: ties", "route", field("weights", lambda weights: weights * torch.nan), "weights"),
        ("persistent", "g: ties", "route", field("weights", nudged), "weights"),
        ("split", "g: mask, logits, losses", "route", field("logits", torch.Tensor.bfloat16), "logits"),
        ("select", "g: ties", "select", field("indices", lambda ids: ids[:-1]), "ids"),
        ("statistics", "g: mask", "select", field("counts", lambda counts: counts + 1), "counts"),
        ("statistics", "g: mask", "select", field("z", nudged), "z-loss"),
        ("backward", "g: weights", "select", field("weights", wrong_gradient), "the logits' gradient"),
        ("backward", "g: weights, losses", "select", field("balance", wrong_gradient), "the logits' gradient"),
        ("backward", "g: weights, losses", "select", field("z", wrong_gradient), "the logits' gradient"),
        ("backward", "g: through the GEMM", "route", field("weights", wrong_gradient), "x's gradient"),
        ("dispatch", "sort by one CTA", "dispatch", item(1, field("positions", swapped)), "positions"),
        ("dispatch", "sort by many CTAs", "dispatch", item(0, lambda rows: rows.roll(1, 0)), "rows"),
        ("dispatch", "backward", "dispatch", item(0, wrong_gradient), "x's gradient"),
        ("combine", "forward", "combine", nudged, "sums"),
        ("combine", "backward", "combine", wrong_gradient, "the rows' gradient, the weights' gradient"),
        ("SwiGLU", "forward", "swiglu", lambda hidden: hidden + 1e-6, "activation"),
        ("SwiGLU", "backward", "swiglu", wrong_gradient, "gradient"),
        ("few rows", "products and gradients", "project", nudged, "result, " + BOTH_GRADIENTS),
        ("few rows", "transposed weights", "project", wrong_gradient, BOTH_GRADIENTS),
        ("grouped GEMM", "SwiGLU, 7 tokens", "apply_experts", wrong_gradient, LAYER_GRADIENTS),
        ("int4 GEMM", "many sorted rows", "project", nudged, "result, the gradient of the rows"),
        ("grouped GEMM", "few sorted rows", "project", wrong_gradient, BOTH_GRADIENTS),
        ("grouped GEMM", "SwiGLU, 199 tokens", "apply_experts", lambda y: y + (nudged(y) - y).detach(), "result"),
        ("grouped GEMM", "gpt-oss with biases, 7 tokens", "apply_experts", wrong_gradient, BIASED_LAYER_GRADIENTS),
        ("heads", "rotary, forward and backward", "rows_to_queries", wrong_gradient, "the gradient of x"),
        ("attention", "heads of 64: packed", "attend", item(0, nudged), "result"),
        ("attention", "heads of 128: split keys", "attend", item(1, nudged), "log-sum-exp"),
        ("attention", "heads of 64: blocks of 128", "attend", item(0, wrong_gradient), QKV),
        ("attention", "heads of 192 and 128: packed gradients, deterministic", "attend", item(0, wrong_gradient), QKV),
    ],
)
def test_a_wrong_result_is_reported(monkeypatch, kernel, name, verb, fault, named):
    owners = {"swiglu": reference, "project": check.experts, "rows_to_queries": ops.attention.heads}
    module = (owners | {"apply_experts": check.experts}).get(verb, ops)
    right = getattr(module, verb)

    def faulty(first, *rest, **options):
        result = right(first, *rest, **options)
        return result if (result if verb == "project" else first).dtype == torch.float64 else fault(result)

    monkeypatch.setattr(module, verb, faulty)
    assert judge(case_of(kernel, name), CPU)[:2] == ("DIFFERS", named)


@pytest.mark.parametrize(
    ("fault", "named"), [(lambda counts: counts.roll(2, 1), "bins"), (lambda counts: counts + (counts > 9), "tokens")]
)
def test_a_wrong_histogram_is_reported(monkeypatch, fault, named):
    def faulty(x, *rest, **options):
        counts = right(x, *rest, **options)
        return counts if x.dtype == torch.float64 else fault(counts)

    right = router.histogram_of
    monkeypatch.setattr(router, "histogram_of", faulty)
    cases = {each[:2]: each for each in router.cases("g", ODD, CPU.dtype, "sm_90a", None)}
    outcome = judge(cases["quantile histogram", "g: split"], CPU)
    assert outcome.verdict == "DIFFERS" and named in outcome.detail


@pytest.mark.parametrize("gate", [SMALL, GROUPED], ids=["plain", "grouped"])
def test_the_higher_id_winning_ties_is_reported(monkeypatch, gate):
    def backwards(x, weight, bias, selection_bias, **options):
        bias, selection_bias = (None if each is None else each.flip(0) for each in (bias, selection_bias))
        routing = route(x, weight.flip(0), bias=bias, selection_bias=selection_bias, **options)
        return routing._replace(indices=len(weight) - 1 - routing.indices)

    route = ops.route
    monkeypatch.setattr(ops, "route", backwards)
    compare = partial(router.compare_route, gate=gate, kind="decode", tokens=37, extras=False)
    assert judge(Case("decode", "ties", compare), CPU)[:2] == ("DIFFERS", "ids")


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3"])
def test_the_inputs_are_exact_in_float32_and_varied(name, integers):
    drawn = inputs.draw(CPU, PRESETS[name], 199, integers=integers)
    logits = torch.nn.functional.linear(drawn.x.float(), drawn.weight.float()) + (
        0 if drawn.bias is None else drawn.bias
    )
    assert torch.equal(logits.double(), drawn.logits)
    assert len(drawn.logits.unique(dim=0)) > 150


def test_an_error_in_a_small_row_is_not_hidden_by_a_large_one():
    expected = torch.tensor([[1e6, 1.0], [1e-3, -torch.inf]], dtype=torch.float64)
    assert close("", expected * torch.tensor([[1], [1.5]]), expected, 0.1).error == pytest.approx(0.5)


def test_a_kernel_that_did_not_run_gets_no_credit(monkeypatch):
    """The launcher is real up to its launch, and its schedule is one that was not asked for."""

    def launch(self, x, weight, bias, *_):
        self.launches[x.shape, False] = forward._Launch(None, Split(16, 64, 1, 4, 5, True), 0, 0, 0, ())
        return *ops.route(x, weight, 4, bias, backend="torch")[:2], *[None] * 7

    monkeypatch.setattr(forward, "device_arch", lambda _: "sm_90a")
    monkeypatch.setattr(forward.Forward, "__call__", launch)
    monkeypatch.setattr(plan, "_obstacle", lambda *_: "")
    kernels = CPU._replace(backend="cutlass")
    try:
        assert judge(case_of("split", "g: ties"), kernels).verdict == "ok"
        assert judge(case_of("decode", "g: ties"), kernels)[:2] == ("not used", "this shape takes the split kernel")
    finally:
        plan.cached_plan.cache_clear()
        forward.forward_for.cache_clear()


def test_each_row_of_the_experts_calls_the_kernel_that_it_names(monkeypatch):
    def refuse(name, *_):
        raise check.case.NotUsedError(name)

    for operator in "grouped_linear", "few_rows_linear":
        monkeypatch.setattr(ops.experts.operators, operator, partial(refuse, operator))
    monkeypatch.setattr(ops.experts.verbs, "choose", lambda backend, *_: refuse(backend))
    kernels = dict.fromkeys(GEMMS, ("grouped_linear", "cutlass"))
    kernels["few rows"] = ("few_rows_linear",)
    cases = [case for case in check.experts.cases(CPU.dtype, "sm_90a") if case.kernel in kernels]
    called = {(case.kernel, judge(case, CPU._replace(backend="cutlass")).detail) for case in cases}
    assert called == {(kernel, name) for kernel, names in kernels.items() for name in names}


@pytest.mark.parametrize(
    ("arch", "unused"),
    [
        ("sm_90a", {}),
        (
            "compute_80",
            dict.fromkeys(["decode", "split", "persistent", *GEMMS, "attention", "block router"], "compute_80 has no"),
        ),
        (
            "sm_103",
            dict.fromkeys(["decode", "split", *GEMMS, "attention", "block router"], "sm_103")
            | {"persistent": "MOE_GATE_ARCH=sm_103a"},
        ),
    ],
)
def test_a_kernel_that_the_card_does_not_get_says_why(arch, unused):
    cases = check.cases({"qwen3": PRESETS["qwen3"]}, torch.bfloat16, arch)
    reasons = {case.kernel: case.compare for case in cases if isinstance(case.compare, str)}
    assert reasons.keys() == unused.keys()
    assert all(unused[kernel] in reasons[kernel] for kernel in unused)
    assert {each.arch for each in check.builds(cases)} == {arch}


def agrees(target):
    return [Gap("ids", 0, 0), Gap("weights", 2e-7, 1e-4)]


def differs(target):
    return [Gap("ids", 3, 0), Gap("weights", 2e-7, 1e-4)]


def raises(target):
    raise RuntimeError("an illegal instruction\nand much advice")


def dies(target):
    os._exit(7)


def hangs(target):
    time.sleep(600)


def test_a_crash_or_a_hang_costs_only_its_own_row():
    outcomes = check.run([Case("", "", compare) for compare in (dies, hangs, agrees)], CPU, {}, seconds=5)
    assert [outcome[:2] for outcome in outcomes] == [
        ("FAILS", "its process died with status 7"),
        ("FAILS", "no answer in 5 s"),
        ("ok", ""),
    ]


@pytest.fixture
def pretend_card(monkeypatch):
    """Runs the command on given cases, on the CPU."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(cli.check, "find_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    monkeypatch.setattr(cuda, "device_arch", lambda _: "sm_100")
    run = check.run
    monkeypatch.setattr(check, "run", lambda cases, _, unbuilt: run(cases, CPU, unbuilt))

    def command(*cases):
        monkeypatch.setattr(check, "cases", lambda *_: list(cases))
        return cli.main(["check"])

    return command


def test_the_table_has_every_row_and_the_status_tells(pretend_card, monkeypatch, capsys):
    def build(builds, on_done=None):
        if broken in builds:
            raise jit.BuildError("Compiling it failed:\nerror: much\nFull log: here.log")

    sound, broken = jit.Build("sound", "", "sm_100"), jit.Build("broken", "#error", "sm_100")
    monkeypatch.setattr(jit, "build", build)
    status = pretend_card(
        Case("a", "one", differs),
        Case("b", "two", raises),
        Case("c", "three", agrees, (sound, broken)),
        Case("d", "four", "it is for another card"),
        Case("e", "five", agrees, (sound,)),
    )
    output, errors = capsys.readouterr()
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 1
    assert [line for line in lines if line[1:2] == " " and line[0] in "bcde"] == [
        "b two FAILS: RuntimeError: an illegal instruction",
        "c three FAILS: BuildError: Compiling it failed: Full log: here.log",
        "d four not used: it is for another card",
        "e five 2.0e-07 1.0e-04 ok",
    ]
    assert "a one 3 rows 0 DIFFERS: ids" in lines
    assert "did not pass: a, b, c" in errors


def test_on_blackwell_it_says_how_to_verify_the_opt_in(pretend_card, capsys):
    assert pretend_card(Case("persistent", "qwen3", "it is an opt-in")) == 0
    assert "`MOE_GATE_ARCH=sm_100a moe-gate check`" in capsys.readouterr().out


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["check"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


def test_build_can_include_what_it_runs(monkeypatch):
    asked = []
    monkeypatch.setattr(jit, "build", lambda builds, on_done: asked.extend(builds) or list(map(id, builds)))
    assert cli.main(["build", "--check", "--arch", "sm_90a"]) == 0
    assert set(asked) == set(check.builds(check.cases({"": PRESETS["qwen3"]}, torch.bfloat16, "sm_90a")))


@pytest.mark.gpu
@pytest.mark.hopper
def test_each_histogram_passes_on_this_card():
    cases = router.cases("kimi-k2", PRESETS["kimi-k2"], torch.bfloat16, "sm_90a", None)
    card = check.Target(torch.device("cuda", 0), torch.bfloat16)
    outcomes = {case.name: judge(case, card) for case in cases if case.kernel == "quantile histogram"}
    assert {outcome.verdict for outcome in outcomes.values()} == {"ok"}, outcomes


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--preset deepseek-v3"])
def test_this_card_passes(flags, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "200")
    status, output = cli.main(["check", *flags.split()]), capsys.readouterr().out
    assert status == 0, output
    if cuda.device_arch(torch.device("cuda", 0)) == "sm_90a":
        assert "0 not used" in output, output
