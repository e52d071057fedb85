"""A float32 weight beside 16-bit tokens: every bit of it counts, on the tensor cores too."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import oracle
import pytest
import torch
from backends import on, on_gpu
from hypothesis import given
from hypothesis import strategies as st
from problems import HIDDEN, make_problem
from torch.utils._python_dispatch import TorchDispatchMode

import moe_gate
from moe_gate.cuda.router import Call, Forward, schedule, terms
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.ops.router import linear

GATES = ["float32_mixtral", "float32", "float32_deepseek_v3", "float32_biased_257"]
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def mixed(problem, dtype=torch.bfloat16):
    return replace(problem, x=problem.x.to(dtype))


def logits_of(backend, x, weight):
    return backend.route(x, weight, 8, return_logits=True).logits


@pytest.mark.parametrize("variant", GATES)
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 512), (37, 100), (199, 1096), (1031, 520)])
@pytest.mark.parametrize("integers", [False, True], ids=["floats", "ties"])
def test_the_rule(backend, variant, tokens, hidden, integers):
    problem = mixed(backend.problem(variant, tokens, hidden=hidden, integers=integers, masked=tokens > 1))
    oracle.check(backend.run(problem, return_logits=True, stats=True), problem)


@halves
@given(seed=st.integers(0, 2**31))
def test_a_token_of_one_element_reads_back_any_weight(backend, dtype, seed):
    """Random bits cover every exponent, subnormals and the largest included."""
    bits = torch.randint(-(2**31), 2**31, (128, HIDDEN), generator=torch.Generator().manual_seed(seed))
    weight = bits.int().view(torch.float32).nan_to_num(1.0, 1.0, 1.0).to(backend.device)
    weight[::2] = weight[::2].where(weight[::2].abs() > 2.0**-100, 0)  # Experts that lose no bit to their terms.
    columns = torch.arange(seed % 13, HIDDEN, 13, device=backend.device)
    x = torch.eye(HIDDEN, dtype=dtype, device=backend.device)[columns]
    assert torch.equal(logits_of(backend, x, weight), weight.T[columns])


@pytest.mark.parametrize(("step", "token"), [(2.0**-23, 1.0), (2.0**-149, 1.0), (2.0**-149, 2.0**120)])
def test_the_last_bit_of_a_weight_counts(backend, step, token):
    weight = torch.zeros(128, HIDDEN, dtype=torch.float64)
    steps = torch.arange(128, dtype=weight.dtype) + (2**23 if step > 2.0**-100 else 0)
    weight[:, 77] = steps * step
    x = torch.full((3, HIDDEN), token, dtype=torch.bfloat16, device=backend.device)
    assert backend.route(x, weight.float().to(x.device), 8).indices.tolist() == [list(range(127, 119, -1))] * 3


@halves
def test_operands_that_are_not_finite(backend, dtype):
    problem = mixed(backend.problem("float32", 37, integers=True), dtype)
    x, weight = problem.x, problem.weight
    weight[:, 5] = torch.arange(128) % 3 - 1.0
    x[3, 5], x[4, 5], x[5, 9] = torch.inf, -torch.inf, torch.nan
    weight[7, 20], weight[8, 21], weight[9, 22] = torch.inf, -torch.inf, torch.nan
    expected = (x.double()[:, None] * weight.double()).sum(-1).float()
    assert expected.isposinf().any() and expected.isneginf().any() and expected.isnan().any()
    torch.testing.assert_close(logits_of(backend, x, weight), expected, rtol=0, atol=0, equal_nan=True)


@on_gpu
def test_a_weight_edited_in_place_is_seen_by_a_graph(backend):
    problem = mixed(backend.problem("float32_deepseek_v3", 199))
    backend.run(problem)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        problem.weight.data.mul_(-1.001)
        routing = backend.run(problem)
    for _ in range(2):
        graph.replay()
        oracle.check(routing, problem)


@on("cutlass")
def test_a_token_has_the_same_bits_in_any_batch(backend):
    problem = mixed(backend.problem("float32_deepseek_v3", 1031))
    whole = backend.run(problem, batch_invariant=True, return_logits=True)
    for rows in slice(1), slice(500, 537), slice(7, 300):
        oracle.check_same_bits(backend.run(problem.rows(rows), batch_invariant=True, return_logits=True), whole, rows)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("variant", GATES)
@pytest.mark.parametrize("tokens", [3, 199])
def test_every_schedule_that_could_be_chosen(variant, tokens):
    device = torch.device("cuda", 0)
    p = mixed(make_problem(device, variant, tokens, hidden=1096))
    call = Call(p.rule, p.x.dtype, torch.float32, 1096, device, False, p.selection_bias is not None, logits=True)
    forward, expected = Forward(call), p.x.double() @ p.weight.double().T
    for option in schedule.candidates(call.problem(tokens), measure_card(device)):
        forward.use(option, p.x.shape)
        logits = forward(p.x, p.weight, None, p.selection_bias, None, None, linear.logits_of)[2]
        torch.testing.assert_close(logits.double(), expected, rtol=0, atol=5e-5, msg=str(option))


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.add((result.dtype, tuple(result.shape)))
        return result


@on("cutlass", "select")
@halves
@pytest.mark.parametrize("variant", ["float32_deepseek_v3", "float32_biased_257"])
@pytest.mark.parametrize("way", ["eager", "watched", "compiled"])
def test_the_weight_gets_a_float32_gradient(backend, dtype, variant, way, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    problem = mixed(backend.problem(variant, 199, masked=True), dtype)
    leaves = problem.x.requires_grad_(), problem.weight.requires_grad_()
    d_logits = torch.randn(199, problem.rule.experts, device="cuda") * problem.mask[:, None]
    route, mode = partial(moe_gate.route, return_logits=True, backend="cutlass", **problem.options), Dtypes()
    if way == "compiled":
        torch.compiler.reset()
        route = torch.compile(route, fullgraph=True, backend="aot_eager")
    with mode if way == "watched" else nullcontext():
        d_x, d_weight = torch.autograd.grad(route(*leaves).logits, leaves, d_logits)
    if way == "watched":
        assert {each for each, shape in mode.seen if shape == problem.x.shape} == {dtype}
        assert torch.float64 not in dict(mode.seen)
    x = problem.x.double().nan_to_num()
    torch.testing.assert_close(d_weight.double(), d_logits.double().T @ x, rtol=0, atol=1e-4)
    expected = d_logits.double() @ problem.weight.double()
    torch.testing.assert_close(d_x.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=3e-4)


@pytest.mark.gpu
@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=40))
def test_the_terms_of_a_gradient_sum_to_it(values):
    matrix = torch.tensor([values], device="cuda")
    total = terms.split(matrix, marked=False).double().sum(1)
    torch.testing.assert_close(total, matrix.double(), rtol=0, atol=2.0**-132)


@on("select")
def test_float16_accumulation_does_not_reach_the_logits(backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    problem = backend.problem("fp16", 199)
    oracle.check(backend.run(problem, return_logits=True), problem)
