"""`route_blocks`, against a choice that is made one query at a time."""

import itertools

import pytest
import torch
from attention_cases import on
from hypothesis import given
from hypothesis import strategies as st

import moe_gate
from moe_gate import jit
from moe_gate.cuda.attention import route as kernel
from moe_gate.reference.attention import route as reference

both = on("torch", "cutlass")
pools = pytest.mark.parametrize("pool", ["max", "mean"])
# With both pools, these are all the builds that the tests need.
WIDE = {"head_dim": 128, "dtype": torch.bfloat16, "top_k": 16, "block_size": 128}
NARROW = {"head_dim": 40, "dtype": torch.float16, "top_k": 32, "block_size": 64}


def oracle(q, k, top_k, block_size=128, local_blocks=1, pool="max", seqused_k=None, **bounds):
    ids = torch.full((*q.shape[:-1], top_k), -1, dtype=torch.int32)
    q, k = q.cpu().double(), k.cpu().double().repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    sequences = zip(q, k, ids, strict=True)
    if bounds:
        spans = zip(*(itertools.pairwise(bounds[f"cu_seqlens_{name}"].tolist()) for name in "qk"), strict=True)
        sequences = [(q[a:b], k[c:d], ids[a:b]) for (a, b), (c, d) in spans]
    for number, (queries, held, rows) in enumerate(sequences):
        keys = held if seqused_k is None else held[: max(int(seqused_k[number]), 0)]
        for place, scores in enumerate(torch.einsum("qhd,khd->qhk", queries, keys)):
            if (seen := place + 1 + len(keys) - len(queries)) <= 0:
                continue
            blocks = scores[:, :seen].split(block_size, 1)
            pooled = torch.stack([block.amax(1) if pool == "max" else block.mean(1) for block in blocks], 1)
            offered = max(len(blocks) - local_blocks, 0)
            for head, values in enumerate(pooled.tolist()):
                order = sorted((value == value, -value if value == value else 0, i) for i, value in enumerate(values))
                chosen = [*range(offered, len(blocks)), *(i for *_, i in order if i < offered)][:top_k]
                rows[place, head, : len(chosen)] = torch.tensor(chosen)
    return ids


def integers(way, batch, queries, keys, heads=4, key_heads=1, head_dim=128, dtype=torch.bfloat16):
    """Queries and keys whose scores are exact, and often tie."""
    return [each.round() for each in way.operands(batch, queries, keys, heads, key_heads, head_dim, dtype)[:2]]


def check(way, q, k, top_k, **options):
    ids = moe_gate.route_blocks(q, k, top_k, backend=way.backend, **options)
    torch.testing.assert_close(ids.cpu(), oracle(q, k, top_k, **options), rtol=0, atol=0)
    return ids


@both
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 2, 1, 3]),
        ({"pool": "mean"}, [5, 1, 3, 4]),
        ({"local_blocks": 0}, [2, 1, 3, 4]),  # Its own block's best key is the next one, which it cannot see.
        ({"local_blocks": 3}, [3, 4, 5, 2]),
    ],
)
def test_a_worked_example(way, options, expected):
    k = torch.tensor([0, 2, -1, 2, 1, -3.0]).repeat_interleave(128)
    k[300], k[767] = 5, 100
    q, k = torch.ones(1, 2, 1, 128), k.view(1, -1, 1, 1).expand(-1, -1, -1, 128)
    q, k = (each.to(way.device, torch.bfloat16) for each in (q, k))
    assert moe_gate.route_blocks(q, k, 4, backend=way.backend, **options)[0, 0, 0].tolist() == expected


@both
@pools
@pytest.mark.parametrize("sizes", [WIDE, NARROW], ids=["wide", "narrow"])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "key_heads"),
    [(2, 199, 2600, 4, 1), (1, 300, 263, 2, 2), (1, 37, 2321, 6, 2), (3, 1, 9001, 16, 2)],
)
def test_shapes(way, pool, sizes, batch, queries, keys, heads, key_heads):
    q, k = integers(way, batch, queries, keys, heads, key_heads, sizes["head_dim"], sizes["dtype"])
    check(way, q, k, sizes["top_k"], block_size=sizes["block_size"], pool=pool)


@both
@pytest.mark.parametrize("sizes", [WIDE, NARROW], ids=["wide", "narrow"])
@pytest.mark.parametrize("local_blocks", [0, 3, 16])
def test_local_blocks(way, sizes, local_blocks):
    q, k = integers(way, 2, 150, 2300, 2, 1, sizes["head_dim"], sizes["dtype"])
    options = {"block_size": sizes["block_size"], "local_blocks": local_blocks, "seqused_k": way.ints([2300, 140])}
    check(way, q, k, sizes["top_k"], **options)


@both
@given(data=st.data())
def test_packed_sequences_and_nan_in_the_keys_that_are_not_used(way, data):
    size = 128 if way.device == "cuda" else data.draw(st.integers(1, 9))
    keys = st.integers(0, 7 * size)
    spans = data.draw(st.lists(st.tuples(st.sampled_from([0, 1, 5, 70]), keys, keys), min_size=1, max_size=4))
    queries, rows, used = zip(*spans, strict=True)
    q, k = integers(way, None, sum(queries) + 5, sum(rows) + 5, 2)
    pool = data.draw(st.sampled_from(["max", "mean"] if size.bit_count() == 1 else ["max"]))
    options = {**way.packing(queries, rows, first=3), "seqused_k": way.ints(used), "block_size": size, "pool": pool}
    for (begin, end), count in zip(itertools.pairwise(options["cu_seqlens_k"].tolist()), used, strict=True):
        k[begin + count : end] = torch.nan
    k[:3] = k[-2:] = torch.nan
    check(way, q, k, 4, local_blocks=data.draw(st.integers(pool == "mean", 4)), **options)


@both
@pools
def test_nan_ranks_first_and_minus_infinity_is_still_chosen(way, pool):
    q, k = torch.ones(1, 2, 1, 128), torch.zeros(1, 768, 1, 128)
    k[0, :128], k[0, 130], k[0, 400], k[0, 512:640], q[0, 0] = -torch.inf, torch.inf, torch.nan, -0.0, torch.nan
    q, k = (each.to(way.device, torch.bfloat16) for each in (q, k))
    ids = moe_gate.route_blocks(q, k, 7, pool=pool, backend=way.backend)
    assert ids[0, :, 0].tolist() == [[5, 0, 1, 2, 3, 4, -1], [5, 3, 1, 2, 4, 0, -1]]


@both
@pools
def test_any_bits_give_distinct_blocks_that_the_query_may_see(way, pool):
    bits = torch.randint(-(2**15), 2**15, (1, 900, 3, 128), generator=torch.Generator().manual_seed(0))
    q, k = bits.to(way.device, torch.int16).view(torch.bfloat16).split([2, 1], 2)
    for place, heads in enumerate(moe_gate.route_blocks(q, k, 4, pool=pool, backend=way.backend)[0].tolist()):
        count = min(place // 128 + 1, 4)
        for ids in heads:
            assert len(set(ids[:count]) & set(range(place // 128 + 1))) == count
            assert ids[count:] == [-1] * (4 - count)


@both
@pytest.mark.parametrize(
    ("sizes", "pool", "large", "small"),
    [(WIDE, "max", 1, 2**-23), (WIDE, "mean", 128, 2**-16), (NARROW, "mean", 1, 2**-23), (NARROW, "mean", 0, 2**-24)],
)
def test_the_last_bit_of_a_score_counts(way, sizes, pool, large, small):
    size = sizes["block_size"]
    q, k = torch.ones(1, 1, 1, sizes["head_dim"]), torch.zeros(3, size, sizes["head_dim"])
    k[:2, 0, 0] = large
    k[(1, 0, 1) if pool == "max" else (1, 1, 0)] = small
    q, k = (each.to(way.device, sizes["dtype"]) for each in (q, k.view(1, 3 * size, 1, -1)))
    ids = moe_gate.route_blocks(q, k, sizes["top_k"], block_size=size, pool=pool, backend=way.backend)
    assert ids[0, 0, 0, :4].tolist() == [2, 1, 0, -1]


@both
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0), (2, 3, 5)])
@pools
def test_empty_and_short_operands(way, batch, queries, keys, pool):
    check(way, *integers(way, batch, queries, keys), 3, pool=pool)


@both
def test_strided_and_misaligned_operands(way):
    q, k = integers(way, 2, 37, 700, head_dim=126)
    check(way, q[..., 1:].transpose(1, 2).contiguous().transpose(1, 2), k[:1, ..., 1:].expand(2, -1, -1, -1), 3)


@pools
def test_the_reference_holds_a_bounded_number_of_scores(monkeypatch, pool):
    q, k = torch.randn(2, 1, 300, 2, 8, generator=torch.Generator().manual_seed(0)).round()
    sizes, einsum = [], torch.einsum
    monkeypatch.setattr(reference, "_SCORES_PER_TILE", 4096)
    with monkeypatch.context() as patches:
        patches.setattr(torch, "einsum", lambda *given: sizes.append((scores := einsum(*given)).numel()) or scores)
        ids = moe_gate.route_blocks(q, k, 3, block_size=8, pool=pool)
    assert max(sizes) <= 4096
    assert torch.equal(ids, oracle(q, k, 3, 8, pool=pool))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k=0"),
        ({"local_blocks": 3}, r"local_blocks=3 must be an integer from 0 to 2 \(top_k\)"),
        ({"local_blocks": 0, "pool": "mean"}, "would include later keys"),
        ({"pool": "sum"}, "pool='sum'"),
        ({"backend": "cutlass"}, "need an NVIDIA GPU"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        moe_gate.route_blocks(*torch.ones(2, 1, 5, 1, 8), **{"top_k": 2} | options)


@both
def test_compiles_into_one_graph_for_every_length(way):
    def choose(q, k, used):
        return moe_gate.route_blocks(q, k, 3, seqused_k=used, backend=way.backend)

    compiled, used = torch.compile(choose, backend="aot_eager", fullgraph=True, dynamic=True), way.ints([500, 900])
    for keys, stance in (700, "default"), (901, "fail_on_recompile"):
        q, k = integers(way, 2, 37, keys)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(q.requires_grad_(), k, used), check(way, q.detach(), k, 3, seqused_k=used))


@on("cutlass")
@pools
def test_a_cuda_graph_follows_the_lengths(way, pool):
    (q, k), used, graph = integers(way, 2, 1, 5000), way.ints([1, 1]), torch.cuda.CUDAGraph()
    check(way, q, k, 8, seqused_k=used, pool=pool)
    with torch.cuda.graph(graph):
        ids = moe_gate.route_blocks(q, k, 8, seqused_k=used, pool=pool, backend="cutlass")
    for lengths in [5000, 300], [-4, 9999]:
        used.copy_(way.ints(lengths))
        graph.replay()
        assert torch.equal(ids.cpu(), oracle(q, k, 8, seqused_k=used, pool=pool))


@on("cutlass")
@pools
@pytest.mark.parametrize(("queries", "keys"), [(9000, 9000), (3, 2**23 + 2**17)], ids=["many tiles", "many blocks"])
def test_long_sequences(way, pool, queries, keys):
    q, k = integers(way, 1, queries, keys, 4, 1, NARROW["head_dim"], NARROW["dtype"])
    options = {"top_k": 32, "block_size": 64, "pool": pool}
    ids = moe_gate.route_blocks(q, k, backend="cutlass", **options)
    assert torch.equal(ids, moe_gate.route_blocks(q, k, backend="torch", **options))


@pytest.mark.compile
def test_the_kernel_compiles_without_spills_or_serialised_products():
    (library,) = jit.build([kernel.build(torch.bfloat16, 128, 32, 64, "max")])
    log = library.with_suffix(".log").read_text()
    assert log.count(" 0 bytes spill stores") == log.count("spill stores") > 0
    assert "Performance Loss" not in log
