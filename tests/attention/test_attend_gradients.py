"""The gradients of `attend`, against those of float64."""

import contextlib

import pytest
import torch
from attention_cases import HEAD_DIMS, Way, on
from hypothesis import given
from hypothesis import strategies as st

from moe_gate.cuda.attention.schedule import deterministic_algorithms as deterministic

GPU = Way("cutlass")
both, on_kernel = on("torch", "cutlass"), on("cutlass")
MASKS = [{}, {"causal": True}, {"window": 50}, {"window": 300}]
every_tiling = pytest.mark.parametrize("head_dim", HEAD_DIMS, ids=str)


def gradients(operands, **options):
    leaves = [operand.detach().requires_grad_() for operand in operands]
    out = GPU.attend(*leaves, **options)
    return torch.autograd.grad(out, leaves, out.detach().cos())


@both
@pytest.mark.parametrize("mask", MASKS[:3], ids=str)
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(256, 256, 128), (199, 150, 40), (37, 199, (20, 9))])
def test_gradients(way, mask, queries, keys, head_dim):
    way.check_gradients(*way.operands(2, queries, keys, head_dim=head_dim), **mask)


@on_kernel
@every_tiling
@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_more_tiles_than_sms(way, head_dim, mask, dtype):
    way.check_gradients(*way.operands(12, 599, 701, 12, 3, head_dim, dtype), with_lse=True, **mask)


@on_kernel
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "key_heads", "head_dim"),
    [(1, 1, 1, 1, 1, 8), (2, 1, 3000, 16, 2, 128), (70, 37, 199, 21, 3, 80), (2, 999, 3, 71, 1, (136, 200))],
)
def test_awkward_shapes(way, batch, queries, keys, heads, key_heads, head_dim):
    way.check_gradients(*way.operands(batch, queries, keys, heads, key_heads, head_dim), causal=True, scale=0.2)


@both
@given(
    lengths=st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 5, 63, 64, 129, 260])] * 3), min_size=1, max_size=5),
    mask=st.sampled_from([*MASKS[:3], {"window": 1}, {"window": 129}]),
    head_dim=st.sampled_from([16, 72, (136, 8), (8, 136)]),
    margin=st.sampled_from([0, 3]),
    extras=st.sets(st.sampled_from(["seqused_k", "sinks", "with_lse", "deterministic"])),
)
def test_packed_sequences_ignore_every_row_that_is_not_theirs(way, lengths, mask, head_dim, margin, extras):
    queries, keys, used = zip(*lengths, strict=True)
    q, k, v = way.operands(None, sum(queries) + 2 * margin, sum(keys) + 2 * margin, 2, 1, head_dim)
    options = way.packing(queries, keys, margin) | mask | {"with_lse": "with_lse" in extras}
    for operand in q, k, v:
        operand[:margin] = operand[len(operand) - margin :] = torch.nan
    if "seqused_k" in extras:
        options["seqused_k"] = way.ints(used)
        for first, rows, count in zip(options["cu_seqlens_k"].tolist(), keys, used, strict=False):
            k[first + count : first + rows] = v[first + count : first + rows] = torch.nan
    with deterministic() if "deterministic" in extras else contextlib.nullcontext():
        way.check_gradients(q, k, v, sinks=way.sinks(2) if "sinks" in extras else None, **options)


@on_kernel
@every_tiling
def test_a_sequence_of_nan_leaves_its_neighbours_their_bits(way, head_dim):
    operands, packing = way.operands(None, 400, 400, head_dim=head_dim), way.packing([150, 37, 213], [150, 37, 213])
    with deterministic():
        expected = gradients(operands, causal=True, **packing)
        for operand, gradient in zip(operands, expected, strict=True):
            operand[150:187] = gradient[150:187] = torch.nan
        torch.testing.assert_close(
            gradients(operands, causal=True, **packing), expected, atol=0, rtol=0, equal_nan=True
        )


@on_kernel
@every_tiling
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": 700}], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_deterministic_algorithms_give_the_same_bits(way, head_dim, mask, packed):
    operands = way.operands(None if packed else 2, 2999, 3100, 8, 2, head_dim)
    options = mask | (way.packing([1500, 0, 99, 1400], [1000, 9, 91, 2000]) if packed else {})
    with deterministic():
        first, *later = (gradients(operands, **options) for _ in range(4))
    assert all(all(map(torch.equal, first, each)) for each in later)
    torch.testing.assert_close(first, gradients(operands, **options), atol=1e-3, rtol=2**-7)


@on_kernel
@pytest.mark.parametrize(
    ("rows", "bounds"), [(999, [0, 900, 100, 5000, -7, 600]), (32768, [0, *[128] * 31, 32768, 128])]
)
def test_bounds_that_fall_cannot_hang(way, rows, bounds):
    bounds = way.ints(bounds)
    with deterministic():
        d_q, _, _ = gradients(way.operands(None, rows, rows), causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    assert d_q.cpu().shape == (rows, 4, 64)


@on_kernel
def test_a_graph_replays_with_new_lengths(way):
    operands, packing = way.operands(None, 3000, 3000, 16, 16), way.packing([3000, 0], [3000, 0])
    graph = torch.cuda.CUDAGraph()
    with deterministic():
        gradients(operands, causal=True, **packing)
        with torch.cuda.graph(graph):
            replayed = gradients(operands, causal=True, **packing)
        for cut in 1000, 37:
            packing["cu_seqlens_q"][1] = packing["cu_seqlens_k"][1] = cut
            graph.replay()
            assert all(map(torch.equal, replayed, gradients(operands, causal=True, **packing)))


@both
def test_sinks_learn_from_the_log_sum_exp_without_any_key(way):
    sinks = way.sinks(4).bfloat16().requires_grad_()
    _, lse = way.attend(*way.operands(2, 3, 0), sinks=sinks, return_lse=True)
    assert torch.autograd.grad(lse.sum(), sinks)[0].tolist() == [6] * 4
