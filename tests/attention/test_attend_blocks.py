"""`attend` with `blocks`, against float64."""

import contextlib
import itertools

import pytest
import torch
from attention_cases import Way, on
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_gate
from moe_gate.cuda import attention
from moe_gate.cuda.attention.blocks import cuts
from moe_gate.cuda.attention.schedule import deterministic_algorithms as deterministic
from moe_gate.reference.attention import definition as reference

CPU = Way("torch")
both, on_kernel = on("torch", "cutlass"), on("cutlass")
MASKS = [{}, {"causal": True}, {"window": 150}]
every_tiling = pytest.mark.parametrize(("head_dim", "block_size"), [(64, 64), (64, 128), (128, 64), (128, 128)])


def results(way, operands, **options):
    """The result and the three gradients."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    out = way.attend(*leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach().cos())


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@both
@every_tiling
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_matches_float64(way, mask, head_dim, block_size):
    sizes = (1, 99, 233, 2, 2) if way.device == "cpu" else (3, 599, 701, 32, 2)  # many steps and blocks for each SM
    q, k, v = way.operands(*sizes, head_dim=head_dim)
    options = {"blocks": way.blocks(q, k, 5, k.shape[1] // block_size + 1), "block_size": block_size, **mask}
    way.check(q, k, v, **options)
    way.check_gradients(q, k, v, with_lse=True, **options)


@both
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "key_heads", "head_dim", "top_k", "dtype"),
    [
        (1, 1, 1, 1, 8, 1, torch.bfloat16),
        (1, 600, 16, 1, 128, 16, torch.float16),
        (199, 150, 3, 3, 37, 32, torch.bfloat16),
        (150, 300, 14, 2, (80, 24), 9, torch.float16),
        (3, 200, 201, 1, (16, 72), 40, torch.bfloat16),
        (5, 0, 2, 1, 64, 2, torch.bfloat16),
        (0, 5, 2, 1, 64, 2, torch.bfloat16),
    ],
)
def test_awkward_shapes(way, queries, keys, heads, key_heads, head_dim, top_k, dtype):
    q, k, v = way.operands(2, queries, keys, heads, key_heads, head_dim, dtype)
    options = {"blocks": way.blocks(q, k, top_k, keys // 128 + 1), "causal": True, "scale": 0.2}
    way.check(q, k, v, **options)
    way.check_gradients(q, k, v, **options)


@both
@given(
    lengths=st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 5, 63, 64, 129, 260])] * 3), min_size=1, max_size=5),
    mask=st.sampled_from([*MASKS, {"window": 1}]),
    heads=st.sampled_from([(2, 2), (3, 1), (4, 2)]),
    head_dim=st.sampled_from([16, 72]),
    block_size=st.sampled_from([64, 128]),
    top_k=st.sampled_from([1, 3, 11]),
    margin=st.sampled_from([0, 3]),
    extras=st.sets(st.sampled_from(["seqused_k", "sinks", "with_lse", "deterministic"])),
)
def test_packed_sequences_ignore_every_row_that_is_not_theirs(
    way, lengths, mask, heads, head_dim, block_size, top_k, margin, extras
):
    queries, keys, used = zip(*lengths, strict=True)
    q, k, v = way.operands(None, sum(queries) + 2 * margin, sum(keys) + 2 * margin, *heads, head_dim)
    options = way.packing(queries, keys, margin) | mask | {"block_size": block_size}
    options |= {"blocks": way.blocks(q, k, top_k, 3), "sinks": way.sinks(heads[0]) if "sinks" in extras else None}
    for operand in q, k, v:
        operand[:margin] = operand[len(operand) - margin :] = torch.nan
    if "seqused_k" in extras:
        options["seqused_k"] = way.ints(used)
        for first, rows, count in zip(options["cu_seqlens_k"].tolist(), keys, used, strict=False):
            k[first + count : first + rows] = v[first + count : first + rows] = torch.nan
    with deterministic() if "deterministic" in extras else contextlib.nullcontext():
        way.check(q, k, v, **options)
        way.check_gradients(q, k, v, with_lse="with_lse" in extras, **options)


@given(block_size=st.integers(1, 50), scores=st.sampled_from([1, 2000, 2**24]), mask=st.sampled_from(MASKS))
def test_the_reference_takes_blocks_and_tiles_of_any_size(monkeypatch, block_size, scores, mask):
    monkeypatch.setattr(reference, "_SCORES_PER_TILE", scores)
    q, k, v = CPU.operands(1, 23, 41, head_dim=4, dtype=torch.float64)
    options = {"blocks": CPU.blocks(q, k, 2, 41 // block_size + 1), "block_size": block_size, **mask}
    CPU.check(q, k, v, **options)
    CPU.check_gradients(q, k, v, with_lse=True, **options)


@both
def test_repeated_ids_count_once_and_those_of_no_block_are_ignored(way):
    operands, ids = way.operands(2, 199, 333), way.ints([2, 0]).expand(2, 199, 2, 2)
    odd = torch.tensor([2, -1, 2, 3, 2**32 + 1, 0, -(2**40), 2**31 - 1, 2**25 + 1, 0], device=way.device)
    for_odd, expected = (results(way, operands, blocks=each) for each in (odd.expand(2, 199, 2, -1), ids))
    torch.testing.assert_close(for_odd, expected, atol=1e-3, rtol=2**-7)
    out, lse = way.attend(*operands, blocks=ids - 3, return_lse=True)
    assert not out.any() and (lse == -torch.inf).all()


@both
@pytest.mark.parametrize("queries", [1, 300])
def test_blocks_that_no_query_chose_are_never_read(way, queries):
    q, k, v = way.operands(2, queries, 1000)
    blocks = way.blocks(q, k, 3, 3) * 2
    with deterministic():
        expected = results(way, (q, k, v), blocks=blocks)
        for operand in k, v:
            operand[:, torch.arange(1000) // 128 % 2 == 1] = torch.nan
        assert_same_bits(results(way, (q, k, v), blocks=blocks), expected)


@both
def test_a_million_keys(way):
    """The last blocks give what they would if they were the only keys."""
    q, k, v = way.operands(1, 700, 1000, 2, 1, 8)
    blocks, skipped = way.blocks(q, k, 4, 15).clamp(min=0), 2**20
    long_k, long_v = (torch.nn.functional.pad(each, (0, 0, 0, 0, skipped, 0), value=torch.nan) for each in (k, v))
    out, d_q, *others = results(way, (q, long_k, long_v), blocks=blocks + skipped // 64, block_size=64, causal=True)
    expected = results(way, (q, k, v), blocks=blocks, block_size=64, causal=True)
    torch.testing.assert_close((out, d_q, *(each[:, skipped:] for each in others)), expected, atol=1e-3, rtol=2**-7)
    assert not any(each[:, :skipped].any() for each in others)


@on_kernel
@every_tiling
def test_chunks_and_sections_of_strided_operands_repeat_their_bits(way, head_dim, block_size, monkeypatch):
    """Every query chooses the first block, so many CTAs add to its gradients."""
    monkeypatch.setattr(cuts, "LEAST_SCRATCH", 0)
    q, k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in way.operands(2, 999, 999, 6, 2, head_dim))
    options = {"blocks": way.blocks(q, k, 8, 999 // block_size), "block_size": block_size, "causal": True}
    options["blocks"][..., 3] = 0
    with deterministic():
        way.check(q, k, v, **options)
        way.check_gradients(q, k, v, **options)
        first = results(way, (q, k, v), **options)
        for _ in range(3):
            assert_same_bits(results(way, (q, k, v), **options), first)


@on_kernel
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("least_scratch", [0, 2**21, 2**23])
def test_chunks_of_several_planes(way, is_packed, least_scratch, monkeypatch):
    """The last chunk has fewer planes than the others, and the keys' and values' sums differ in width."""
    monkeypatch.setattr(cuts, "LEAST_SCRATCH", least_scratch)
    q, k, v = way.operands(None if is_packed else 5, 150, 700, 14, 7, (40, 64))
    options = {"blocks": way.blocks(q, k, 3, 8), "block_size": 64, "causal": True}
    options |= way.packing([49, 0, 100], [200, 50, 440]) if is_packed else {}
    way.check(q, k, v, **options)
    way.check_gradients(q, k, v, **options)


@on_kernel
@pytest.mark.parametrize(
    ("keys", "heads", "key_heads", "head_dim", "top_k"),
    [
        (4096, 64, 4, 128, 16),
        (4096, 16, 8, 128, 32),
        (4096, 16, 16, 128, 8),
        (4096, 16, 16, 64, 32),
        (2**15, 16, 16, 64, 4),
    ],
)
def test_scratch_memory_is_within_three_times_the_queries(way, keys, heads, key_heads, head_dim, top_k):
    def scratch(call):
        torch.cuda.reset_peak_memory_stats()
        kept, stats = call(), torch.cuda.memory_stats()
        return kept, stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]

    q, k, _ = leaves = [each.requires_grad_() for each in way.operands(1, 4096, keys, heads, key_heads, head_dim)]
    blocks = way.blocks(q, k, top_k, keys // 128)
    out, forward = scratch(lambda: way.attend(*leaves, blocks=blocks))
    d_out = q.new_ones(()).expand(q.shape) if keys == 4096 else torch.ones_like(q)  # The first kind must be copied.
    _, backward = scratch(lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True))
    assert 0 < forward <= 3 * q.nbytes and 0 < backward <= 3 * q.nbytes


@given(
    batch=st.sampled_from([1, 2, 37]),
    length=st.sampled_from([1, 100, 8191, 2**18]),
    keys=st.sampled_from([1, 100, 8192, 2**21, 2**29 - 1]),
    heads=st.sampled_from([(1, 1), (2, 2), (21, 3), (64, 4), (32, 32)]),
    top_k=st.integers(1, 32),
    is_backward=st.booleans(),
)
@settings(max_examples=200)
def test_cuts_cover_the_queries_within_the_scratch_memory_and_32_bits(batch, length, keys, heads, top_k, is_backward):
    shapes = zip((length, keys), heads, strict=True)
    q, k = (torch.empty(batch, *shape, 128, device="meta", dtype=torch.bfloat16) for shape in shapes)
    needs = cuts.Needs(q.nbytes // 32, 1024 * keys, 4) if is_backward else cuts.Needs(q.nbytes // 64)
    made, limit = cuts.cut(q, k, top_k, 128, 128, needs), max(3 * q.nbytes, cuts.LEAST_SCRATCH)

    starts = [made.first_query(chunk) for chunk in range(made.chunks + 1)]
    assert starts[0] == 0 and starts[-1] == batch * heads[1] * length
    for begin, end in itertools.pairwise(starts):
        assert 0 < end - begin <= made.chunk_queries and (end - 1) // length - begin // length < made.chunk_planes
    assert made.section_chunks * (made.chunk_planes * keys + 1) < 2**31

    slots = top_k * min(made.section_chunks * made.chunk_queries, starts[-1])
    parts = 260 * made.chunk_queries * top_k * heads[0] // heads[1]
    working = max(cuts.SORTING_BYTES * slots, cuts.SLOT_BYTES * slots + parts)
    least_held = needs.held_bytes + needs.plane_bytes
    allowed = limit if least_held <= limit * 7 // 8 else limit + least_held
    assert needs.held_bytes + made.chunk_planes * needs.plane_bytes + working <= allowed


@on_kernel
@pytest.mark.parametrize("queries", [1, 999])
def test_a_graph_replays_with_new_blocks_and_lengths(way, queries):
    operands, graph = way.operands(2, queries, 2000), torch.cuda.CUDAGraph()
    options = {"blocks": way.blocks(*operands[:2], 4, 16), "seqused_k": way.ints([2000, 1500]), "causal": True}
    with deterministic():
        results(way, operands, **options)
        with torch.cuda.graph(graph):
            replayed = results(way, operands, **options)
        for used in 1000, 37:
            options["seqused_k"][1] = used
            options["blocks"] //= 2
            graph.replay()
            assert_same_bits(replayed, results(way, operands, **options))


@on_kernel
def test_bounds_that_fall_touch_no_other_memory(way):
    operands, bounds = way.operands(None, 999, 999), way.ints([0, 900, 100, 5000, -7, 600])
    options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds.flip(0), "blocks": way.blocks(*operands[:2], 4, 8)}
    with deterministic():
        assert all(each.isfinite().all() for each in results(way, operands, causal=True, **options))


@both
def test_the_operator_is_well_formed_and_compiles_to_one_graph(way):
    q, k, _ = leaves = [operand.requires_grad_() for operand in way.operands(2, 5, 200)]
    blocks = way.blocks(q, k, 2, 2)
    arguments = (*leaves, way.device == "cuda", None, None, None, True, None, 0.1, None, blocks, 64)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    assert set(torch.library.opcheck(torch.ops.moe_gate.attend, arguments, test_utils=checks).values()) == {"SUCCESS"}
    compiled = torch.compile(moe_gate.attend, fullgraph=True, backend="aot_eager", dynamic=True)
    outs = [each(*leaves, blocks=blocks, backend=way.backend) for each in (compiled, moe_gate.attend)]
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in outs))


@pytest.mark.parametrize(("head_dim", "block_size", "cause"), [(136, 64, "at most 128"), (64, 32, "block_size is 32")])
def test_the_kernels_name_their_limits(head_dim, block_size, cause):
    q, k, v = CPU.operands(1, 5, 5, head_dim=head_dim)
    with pytest.raises(ValueError, match=cause):
        moe_gate.attend(q, k, v, blocks=CPU.blocks(q, k, 1, 1), block_size=block_size, backend="cutlass")
    assert attention.block_builds(q.dtype, head_dim, block_size) == []
