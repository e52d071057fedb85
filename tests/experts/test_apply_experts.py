"""`apply_experts` on the definition, on Hopper's kernels and on those of other cards, against a loop in float64."""

import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from expert_cases import (
    DENSE_TILINGS,
    as_on_other_cards,
    check_layer,
    fused,
    make_layer,
    tiled,
    with_adapters,
    without_cached_launches,
)
from hypothesis import given
from hypothesis import strategies as st
from layers import CPU, GPU, assert_rows_close

from moe_gate import Activation, Routing, apply_experts, combine, dispatch, swiglu_experts
from moe_gate.cuda.experts import forward, gemm
from moe_gate.cuda.experts import tiling as tiling_rules

GPT_OSS = Activation(alpha=1.702, limit=1.5, shift=1.0, interleaved=True)
ACTIVATIONS = [
    "swiglu", "geglu", "gelu", "relu2", GPT_OSS, Activation(limit=0.75, limit_after=True), Activation("relu"),
    Activation(gated=False, limit=1.0), "situglu", Activation(alpha=1.5, softcap=0.5, up_softcap=1.5, shift=0.5),
]  # fmt: skip


def test_the_named_activations_and_gpt_oss():
    x = 3 * CPU.normal(5, 16, dtype=torch.float64)
    gate, up = x.chunk(2, -1)
    clamped = x[:, ::2].clamp(max=1.5)
    for activation, expected in (
        ("swiglu", F.silu(gate) * up),
        ("geglu", F.gelu(gate, approximate="tanh") * up),
        ("situglu", 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()),
        ("gelu", F.gelu(x)),
        ("relu2", x.relu() ** 2),
        (GPT_OSS, clamped * torch.sigmoid(1.702 * clamped) * (x[:, 1::2].clamp(-1.5, 1.5) + 1)),
        (Activation(limit=0.75, limit_after=True), F.silu(gate).clamp(max=0.75) * up.clamp(-0.75, 0.75)),
    ):
        routing, eye = Routing(torch.ones(5, 1), torch.zeros(5, 1, dtype=torch.int64), 1), torch.eye(16).double()[None]
        y = apply_experts(x, routing, eye, eye[..., : expected.shape[1]], activation=activation)
        torch.testing.assert_close(y[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=range(len(ACTIVATIONS)))
@pytest.mark.parametrize(("bias", "weigh_inputs"), [(False, False), (True, False), (False, True), (True, True)])
def test_every_activation(place, activation, bias, weigh_inputs):
    routing = place.routing(199, 3, 5, keep=0.7)
    # Quarters keep the weighted inputs exact, and so on the same side of each kink. A kept slot may weigh nothing.
    routing = routing.replace(weights=2 ** (3 * routing.weights).floor() / 4 * (routing.weights > 0.1))
    options = {"activation": activation, "bias": bias, "weigh_inputs": weigh_inputs, "transposed": bias}
    check_layer(place, make_layer(place, routing, 72, 264, dtype=torch.float16, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [0, 1, 37, 1031])
def test_any_number_of_tokens(place, tokens, dtype, monkeypatch):
    if dtype == torch.float32:
        monkeypatch.undo()  # It takes the steps everywhere, on PyTorch's GEMMs.
        place = place._replace(backend=place.backend.replace("cutlass", "auto"))
    routing = place.routing(tokens, 4, 16, keep=0.6, index_dtype=torch.int32 if tokens == 37 else torch.int64)
    layer = make_layer(place, routing.replace(weights=routing.weights.to(dtype)), dtype=dtype)
    y = check_layer(place, layer)
    with torch.no_grad():
        assert torch.equal(layer.run(place.backend), y)


@pytest.mark.parametrize("trained", range(6))
@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_one_gradient_alone(place, trained, weigh_inputs):
    check_layer(
        place, make_layer(place, place.routing(37, 2, 4), bias=True, weigh_inputs=weigh_inputs, trained=[trained])
    )


@pytest.mark.parametrize("tokens", [5, 700])
def test_every_token_on_one_expert_and_nan_in_the_others(place, tokens):
    routing = place.routing(tokens, 2, 60)
    layer = make_layer(place, routing.replace(indices=torch.full_like(routing.indices, 41)), bias=True)
    with torch.no_grad():
        for parameter in layer[2:6]:
            parameter[:41] = parameter[42:] = torch.nan
    check_layer(place, layer)


@pytest.mark.parametrize("tokens", [7, 199])
@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_only_the_kept_slots_take_memory(place, tokens, weigh_inputs):
    routing = place.routing(tokens, 32, 32, keep=0.05)
    layer, most, sizes = (
        make_layer(place, routing, bias=True, weigh_inputs=weigh_inputs),
        int(routing.kept.sum()) + 3,
        [],
    )
    check_layer(place, layer, max_kept=most)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.shape) or saved, lambda saved: saved
    ):
        layer.run(place.backend, max_kept=most)
    assert max(shape[0] for shape in sizes if len(shape) == 2 and shape[1] in (40, 80) and shape[0] != 32) == most


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation": "swish"}, "activation='swish'"),
        ({"activation": "gelu"}, r"up_proj has shape \[4, 80, 72\], but must be \[4, 40, 72\]"),
        ({"up_bias": torch.zeros(4, 40).bfloat16()}, r"up_bias has shape \[4, 40\], but must be \[4, 80\]"),
        ({"down_bias": torch.zeros(4, 72)}, "down_bias has dtype torch.float32"),
        ({"weigh_inputs": "false"}, "weigh_inputs='false'"),
        ({"max_kept": 2}, "more slots than max_kept"),
        ({"max_kept": 2.5}, "max_kept=2.5"),
        ({"backend": "cutlass"}, "need an NVIDIA GPU"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    layer = make_layer(CPU, CPU.routing(9, 2, 4, keep=0.9))
    with pytest.raises(ValueError, match=cause):
        apply_experts(layer.x, layer.routing, layer.up_proj, layer.down_proj, **options)


@pytest.mark.parametrize(
    "fields",
    [
        {"function": "tanh"}, {"gated": "no"}, {"limit": 0}, {"limit": 1e39}, {"shift": float("nan")},
        {"limit_after": True}, {"alpha": 2.0, "function": "gelu"}, {"interleaved": True, "gated": False},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_activation_is_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Activation(**fields)


@fused
@given(
    st.integers(1, 20) | st.integers(1, 900),
    st.integers(1, 10),
    st.integers(1, 12) | st.integers(1, 1024),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from(["swiglu", "gelu", Activation(interleaved=True)]),
    st.tuples(st.booleans(), st.booleans()),
)
def test_any_shape(tokens, top_k, experts, packs, activation, flags):
    routing, sizes = GPU.routing(tokens, top_k, experts, keep=0.9), (8 * n for n in packs)
    routing = routing.replace(indices=routing.indices % 9 * (experts - 1) // 8)  # Keeps the loop short.
    layer = make_layer(GPU, routing, *sizes, activation=activation, bias=flags[0], transposed=flags[1])
    node = type(check_layer(GPU, layer, roundings=8).grad_fn).__name__
    assert node in ("ExpertsBackward", "PlainExpertsBackward")  # The second is a repeated call's.


@fused
@pytest.mark.parametrize("activation", ["swiglu", "relu2", GPT_OSS], ids=str)
def test_a_token_gets_the_same_bits_in_any_batch_and_tiling(activation):
    routing = GPU.routing(1031, 4, 8)
    layer = make_layer(GPU, routing, 520, 328, activation=activation, bias=True)
    layer = layer._replace(x=GPU.normal(1031, 520).requires_grad_())  # Off the grid, so that sums round.
    y, d_y = layer.run("cutlass"), GPU.normal(1031, 520, seed=7)
    gradients = torch.autograd.grad(y, layer.leaves, d_y)
    for name in DENSE_TILINGS:
        with tiled(name):
            again = layer.run("cutlass")
            assert torch.equal(again, y)
            assert all(map(torch.equal, torch.autograd.grad(again, layer.leaves, d_y), gradients))
    for part in slice(0, 1), slice(500, 537), slice(900, 1031):
        some = Routing(None, routing.indices[part], 8)
        assert torch.equal(
            layer._replace(x=layer.x[part], weights=layer.weights[part], routing=some).run("cutlass"), y[part]
        )


@fused
def test_the_three_verbs_give_the_same_result():
    layer = make_layer(GPU, GPU.routing(199, 4, 8, keep=0.8))
    rows, plan = dispatch(layer.x, layer.routing.replace(weights=layer.weights), backend="cutlass")
    rows = swiglu_experts(rows, plan.offsets, layer.up_proj, layer.down_proj, backend="cutlass")
    assert type(rows.grad_fn).__name__ == "ExpertsBackward"
    three, one = combine(rows, plan, backend="cutlass"), layer.run("cutlass")
    assert torch.equal(three, one)
    for ours, theirs in zip(*(torch.autograd.grad(y.sum(), layer.leaves) for y in (three, one)), strict=True):
        assert (ours - theirs).abs().max() <= 0.03 * theirs.abs().max()


@fused
def test_what_is_saved_and_what_is_launched(monkeypatch):
    launches, saved, launcher = [], [], gemm.launcher
    monkeypatch.setattr(gemm, "launcher", lambda name, *a, **k: launches.append(name) or launcher(name, *a, **k))
    layer = make_layer(GPU, GPU.routing(199, 4, 8), trained=[0, 1])
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = layer.run("cutlass")
    given = {each.data_ptr() for each in layer[1:4]}
    assert sum(each.nbytes for each in saved if each.data_ptr() not in given) == 199 * 4 * (2 * 80 + 8) + 8 * 4
    y.sum().backward()
    assert launches == ["linear"] * 4


@fused
@pytest.mark.parametrize("options", [{}, {"activation": GPT_OSS, "bias": True, "transposed": True}])
@pytest.mark.parametrize("limits_rows", [False, True])
def test_wide_experts_take_a_copy_of_the_tokens_with_the_same_bits(options, limits_rows, monkeypatch):
    routing = GPU.routing(700, 2, 3, keep=0.8)
    layer, more = make_layer(GPU, routing, 72, 4104, **options), {"max_kept": 1300} if limits_rows else {}

    def run():
        with without_cached_launches():
            y = layer.run("cutlass", **more)
            (launches,) = forward._launches.values()
        return launches._dispatch is not None, [y, *torch.autograd.grad(y.square().sum(), layer.leaves)]

    copies, copied = run()
    monkeypatch.setattr(tiling_rules, "copies_tokens", lambda *_: False)
    copies_again, gathered = run()
    assert (copies, copies_again) == (True, False)
    assert all(map(torch.equal, copied, gathered))


@fused
def test_rows_past_two_billion_elements():
    tokens, hidden = 2**18 + 37, 8192
    x = GPU.normal(64, hidden).repeat(tokens // 64 + 1, 1)[:tokens].requires_grad_()
    ids = torch.arange(tokens, device="cuda")[:, None] % 2
    up, down = (GPU.normal(2, *shape).div(32).requires_grad_() for shape in ((16, hidden), (hidden, 8)))

    def run(x, ids, d_y):
        y = apply_experts(x, Routing(torch.ones_like(ids).float(), ids, 2), up, down, backend="cutlass")
        return y[-2:].clone(), *torch.autograd.grad(y[-2:], (x, up, down), d_y)

    d_y = GPU.normal(2, hidden, seed=1)
    (y, d_x, *d_weights), last = run(x, ids, d_y), run(x[-2:].detach().requires_grad_(), ids[-2:], d_y)
    assert all(map(torch.equal, (y, d_x[-2:], *d_weights), last))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [2, 99])
@pytest.mark.parametrize("other_card", [False, True])
def test_a_step_is_captured_on_every_path(dtype, tokens, other_card):
    layer = make_layer(GPU, GPU.routing(tokens, 4, 8), dtype=dtype)

    def step():
        y = layer.run("auto")
        return y.detach(), *torch.autograd.grad(y, layer.leaves, layer.x.detach())

    with as_on_other_cards() if other_card else nullcontext():
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        layer.routing.indices.copy_(GPU.routing(tokens, 4, 8, seed=1).indices)
        graph.replay()
        for ours, eager in zip(captured, step(), strict=True):
            assert (ours - eager).abs().max() <= 0.02 * eager.abs().max()


@fused
def test_one_compiled_graph_takes_any_token_count():
    torch.compiler.reset()
    compiled = torch.compile(apply_experts, fullgraph=True, dynamic=True)
    for tokens in 5, 199:
        layer = make_layer(GPU, GPU.routing(tokens, 3, 4), activation=GPT_OSS, bias=True, transposed=True)
        arguments = layer.x, layer.routing.replace(weights=layer.weights), layer.up_proj, layer.down_proj
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            y = compiled(
                *arguments, activation=GPT_OSS, up_bias=layer.up_bias, down_bias=layer.down_bias, backend="cutlass"
            )
        results = ((each, *torch.autograd.grad(each.sum(), layer.leaves)) for each in (y, layer.run("cutlass")))
        assert all(map(torch.equal, *results))


@fused
@pytest.mark.parametrize("transposed", [False, True])
def test_the_operator_matches_its_fake(transposed):
    layer = make_layer(GPU, GPU.routing(5, 2, 4), bias=True, transposed=transposed)
    factors = with_adapters(GPU, layer, 3, 16, like_peft=True).factors if transposed else [None] * 4
    operands = *layer[:6], None, None, layer.routing.indices, None, None, None, *factors
    arguments = *operands, 10, Activation().code, False, False, False, 0.5, 2.0, True
    assert set(torch.library.opcheck(torch.ops.moe_gate.experts, arguments).values()) == {"SUCCESS"}


@fused
@pytest.mark.parametrize(
    "options", [{}, {"activation": GPT_OSS, "bias": True, "transposed": True, "weigh_inputs": True}]
)
@pytest.mark.parametrize(("tokens", "keep"), [(1, None), (37, 0.6), (64, None)])
def test_a_repeated_call_without_gradients_skips_the_checks_and_keeps_its_bits(tokens, keep, options, monkeypatch):
    layer = make_layer(GPU, GPU.routing(tokens, 4, 16, keep=keep), **options)
    expected = check_layer(GPU, layer).detach()
    shifted = torch.cat([layer.x.new_zeros(1), layer.x.flatten()])[1:].view_as(layer.x)
    with torch.no_grad():
        layer._replace(x=torch.zeros_like(layer.x)).run("cutlass")
        assert torch.equal(layer._replace(x=shifted).run("cutlass"), expected)
        with pytest.raises(ValueError, match="up_proj has dtype"):
            layer._replace(up_proj=layer.up_proj.half()).run("cutlass")
    assert layer.run("cutlass").requires_grad
    monkeypatch.delattr("moe_gate.ops.experts.verbs.check_routing")
    with torch.no_grad():
        assert torch.equal(layer.run("cutlass"), expected)


@fused
def test_a_repeated_call_with_gradients_skips_the_checks_unless_an_operand_has_changed(monkeypatch):
    layer = make_layer(GPU, GPU.routing(37, 4, 16))
    expected = check_layer(GPU, layer)
    with pytest.raises(ValueError, match="up_proj has dtype"):
        layer._replace(up_proj=layer.up_proj.half()).run("cutlass")
    with pytest.raises(ValueError, match="out cannot be given"):
        layer.run("cutlass", out=torch.empty_like(expected))
    monkeypatch.delattr("moe_gate.ops.experts.verbs.check_routing")
    assert torch.equal(check_layer(GPU, layer), expected)


@pytest.mark.parametrize("tokens", [1, 37, 1031])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_expert_map_skips_other_ranks_experts_and_ids_of_minus_one(place, tokens, dtype):
    routing, places = place.routing(tokens, 4, 9, keep=0.9), torch.tensor([-1, 2, -1, -1, 0, -1, 3, 1, -1])
    routing.indices[3::5, 1:] = -1
    local = F.pad(places, (0, 1), value=-1).to(place.device)[routing.indices]
    layer = make_layer(place, Routing(routing.weights, local, 4, routing.kept & (local >= 0)), bias=True)
    mapped, expert_map = layer._replace(routing=routing), places.to(place.device, dtype)
    results = check_layer(place, layer), mapped.run(place.backend, expert_map=expert_map)
    assert all(map(torch.equal, *((y, *torch.autograd.grad(y.sum(), layer.leaves)) for y in results)))
    with torch.no_grad():
        assert torch.equal(mapped.run(place.backend, expert_map=expert_map), results[0])


@pytest.mark.parametrize("tokens", [3, 199])
def test_the_result_may_overwrite_the_tokens(place, tokens):
    layer = make_layer(place, place.routing(tokens, 4, 9), trained=[1])
    with pytest.raises(ValueError, match="no_grad"):
        layer.run(place.backend, out=layer.x)
    with torch.no_grad():
        expected, strided = layer.run(place.backend), layer.x.new_empty(72, tokens).T
        assert torch.equal(layer.run(place.backend, out=strided), expected)
        for x in layer.x.clone(), layer.x.clone():  # The second call finds its launches cached.
            assert layer._replace(x=x).run(place.backend, out=x) is x
            assert torch.equal(x, expected)
            assert x._version > 0


class Halved(Activation):
    def __call__(self, inputs):
        return super().__call__(inputs) / 2


def test_a_subclass_of_activation_is_honoured(place, monkeypatch):
    monkeypatch.undo()  # It runs between the GEMMs.
    routing = place.routing(37, 2, 4, keep=0.8)
    y = check_layer(place, make_layer(place, routing, activation=Halved()))
    assert_rows_close(2 * y, make_layer(place, routing).run(place.backend), 4)


def test_a_pickled_activation_works_out_its_code_again():
    stale = Activation("gelu")
    object.__setattr__(stale, "code", "of another release")
    del vars(stale)["softcap"], vars(stale)["up_softcap"]  # Older pickles lack both.
    loaded = pickle.loads(pickle.dumps(stale))
    assert (loaded, loaded.code) == (Activation("gelu"), Activation("gelu").code)


@pytest.mark.parametrize(
    "fields",
    [{"function": "gelu", "softcap": 4}, {"gated": False, "up_softcap": 4}, {"limit": 7, "softcap": 4}, {"softcap": 0}],
)
def test_softcaps_that_have_no_meaning_are_refused(fields):
    with pytest.raises(ValueError, match="softcap"):
        Activation(**fields)


def test_dense_leaves_out_the_slots_that_are_not_kept():
    routing = Routing(torch.tensor([[0.5, torch.nan]]), torch.tensor([[2, -1]]), 3, torch.tensor([[True, False]]))
    assert routing.dense().tolist() == [[0, 0, 0.5]]
