import re

import pytest
import torch
from attention_cases import HEAD_DIMS, WAYS, Way, assert_within, on, oracle
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import moe_gate
from moe_gate import jit
from moe_gate.cuda import attention
from moe_gate.cuda.attention.schedule import tiling_for
from moe_gate.reference.attention import definition as reference

CPU, GPU = Way("torch"), Way("cutlass")
both = on("torch", "cutlass")
MASKS = [{}, {"causal": True}, {"window": 300}]


@on(*WAYS)
@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.parametrize("head_dim", HEAD_DIMS, ids=str)
def test_matches_float64(way, mask, head_dim):
    sizes = (1, 299, 341, 2, 1) if way.device == "cpu" else (12, 599, 701)  # more tiles than SMs
    way.check(*way.operands(*sizes, head_dim=head_dim), **mask)


@on("torch", "cutlass", "split")
@pytest.mark.parametrize("head_dim", [16, (40, 20), (20, 136)], ids=str)
def test_sinks(way, head_dim):
    sinks = way.sinks(4).index_fill(0, way.ints([1]).long(), -torch.inf)
    way.check(*way.operands(2, 37, 199, head_dim=head_dim), window=150, sinks=sinks)
    packing = way.packing([3, 0, 5, 3], [2, 2, 7, 0], first=1)
    _, lse = way.check(*way.operands(None, 13, 13, head_dim=head_dim), causal=True, sinks=way.sinks(4), **packing)
    assert (lse[:, [0, 12]] == -torch.inf).all() and torch.equal(lse[:, 1], way.sinks(4))
    way.check(*way.operands(2, 3, 0, head_dim=head_dim), sinks=way.sinks(4))


def test_a_sink_is_a_key_with_no_value():
    q, k, v = CPU.operands(2, 5, 7, 2, 2, 8, torch.float64)
    sinks, q[..., 0] = torch.tensor([0.5, -2.0]), 1
    more_k, more_v = (torch.nn.functional.pad(each, (0, 0, 0, 0, 0, 1)) for each in (k, v))
    more_k[:, -1, :, 0] = sinks / 0.25
    torch.testing.assert_close(
        moe_gate.attend(q, k, v, scale=0.25, sinks=sinks), moe_gate.attend(q, more_k, more_v, scale=0.25)
    )


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "key_heads", "head_dim"),
    [(1, 1, 1, 1, 8), (1, 3000, 16, 2, 128), (37, 199, 14, 2, 80), (199, 37, 3, 3, 37), (3, 128, 71, 1, 64)],
)
def test_awkward_shapes(way, dtype, queries, keys, heads, key_heads, head_dim):
    way.check(*way.operands(2, queries, keys, heads, key_heads, head_dim, dtype), causal=True, scale=0.2)


@on("torch", "cutlass", "split")
@given(
    lengths=st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 5, 127, 128, 129, 260])] * 2), min_size=1, max_size=6),
    mask=st.sampled_from([*MASKS, {"window": 1}, {"window": 129}]),
    head_dim=st.sampled_from([16, 72]),
    margin=st.sampled_from([0, 3]),
)
def test_packed_sequences_ignore_the_rows_around_them(way, lengths, mask, head_dim, margin):
    queries, keys = zip(*lengths, strict=True)
    operands = way.operands(None, sum(queries) + 2 * margin, sum(keys) + 2 * margin, head_dim=head_dim)
    for operand in operands:
        operand[:margin] = operand[len(operand) - margin :] = torch.nan
    way.check(*operands, **way.packing(queries, keys, margin), **mask)


@both
@pytest.mark.parametrize("sequences", [31, 32, 33, 256])
def test_runs_of_empty_sequences(way, sequences):
    lengths = [0 if 3 < i % 70 < 29 + i // 4 else 1 + 37 * i % 150 for i in range(sequences)]
    way.check(*way.operands(None, sum(lengths), sum(lengths)), **way.packing(lengths, lengths), causal=True)


@both
def test_rows_without_keys_give_zero_forward_and_backward(way):
    operands, packing = way.operands(None, 8, 9), way.packing([0, 0, 5, 3], [0, 2, 7, 0])
    out, lse = way.check(*operands, **packing)
    assert not out[5:].any() and (lse[:, 5:] == -torch.inf).all()
    way.check_gradients(*operands, **packing)


@on(*WAYS)
def test_causal_with_more_queries_than_keys(way):
    out, _ = way.check(*way.operands(1, 4, 2), causal=True)
    assert not out[:, :2].any() and out[:, 2:].all()


@on(*WAYS)
def test_a_window_may_hide_a_whole_block_from_a_row(way):
    way.check(*way.operands(1, 256, 300, 1, 1), window=3)


@on(*WAYS)
@pytest.mark.parametrize("head_dim", HEAD_DIMS, ids=str)
def test_the_unused_part_of_a_cache_may_be_nan(way, head_dim):
    q, k, v = way.operands(40, 2, 128, 8, 8, head_dim)
    k[:, 48:] = v[:, 48:] = torch.nan
    options = {"seqused_k": way.ints([48, 0, 1, 47] * 10), "causal": True}
    way.check(q, k, v, **options)
    way.check_gradients(q[:4], k[:4], v[:4], seqused_k=options["seqused_k"][:4])


@both
def test_lengths_beyond_int32_are_clamped(way):
    q, k, v = way.operands(4, 3, 37)
    huge = torch.tensor([2**31, 2**32 + 5, 5 - 2**32, 9], device=q.device)
    assert torch.equal(way.attend(q, k, v, seqused_k=huge), way.attend(q, k, v, seqused_k=way.ints([37, 37, 0, 9])))


def test_bounds_beyond_int32_are_refused():
    rows, bounds = torch.randn(5, 1, 8), torch.tensor([0, 2**32 + 5])
    with pytest.raises(ValueError, match="must lie between 0 and its 5 rows"):
        moe_gate.attend(rows, rows, rows, cu_seqlens_q=bounds, cu_seqlens_k=bounds)


@pytest.mark.parametrize("head_dim", [1, 8])
@pytest.mark.parametrize("strided", range(3))
def test_a_strided_last_dimension_never_holds_all_the_scores(strided, head_dim):
    operands = [torch.randn(1, 37, 2, 2 * head_dim)[..., ::2] for _ in range(3)]
    dense = [each.clone(memory_format=torch.contiguous_format) for each in operands]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # The other way would raise.
        out = moe_gate.attend(*dense[:strided], operands[strided], *dense[strided + 1 :], causal=True)
    assert torch.equal(out, moe_gate.attend(*dense, causal=True))


@both
def test_a_nan_query_reaches_its_own_row_alone(way):
    q, k, v = way.operands(1, 37, 199)
    expected = way.attend(q, k, v, return_lse=True)[0]
    q[0, 5, 1, 0] = expected[0, 5, 1] = torch.nan
    torch.testing.assert_close(way.attend(q, k, v, return_lse=True)[0], expected, atol=0, rtol=0, equal_nan=True)


@both
@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_operands(way, shape):
    operands = [operand.requires_grad_() for operand in way.operands(*shape)]
    out = way.attend(*operands)
    assert out.shape == operands[0].shape and not out.any()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), operands))


@both
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: torch.cat([t, t], 2)[:, :, t.shape[2] :],
        lambda t: torch.cat([t[..., :1], t], 3)[..., 1:],
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1].expand_as(t),
    ],
    ids=["heads first", "sliced", "misaligned", "transposed", "expanded"],
)
def test_strided_operands(way, view):
    operands = [view(operand) for operand in way.operands(2, 37, 199)]
    way.check(*operands, causal=True)
    way.check_gradients(*operands, causal=True)


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": 5}], ids=str)
def test_the_definition_does_not_depend_on_its_blocks(mask, monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_PER_TILE", 300)
    operands = CPU.operands(2, 23, 19, dtype=torch.float64)
    CPU.check(*operands, **mask)
    CPU.check_gradients(*operands, with_lse=True, **mask)
    CPU.check_gradients(*operands, with_lse=True, sinks=CPU.sinks(4), **mask)


@pytest.mark.parametrize(("keys", "causal"), [(37, True), (37, False), (50, True), (50, False)])
def test_without_the_log_sum_exp(keys, causal):
    operands = CPU.operands(2, 37, keys, dtype=torch.float64)
    torch.testing.assert_close(moe_gate.attend(*operands, causal=causal), oracle(*operands, causal=causal)[0])


@both
@pytest.mark.parametrize("with_sinks", [False, True])
def test_the_operator_is_well_formed(way, with_sinks):
    operands = [operand.requires_grad_() for operand in way.operands(2, 5, 7, head_dim=(64, 16))]
    sinks = way.sinks(4).requires_grad_() if with_sinks else None
    arguments = (*operands, way.device == "cuda", None, None, way.ints([7, 3]), True, 4, 0.1, sinks)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    assert set(torch.library.opcheck(torch.ops.moe_gate.attend, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("with_sinks", [False, True])
def test_compiles_to_one_graph(with_sinks):
    operands = [operand.requires_grad_() for operand in CPU.operands(None, 9, 9, head_dim=(8, 4), dtype=torch.float32)]
    sinks = CPU.sinks(4).requires_grad_()
    options, leaves = {"window": 3, **CPU.packing([4, 5], [4, 5])}, operands + [sinks] * with_sinks
    options |= {"sinks": sinks} if with_sinks else {}
    compiled = torch.compile(moe_gate.attend, fullgraph=True, backend="aot_eager")
    results = [torch.autograd.grad(f(*operands, **options).sin().sum(), leaves) for f in (compiled, moe_gate.attend)]
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_graph_replays_with_new_lengths():
    operands, packing = GPU.operands(None, 3000, 3000, 16, 16), GPU.packing([3000, 0], [3000, 0])
    GPU.attend(*operands, causal=True, **packing)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = GPU.attend(*operands, causal=True, **packing)
    for cut in 1000, 37:
        packing["cu_seqlens_q"][1] = packing["cu_seqlens_k"][1] = cut
        graph.replay()
        exact = oracle(*(operand.double() for operand in operands), causal=True, **packing)[0]
        assert_within(out, exact, oracle(*operands, causal=True, **packing)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": None}, "q is a NoneType"),
        ({"q": torch.zeros(5, 4, 8)}, "q has shape [5, 4, 8]"),
        ({"k": torch.zeros(2, 5, 3, 8)}, "k has 3 heads"),
        ({"k": torch.zeros(1, 5, 2, 8)}, "k has shape [1, 5, 2, 8]"),
        ({"v": torch.zeros(2, 6, 2, 8)}, "v has shape [2, 6, 2, 8]"),
        ({"v": torch.zeros(2, 5, 2, 8).double()}, "v has dtype torch.float64"),
        ({"v": torch.zeros(2, 5, 2, 0)}, "v has shape [2, 5, 2, 0]"),
        ({"sinks": torch.zeros(2)}, "sinks has shape [2], but must be [4]"),
        ({"sinks": torch.zeros(4).long()}, "sinks has dtype torch.int64"),
        ({"sinks": 1.0}, "sinks is a float"),
        ({"blocks": torch.zeros(2, 5, 4, 3).int()}, "blocks has shape [2, 5, 4, 3], but must be [2, 5, 2, top_k]"),
        ({"blocks": torch.zeros(2, 5, 2, 0).int()}, "blocks has shape [2, 5, 2, 0]"),
        ({"blocks": torch.zeros(2, 5, 2, 3)}, "blocks has dtype torch.float32"),
        ({"block_size": 0}, "block_size=0"),
        ({"window": 0}, "window=0"),
        ({"scale": -1.0}, "scale=-1.0"),
        ({"seqused_k": torch.tensor([1])}, "seqused_k has shape [1]"),
        ({"backend": "cutlass"}, "cannot serve this call: q is torch.float32"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip("qkv", CPU.operands(2, 5, 5, head_dim=8, dtype=torch.float32), strict=True))
    with pytest.raises(ValueError, match=re.escape(message)):
        moe_gate.attend(**arguments | change)


@pytest.mark.parametrize(("bounds", "message"), [(None, "need both"), ([0, 9], "must be .3."), ([0, 5, 4], "fall")])
def test_bad_packing(bounds, message):
    with pytest.raises(ValueError, match=message):
        CPU.attend(
            *CPU.operands(None, 9, 9), cu_seqlens_q=CPU.ints([0, 4, 9]), cu_seqlens_k=bounds and CPU.ints(bounds)
        )


@pytest.mark.compile
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["tightest", "every"])
def test_the_kernels_neither_spill_nor_serialize(every):
    """Four builds are closest to running out of registers. The GPU's tests have built all the others anyway."""
    tightest = (attention.forward, 256, 256), (attention.backward, 64, 64), (attention.backward, 192, 128)
    few = [kernel.build(torch.bfloat16, tiling_for(*sizes)) for kernel, *sizes in tightest]
    few.append(attention.block_builds(torch.bfloat16, 128, 128)[1])
    for library in jit.build(attention.builds() if every else few):
        log = library.with_suffix(".log").read_text()
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
        assert not re.search(r"C75\d\d|warning", log)


@on("cutlass")
def test_a_call_loads_only_its_own_heads_and_direction(way, monkeypatch):
    loaded, load = [], jit.load
    monkeypatch.setattr(jit, "load", lambda builds: loaded.extend(builds) or load(builds))
    for module in attention.forward, attention.backward:
        monkeypatch.setattr(module.KERNEL, "_launchers", {})
    out = way.attend(*(each.requires_grad_() for each in way.operands(1, 37, 37)))
    assert len(loaded) == 1
    out.sum().backward()
    assert len(set(loaded)) == 2 < len(attention.builds())
