"""With `batch_invariant=True`, a token gets the same bits alone, at any position and in any crowd."""

from dataclasses import replace
from fractions import Fraction
from functools import partial
from math import inf, nan

import oracle
import pytest
import torch
from backends import NAMES, on, on_select

import moe_gate
from moe_gate import reference

OPTIONS = {"batch_invariant": True, "return_logits": True}

# A forced schedule stays the same at every size. Left to choose, the kernels could change it with the batch.
on_all = on(*NAMES, "cutlass")
on_definition = on("torch", "torch-cuda")


def check_every_batch_agrees(backend, variant, **keywords):
    tokens, hidden = (65_536, 2048) if backend.device.type == "cuda" else (300, 256)
    problem = backend.problem(variant, tokens, hidden=hidden, **keywords)
    crowd = backend.run(problem, **OPTIONS)
    batches = [slice(0, 1), slice(131, 132), slice(-1, None), slice(5, 42), slice(-199, None)]
    batches += [slice(3, 3 + size) for size in (1031, 4099, 16_411) if size < tokens]
    shuffled = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[:257].to(backend.device)
    for rows in [*batches, shuffled]:
        routing = backend.run(problem.rows(rows), **OPTIONS)
        oracle.check_same_bits(routing, crowd, rows)
    oracle.check(routing, problem.rows(shuffled))


@on_all
@pytest.mark.parametrize(
    "variant",
    ["mixtral", "olmoe", "deepseek_v3", "qwen3_next", "sqrt_softplus", "softcap", "biased_257", "fp16", "float32"],
)
def test_route(backend, variant):
    check_every_batch_agrees(backend, variant, bias=True)


@on_all
def test_masked_tokens_change_nothing(backend):
    problem = backend.problem("olmoe", 199, masked=True)
    alone = backend.run(replace(problem.rows(problem.mask), mask=None), **OPTIONS)
    oracle.check_same_bits(alone, backend.run(problem, **OPTIONS), problem.mask)


@on_select
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("variant", ["sigmoid", "sqrt_softplus", "softcap", "biased_257", "32_of_1024", "float32"])
def test_select(backend, variant, renormalize):
    check_every_batch_agrees(backend, variant, given_logits=True, renormalize=renormalize)


def wide_ranging(backend, dtype, *shape):
    generator = torch.Generator().manual_seed(shape[0])
    values = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
    return (values[0] * (3 * values[1]).exp()).to(backend.device, dtype)


@on_definition
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_product_does_not_depend_on_the_order_of_its_terms(backend, dtype):
    # Which is what makes it invariant on any BLAS, and not just on this one.
    x, weight = wide_ranging(backend, dtype, 37, 1031), wide_ranging(backend, dtype, 19, 1031)
    forwards = reference.linear(x, weight, None, batch_invariant=True)
    backwards = reference.linear(x.flip(1), weight.flip(1), None, batch_invariant=True)
    assert oracle.same_bits(forwards, backwards)


@on_definition
@pytest.mark.parametrize("magnitude", [1.0, 1e-150, 1e150])
def test_the_product_is_as_accurate_as_float64(backend, magnitude):
    x, weight = wide_ranging(backend, torch.float64, 1, 199) * magnitude, wide_ranging(backend, torch.float64, 2, 199)
    z = reference.linear(x, weight, None, batch_invariant=True)
    for logit, expert in zip(z[0].tolist(), weight.tolist(), strict=True):
        exact = sum(Fraction(a) * Fraction(b) for a, b in zip(x[0].tolist(), expert, strict=True))
        assert abs(logit - exact) <= 2**-52 * x.abs().max().item() * max(map(abs, expert))


@on_definition
def test_the_product_keeps_infinities_and_nans(backend):
    x = backend.tensor([[1, 2], [inf, 1], [inf, -inf], [nan, 0], [0, 0], [3e38, 3e38]])
    weight = backend.tensor([[1, 1], [-1, 1], [0, 1], [1, inf]])
    expected = [[3, 1, 2, inf], [inf, -inf, nan, inf], [nan, -inf, nan, nan], [nan] * 4, [0, 0, 0, nan]]
    expected = backend.tensor([*expected, [inf, 0, 3e38, inf]])
    z = reference.linear(x, weight, None, batch_invariant=True)
    torch.testing.assert_close(z, expected, rtol=0, atol=0, equal_nan=True)


@on("select")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("float32_weight", [False, True])
@pytest.mark.parametrize("hidden", [8, 199, 2056])
def test_16_bit_tokens_reach_no_float64_gemm(backend, dtype, float32_weight, hidden, monkeypatch):
    monkeypatch.setattr(reference, "linear", None)
    problem = backend.problem("float32_biased_257", 199, hidden=hidden)
    problem = replace(
        problem, x=problem.x.to(dtype), weight=problem.weight if float32_weight else problem.weight.to(dtype)
    )
    run = partial(moe_gate.route, weight=problem.weight, backend="cutlass", **problem.options, **OPTIONS)
    crowd = run(problem.x)
    torch.testing.assert_close(crowd.logits.double(), problem.x.double() @ problem.weight.double().T, rtol=0, atol=5e-5)
    for rows in slice(131, 132), slice(5, 42):
        oracle.check_same_bits(run(problem.x[rows]), crowd, rows)
