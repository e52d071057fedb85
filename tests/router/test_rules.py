"""Whole rules against the float64 oracle."""

from dataclasses import replace

import oracle
import pytest
import torch
from backends import on, on_select
from problems import HIDDEN
from variants import VARIANTS

import moe_gate

EVERYTHING = {"return_logits": True, "stats": True}
# One of each way to choose and weigh, for the tests that need not try every shape.
KINDS = ["mixtral", "olmoe", "deepseek_v3", "kimi_k2", "qwen3_next", "biased_257", "groups_of_20", "softcap", "float32"]


@pytest.mark.parametrize(("tokens", "numbers"), [(1, "random"), (37, "integers"), (199, "integers"), (1031, "random")])
@pytest.mark.parametrize("variant", VARIANTS)
def test_route(backend, variant, tokens, numbers):
    problem = backend.problem(variant, tokens, integers=numbers == "integers", seed=tokens)
    routing = backend.run(problem)
    oracle.check(routing, problem)
    assert routing.indices.dtype == torch.int64
    assert routing.logits is None and routing.counts is None


@pytest.mark.parametrize("variant", VARIANTS)
def test_route_with_every_option(backend, variant):
    renormalize = not VARIANTS[variant].rule.renormalize
    problem = backend.problem(variant, 199, bias=True, masked=True, renormalize=renormalize, scale=-0.7)
    routing = backend.run(problem, index_dtype=torch.int32, **EVERYTHING)
    oracle.check(routing, problem)
    assert routing.indices.dtype == torch.int32
    assert routing.logits is not None and routing.counts is not None


@on_select
@pytest.mark.parametrize("integers", [False, True], ids=["random", "integers"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_select(backend, variant, integers):
    problem = backend.problem(variant, 199, given_logits=True, integers=integers, masked=integers)
    oracle.check(backend.run(problem, **EVERYTHING), problem)


@pytest.mark.parametrize(("tokens", "numbers"), [(1, "integers"), (37, "random"), (1031, "integers")])
@pytest.mark.parametrize("variant", KINDS)
def test_statistics_without_logits(backend, variant, tokens, numbers):
    problem = backend.problem(variant, tokens, integers=numbers == "integers")
    routing = backend.run(problem, stats=True)
    oracle.check(routing, problem)
    assert routing.logits is None
    assert routing.counts.sum() == tokens * problem.rule.top_k


def test_balance_loss_is_one_at_perfect_balance(backend):
    logits = 4 * torch.eye(8, device=backend.device)
    routing = backend.route_logits(logits + logits.roll(1, 1), 2, stats=True)
    assert routing.counts.tolist() == [2] * 8
    assert routing.balance_loss().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("renormalize", "given", "wanted"), [(False, torch.int64, torch.int32), (True, torch.int32, torch.int64)], ids=str
)
@pytest.mark.parametrize("variant", KINDS)
def test_replay(backend, variant, renormalize, given, wanted):
    problem = backend.problem(variant, 199, replay=True, masked=renormalize, renormalize=renormalize)
    problem = replace(problem, indices=problem.indices.to(given))
    routing = backend.run(problem, index_dtype=wanted, **EVERYTHING)
    oracle.check(routing, problem)
    assert routing.indices.dtype == wanted


@pytest.mark.parametrize("variant", ["qwen3", "deepseek_v3", "qwen3_next", "softcap", "fp16"])
def test_round_logits(backend, variant):
    problem = backend.problem(variant, 199, integers=True, round_logits=True)
    # float32 holds these sums exactly, and 16 bits do not.
    fractions = torch.arange(problem.rule.experts, device=backend.device) * 37 % 1024 / 4096
    problem = replace(problem, bias=fractions)
    oracle.check(backend.run(problem, **EVERYTHING), problem)


@on_select
def test_round_logits_leaves_given_logits_alone(backend):
    problem = backend.problem("float32", 37, given_logits=True, round_logits=True)
    assert torch.equal(backend.run(problem, return_logits=True).logits, problem.x)


@pytest.mark.parametrize("tokens", [37, 1031])
@pytest.mark.parametrize("variant", KINDS)
def test_reruns_have_the_same_bits(backend, variant, tokens):
    problem = backend.problem(variant, tokens, masked=True)
    first = backend.run(problem, **EVERYTHING)
    for _ in range(2):
        again = backend.run(problem, **EVERYTHING)
        oracle.check_same_bits(again, first)
        for name in "counts", "shares", "balance", "z":
            assert oracle.same_bits(getattr(again, name), getattr(first, name)), name


@pytest.mark.parametrize("hidden", [1, 8, 100, 2880, 7168])
@pytest.mark.parametrize("variant", ["gpt_oss", "kimi_k2"])
def test_any_hidden_size(backend, variant, hidden):
    problem = backend.problem(variant, 37, hidden=hidden, bias=True)
    oracle.check(backend.run(problem, **EVERYTHING), problem)


@pytest.mark.parametrize("shape", [(), (6, 1), (2, 3, 5)], ids=str)
def test_leading_dimensions(backend, shape):
    flat = backend.problem("deepseek_v3", torch.Size(shape).numel(), masked=True, seed=1)
    routing = backend.run(replace(flat, x=flat.x.view(*shape, HIDDEN), mask=flat.mask.view(shape)), **EVERYTHING)
    per_token = {name: getattr(routing, name) for name in ("weights", "indices", "kept", "logits")}
    assert {value.shape[:-1] for value in per_token.values()} == {shape}
    oracle.check(routing._replace(**{name: t.reshape(-1, t.shape[-1]) for name, t in per_token.items()}), flat)


def test_dense_puts_each_weight_in_its_column(backend):
    routing = backend.route_logits([[0, 2, -1, 1], [5, 0, 5, 0]], 2, index_dtype=torch.int32)
    assert routing.dense().flatten().tolist() == pytest.approx([0, 0.7311, 0, 0.2689, 0.5, 0, 0.5, 0], abs=1e-4)


def _inside(tensor, before, after):
    """The same values, with a margin on each side of every row."""
    margins = [tensor.new_full((*tensor.shape[:-1], width), 99) for width in (before, after)]
    return torch.cat([margins[0], tensor, margins[1]], -1)[..., before : before + tensor.shape[-1]]


LAYOUTS = {
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "sliced": lambda tensor: _inside(tensor, 8, 56),
    "odd_row_stride": lambda tensor: _inside(tensor, 0, 1),
    "misaligned": lambda tensor: _inside(tensor.flatten(), 1, 0).view(tensor.shape),
    "every_other_element": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", [{"bias": True}, {"replay": True, "hidden": 100}, {"given_logits": True}], ids=str)
def test_any_layout_routes_as_a_contiguous_copy(backend, layout, call):
    # On integers, since a GEMM may add in another order for another layout.
    problem = backend.problem("deepseek_v3", 37, integers=True, masked=True, **call)
    tensors = {name: LAYOUTS[layout](value) for name, value in vars(problem).items() if torch.is_tensor(value)}
    routing = backend.run(replace(problem, **tensors), **EVERYTHING)
    oracle.check(routing, problem)
    assert torch.equal(routing.indices, backend.run(problem, **EVERYTHING).indices)


def test_one_token_broadcast_over_a_batch(backend):
    problem = backend.problem("qwen3", 1)
    problem = replace(problem, x=problem.x.expand(37, -1))
    oracle.check(backend.run(problem), problem)


@pytest.mark.parametrize(
    ("variant", "narrowed"),
    [("float32", "x"), ("float32_deepseek_v3", "x"), ("float32", "weight"), ("kimi_k2", "bias+selection_bias")],
)
def test_some_operands_in_bf16(backend, variant, narrowed):
    problem = backend.problem(variant, 199, bias=True)
    problem = replace(problem, **{name: getattr(problem, name).bfloat16() for name in narrowed.split("+")})
    oracle.check(backend.run(problem, **EVERYTHING), problem)


def test_round_logits_follows_x_beside_a_float32_gate(backend):
    problem = backend.problem("float32", 199, round_logits=True)
    problem = replace(problem, x=problem.x.bfloat16())
    oracle.check(backend.run(problem, **EVERYTHING), problem)


def test_autocast_casts_the_operands_but_not_the_logits(backend):
    problem = backend.problem("float32", 199, bias=True)
    with torch.autocast(backend.device.type, torch.bfloat16):
        routing = backend.run(problem, **EVERYTHING)
    cast = {name: getattr(problem, name).bfloat16() for name in ("x", "weight", "bias")}
    oracle.check(routing, replace(problem, **cast))


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_matmul_flags_do_not_round_float32(backend, precision):
    problem = backend.problem("float32", 199)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        routing = backend.run(problem, **EVERYTHING)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision(before)
    oracle.check(routing, problem)


@on("torch")
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_definition_compiles_once_for_any_token_count(backend, batch_invariant):
    torch.compiler.reset()
    route = torch.compile(moe_gate.route, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (37, "default"), (199, "fail_on_recompile"):
        problem = backend.problem("deepseek_v3", tokens, masked=True, replay=batch_invariant, round_logits=True)
        with torch.compiler.set_stance(stance):
            routing = route(problem.x, problem.weight, **problem.options, **EVERYTHING, batch_invariant=batch_invariant)
        oracle.check(routing, problem)


@on("torch")
@pytest.mark.parametrize("variant", ["qwen3", "deepseek_v3", "biased_257", "groups_of_20", "groups_of_96"])
def test_the_oracle_rejects_ties_that_go_to_the_higher_id(backend, variant):
    problem = backend.problem(variant, 37, integers=True, given_logits=True)
    selection_bias = None if problem.selection_bias is None else problem.selection_bias.flip(0)
    mirrored = backend.run(replace(problem, x=problem.x.flip(1), selection_bias=selection_bias))
    with pytest.raises(AssertionError, match=r"passed over|group"):
        oracle.check(mirrored._replace(indices=problem.rule.experts - 1 - mirrored.indices), problem)


@on("torch")
@pytest.mark.parametrize("name", ["weights", "logits", "shares", "balance", "z"])
def test_the_oracle_rejects_one_value_off_by_a_thousandth(backend, name):
    problem = backend.problem("qwen3", 37)
    routing = backend.run(problem, **EVERYTHING)
    values = getattr(routing, name).view(-1)
    values[values.argmax()] *= 1.001
    with pytest.raises(AssertionError, match=f"{name}.*: 1 of"):
        oracle.check(routing, problem)
