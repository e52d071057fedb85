"""The definition's gradients against finite differences, and every backend's against the definition in float64."""

from dataclasses import replace

import oracle
import pytest
import torch
from backends import on, on_select

import moe_gate
from moe_gate import reference
from moe_gate.rule import SCORES

SOURCES = ("weights", "logits", "shares", "balance", "z")
OPERANDS = ("x", "weight", "bias")
KINDS = ["mixtral", "olmoe", "deepseek_v3", "qwen3_next", "sqrt_softplus", "softcap", "fp16", "float32"]

# Kernels round the logits' gradient to the operands' dtype, and a GEMM may round its partial sums as well.
ROUNDING = {torch.bfloat16: 3 * 2.0**-8, torch.float16: 3 * 2.0**-11, torch.float32: 1e-4}
CANCELLATION = 2e-5  # What float32 leaves of terms near 1 that should cancel.


def float64_leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]


def outputs(routing):
    return tuple(getattr(routing, source) for source in SOURCES)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softcap": 2.0, "scale": 2.5, "num_groups": 3, "top_groups": 2, "selection_bias": torch.arange(6) / 20},
        {"batch_invariant": True, "mask": torch.tensor([True, False, True])},
    ],
    ids=["plain", "whole_rule", "invariant_and_masked"],
)
def test_gradcheck(score, renormalize, options):
    def route(x, weight, bias):
        rule = {"score": score, "renormalize": renormalize, **options}
        return outputs(moe_gate.route(x, weight, 3, bias, return_logits=True, stats=True, **rule))

    leaves = float64_leaves((3, 4), (6, 4), (6,))
    assert torch.autograd.gradcheck(route, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(route, leaves, fast_mode=True)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_gradcheck_where_the_score_functions_change_formula(score, renormalize):
    def select(logits):
        rule = {"score": score, "renormalize": renormalize, "indices": torch.tensor([[0, 1, 2]] * 3)}
        return outputs(moe_gate.select(logits, 3, return_logits=True, stats=True, **rule))

    logits = torch.tensor([[0, -0.0, 1, 0], [-40, -41, -39, -40], [-800, -801, -799, 800]], dtype=torch.float64)
    assert torch.autograd.gradcheck(select, logits.requires_grad_())


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_log_scores_are_finite_where_the_scores_underflow(score):
    z = torch.tensor([-500.0, -120, -40, -17, -1, 0, 3, 90], requires_grad=True)
    wide = z.double()
    expected = (wide.sigmoid() if score == "sigmoid" else wide.exp().log1p().sqrt()).log()
    actual = reference.log_scores(z, score)
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), z) for value in (actual, expected)))


def draw_cotangents(problem, sources):
    """Scaled so that each source gives the logits a gradient near 1, which fp16 can hold."""
    tokens, rule = len(problem.x), problem.rule
    generator = torch.Generator().manual_seed(1)
    drawn = {
        "weights": torch.randn(tokens, rule.top_k, generator=generator) / rule.scale,
        "logits": torch.randn(tokens, rule.experts, generator=generator),
        "shares": torch.randn(rule.experts, generator=generator) * tokens,
        "balance": torch.tensor(0.7 * tokens),
        "z": torch.tensor(-0.3 * tokens),
    }
    return {source: drawn[source].to(problem.x.device) for source in sources}


def differentiate(backend, problem, cotangents, operands=OPERANDS, **options):
    """The routing, and the gradients by name. Only the outputs in `cotangents` are asked for."""
    present = [name for name in operands if getattr(problem, name) is not None]
    leaves = {name: getattr(problem, name).detach().requires_grad_() for name in present}
    options |= {"return_logits": "logits" in cotangents, "stats": not {"weights", "logits"}.issuperset(cotangents)}
    routing = backend.run(replace(problem, **leaves), **options)
    results = [getattr(routing, source) for source in cotangents]
    gradients = torch.autograd.grad(results, list(leaves.values()), list(cotangents.values()))
    return routing, dict(zip(leaves, gradients, strict=True))


def exact_logit_gradient(problem, cotangents):
    """The definition in float64, on a problem that has no mask and replays its experts."""
    z = problem.x.double()
    if problem.weight is not None:
        z = z @ problem.weight.double().T + (0 if problem.bias is None else problem.bias.double())
        z = z.to(problem.x.dtype).double() if problem.rule.round_logits else z
    routing = moe_gate.select(z.requires_grad_(), **problem.options, return_logits=True, stats=True, backend="torch")
    total = sum((getattr(routing, source) * cotangent).sum() for source, cotangent in cotangents.items())
    return torch.autograd.grad(total, z)[0]


def check_gradients(backend, problem, sources=SOURCES, **keywords):
    cotangents = draw_cotangents(problem, sources)
    routing, gradients = differentiate(backend, problem, cotangents, **keywords)
    oracle.check(routing, problem)
    assert all(gradient.dtype == getattr(problem, name).dtype for name, gradient in gradients.items())

    # What is expected comes from the real tokens alone. Replay keeps near ties out of the comparison.
    real = slice(None) if problem.mask is None else problem.mask
    if "x" in gradients:
        assert problem.mask is None or not gradients["x"][~problem.mask].any()
        gradients["x"] = gradients["x"][real]
    problem = replace(replace(problem, indices=routing.indices).rows(real), mask=None)
    dz = exact_logit_gradient(problem, {name: c[real] if name in SOURCES[:2] else c for name, c in cotangents.items()})

    rounding = ROUNDING[problem.x.dtype]
    slack = rounding * dz.abs() + CANCELLATION
    if problem.weight is None:
        expected = {"x": (dz, slack)}
    else:
        # Rounding errors are independent, so a GEMM adds their squares.
        x, weight = problem.x.double(), problem.weight.double()
        expected = {
            "x": (dz @ weight, (slack.square() @ weight.square()).sqrt()),
            "weight": (dz.T @ x, (slack.square().T @ x.square()).sqrt()),
            "bias": (dz.sum(0)[:, None], slack.sum(0)[:, None]),
        }
    for name, gradient in gradients.items():
        value, spread = expected[name]
        error = (gradient.double().reshape(value.shape) - value).norm(dim=1)
        wrong = ~(error <= spread.norm(dim=1) + rounding * value.norm(dim=1))
        assert wrong.nonzero().flatten().tolist() == [], f"these rows of {name}'s gradient are wrong"


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("variant", KINDS)
def test_gradient_from_each_output_alone(backend, variant, source):
    check_gradients(backend, backend.problem(variant, 37, bias=True), [source])


@pytest.mark.parametrize("variant", [*KINDS, "1_of_1", "3_of_3", "biased_257", "groups_of_20", "32_of_1024"])
def test_gradient_from_all_outputs_with_masked_nan_rows(backend, variant):
    check_gradients(backend, backend.problem(variant, 199, bias=True, masked=True))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("variant", ["qwen3", "kimi_k2", "sqrt_softplus", "softcap"])
def test_gradient_under_replay(backend, variant, renormalize):
    problem = backend.problem(variant, 37, hidden=100, replay=True, masked=True, renormalize=renormalize)
    check_gradients(backend, problem, ["weights"], index_dtype=torch.int32)


@on_select
@pytest.mark.parametrize("sources", [["weights"], SOURCES], ids=["weights", "all"])
@pytest.mark.parametrize("variant", [*KINDS, "8_of_4096"])
def test_gradient_of_given_logits(backend, variant, sources):
    check_gradients(backend, backend.problem(variant, 37, given_logits=True, masked=True), sources)


def test_four_real_tokens_among_twelve_nan_rows(backend):
    problem = backend.problem("qwen3", 16, bias=True)
    mask = torch.arange(16, device=backend.device) % 4 == 1
    check_gradients(backend, replace(problem, x=problem.x.masked_fill(~mask[:, None], torch.nan), mask=mask))


@pytest.mark.parametrize("operand", OPERANDS)
def test_gradient_with_the_other_operands_frozen(backend, operand):
    check_gradients(backend, backend.problem("gpt_oss", 37, bias=True), ["weights"], operands=[operand])


def test_gradient_of_a_float32_gate_beside_bf16_tokens(backend):
    problem = backend.problem("float32_deepseek_v3", 37, bias=True)
    check_gradients(backend, replace(problem, x=problem.x.bfloat16()))


@pytest.mark.parametrize("variant", ["deepseek_v3", "float32"])
def test_batch_invariance_has_the_ordinary_gradient(backend, variant):
    check_gradients(backend, backend.problem(variant, 37, bias=True, masked=True), batch_invariant=True)


def test_gradient_passes_straight_through_round_logits(backend):
    problem = backend.problem("softcap", 37, integers=True, round_logits=True)
    check_gradients(backend, replace(problem, bias=torch.arange(48, device=backend.device) / 4096))


@on("torch", "torch-cuda")
def test_the_definition_does_not_round_that_gradient(backend):
    problem = backend.problem("mixtral", 1, bias=True, round_logits=True)
    cotangents = draw_cotangents(problem, ["logits"])
    _, gradients = differentiate(backend, problem, cotangents)
    assert torch.equal(gradients["bias"], cotangents["logits"][0])


def test_broadcast_cotangents_and_leading_dimensions(backend):
    problem = backend.problem("olmoe", 6)
    x, weight = problem.x.view(2, 3, -1).requires_grad_(), problem.weight.requires_grad_()
    routing = backend.run(replace(problem, x=x), return_logits=True)
    # The gradient of a sum is one value with strides of zero.
    broadcast = torch.autograd.grad(routing.weights.sum() + routing.logits.sum(), [x, weight])
    ones = {name: backend.tensor([[1] * width] * 6) for name, width in (("weights", 8), ("logits", 64))}
    _, gradients = differentiate(backend, problem, ones)
    assert oracle.same_bits(broadcast[0], gradients["x"].view(2, 3, -1))
    assert oracle.same_bits(broadcast[1], gradients["weight"])


def test_no_gradient_reaches_the_selection_bias(backend):
    problem = backend.problem("deepseek_v3", 37)
    problem.weight.requires_grad_()
    problem.selection_bias.requires_grad_()
    sum(output.sum() for output in outputs(backend.run(problem, return_logits=True, stats=True))).backward()
    assert problem.weight.grad.any()
    assert problem.selection_bias.grad is None


@pytest.mark.parametrize("tokens", [0, 5], ids=["empty", "only_padding"])
def test_no_real_tokens_give_zero_gradients(backend, tokens):
    problem = backend.problem("qwen3", tokens, bias=True)
    if tokens:
        problem = replace(problem, x=problem.x * torch.nan, mask=backend.tensor([False] * tokens, torch.bool))
    _, gradients = differentiate(backend, problem, draw_cotangents(problem, SOURCES))
    for name in OPERANDS:
        assert torch.equal(gradients[name], torch.zeros_like(getattr(problem, name)))


@pytest.mark.parametrize("variant", ["qwen3", "deepseek_v3", "qwen3_next"])
def test_reruns_have_the_same_gradients(backend, variant):
    problem = backend.problem(variant, 1031, bias=True, masked=True)
    cotangents = draw_cotangents(problem, SOURCES)
    (_, first), (_, second) = (differentiate(backend, problem, cotangents) for _ in range(2))
    for name in OPERANDS:
        assert oracle.same_bits(first[name], second[name]), name
