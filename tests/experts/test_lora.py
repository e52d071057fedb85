"""`LowRank` adapters on every path, against a loop in float64 that merges them into the weights."""

from contextlib import nullcontext

import pytest
import torch
from expert_cases import (
    DENSE_TILINGS,
    check_layer,
    fused,
    make_layer,
    make_lora,
    tiled,
    with_adapters,
)
from hypothesis import given
from hypothesis import strategies as st
from layers import CPU, GPU, assert_rows_close
from quantized_cases import FORMATS, quantized_layer
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_gate import Activation, LowRank, Routing, apply_experts, combine, dispatch, grouped_linear
from moe_gate.ops.experts.verbs import sorted_experts

GPT_OSS = Activation(alpha=1.702, shift=1.0, interleaved=True)  # without the clamp, whose side a rounding can change


@pytest.mark.parametrize("ranks", [(1, 1), (16, 16), (7, 0), (0, 20), (64, 33), (256, 130), (300, 32)], ids=str)
def test_any_rank(place, ranks):
    layer = make_layer(place, place.routing(199, 3, 5, keep=0.7), 72, 264, trained=[0, 1])
    check_layer(place, with_adapters(place, layer, *ranks, like_peft=True), 6)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "ranks", "options"),
    [(199, (16, 5), {}), (2, (0, 8), {}), (37, (40, 0), {"activation": GPT_OSS, "bias": True, "weigh_inputs": True})],
)
def test_quantised_experts(place, name, tokens, ranks, options):
    layer = quantized_layer(place, place.routing(tokens, 3, 5, keep=0.9), name, **options)
    check_layer(place, with_adapters(place, layer, *ranks), 24 if name == "fp8" else 6)


@pytest.mark.parametrize("name", [None, *FORMATS])
def test_a_fresh_adapter_changes_no_bit(place, name):
    routing, options = place.routing(37, 3, 5), {"activation": GPT_OSS, "bias": True, "trained": [0]}
    layer = quantized_layer(place, routing, name, **options) if name else make_layer(place, routing, **options)
    if name:
        layer = layer._replace(up_bias=layer.up_bias.float() / 3, down_bias=layer.down_bias.float() / 3)
    fresh = with_adapters(place, layer, 16, 3)
    for lora in fresh.up_lora, fresh.down_lora:
        lora.b.detach().zero_()
    assert torch.equal(fresh.run(place.backend), layer.run(place.backend))


@fused
@pytest.mark.parametrize("tiling", DENSE_TILINGS)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_tiling_gives_the_same_bits(tiling, transposed):
    layer = make_layer(GPU, GPU.routing(333, 3, 4, keep=0.9), 136, 328, transposed=transposed, trained=[0, 1])
    layer = with_adapters(GPU, layer, 16, 80)
    expected = layer.run("cutlass")
    with tiled(tiling):
        assert torch.equal(check_layer(GPU, layer, 6), expected)


@fused
@pytest.mark.parametrize(("hidden", "intermediate"), [(2056, 2312), (2048, 768)])
def test_wide_experts_with_skewed_loads_repeat_their_bits(hidden, intermediate):
    """The rows span several slabs, and the busiest expert has many pieces."""
    routing = GPU.routing(1031, 2, 6)
    routing = routing.replace(indices=routing.indices.square() // 5)
    layer = make_layer(GPU, routing, hidden, intermediate, trained=[0, 1])
    layer = layer._replace(up_proj=layer.up_proj / 8)
    layer = with_adapters(GPU, layer, 32, 16, like_peft=True)
    first, second = (
        (y, *torch.autograd.grad(y.sum(), layer.leaves)) for y in (check_layer(GPU, layer, 6), layer.run("cutlass"))
    )
    assert all(map(torch.equal, first, second))
    with torch.no_grad():
        alone = layer._replace(
            x=layer.x[:1], weights=layer.weights[:1], routing=routing.replace(indices=routing.indices[:1])
        )
        assert torch.equal(alone.run("cutlass"), first[0][:1])


def test_sorted_rows_an_expert_map_and_a_promise_of_few_slots(place):
    routing = place.routing(99, 2, 4, keep=0.5)
    layer = with_adapters(place, make_layer(place, routing, trained=[0]), 16, 3)
    rows, plan = dispatch(layer.x, routing, backend=place.backend)
    rows = sorted_experts(rows, plan.offsets, layer[2:6], Activation(), place.backend, *layer[-2:])
    mapped = layer._replace(routing=Routing(routing.weights, routing.indices + 1, 5, routing.kept))
    results = (
        check_layer(place, layer, 6, max_kept=int(routing.kept.sum())),
        combine(rows, plan, backend=place.backend),
        mapped.run(place.backend, expert_map=torch.arange(-1, 4, device=place.device)),
    )
    expected, *others = ((y, *torch.autograd.grad(y.sum(), layer.leaves)) for y in results)
    for ours in others:
        for each, wanted in zip(ours, expected, strict=True):
            assert_rows_close(each.flatten().bfloat16()[None], wanted.flatten()[None], 4)


@pytest.mark.parametrize("name", [None, "mxfp4"])
def test_nothing_of_a_weights_size_is_kept(place, name):
    routing, kept = place.routing(3, 2, 8), {}
    layer = (
        quantized_layer(place, routing, name, 256, 128, trained=[0])
        if name
        else make_layer(place, routing, 256, 128, trained=[0])
    )
    layer = with_adapters(place, layer, 2, 2)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.untyped_storage().data_ptr(), t), id):
        layer.run(place.backend)
    weights = [part for each in layer[2:4] for part in ((each.data, each.scales) if name else (each,))]
    for each in *weights, *layer.factors:
        kept.pop(each.untyped_storage().data_ptr(), None)
    most = 6 * 2 * 256 * 2 if place.backend == "cutlass" else layer.down_proj.shape.numel()
    assert 0 < sum(each.nbytes for each in kept.values()) < most


@fused
def test_a_captured_step_follows_the_factors_and_the_routing():
    layer = with_adapters(GPU, make_layer(GPU, GPU.routing(99, 4, 8), trained=[0]), 16, 48, like_peft=True)

    def step():
        y = layer.run("cutlass")
        return y.detach(), *torch.autograd.grad(y, layer.leaves, layer.x.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    layer.routing.indices.copy_(GPU.routing(99, 4, 8, seed=1).indices)
    layer.up_lora.b.detach().neg_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@given(st.data())
def test_any_options(place, data):
    tokens, rank = data.draw(st.sampled_from([0, 1, 37, 300])), data.draw(st.integers(1, 40))
    options = {name: data.draw(st.booleans()) for name in ("bias", "weigh_inputs", "transposed")}
    options |= {"activation": data.draw(st.sampled_from(["swiglu", "gelu"]))}
    options |= {"trained": data.draw(st.sets(st.integers(0, 5))), "dtype": torch.float16}
    routing = place.routing(tokens, 2, 7, keep=0.8)
    layer = make_layer(place, routing.replace(weights=routing.weights + 0.25), **options)  # Less would underflow.
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    layer = with_adapters(place, layer, rank, rank + 1, dtype=dtype, like_peft=data.draw(st.booleans()))
    for index in data.draw(st.sets(st.integers(0, 3), max_size=3)):
        layer.factors[index].requires_grad_(False)
    check_layer(place, layer, 16 if dtype == torch.bfloat16 else 6)


def test_grouped_linear_takes_an_adapter(place):
    rows, weight = place.normal(45, 72).requires_grad_(), place.normal(3, 40, 72, seed=1) / 8
    offsets, lora = torch.tensor([7, 7, 41], dtype=torch.int32, device=place.device), make_lora(place, weight.shape, 5)
    merged = weight.double() + lora.scale * lora.b.double() @ lora.a.double()
    results = (
        grouped_linear(rows, offsets, weight, lora=lora, backend=place.backend),
        grouped_linear(rows.double(), offsets, merged, backend="torch"),
    )
    ours, expected = ((y, *torch.autograd.grad(y, (rows, lora.a, lora.b), y.detach())) for y in results)
    for each, other in zip(ours, expected, strict=True):
        assert_rows_close(each.flatten(1).bfloat16(), other.flatten(1), 6)


def test_bad_adapters_are_named():
    layer = make_layer(CPU, CPU.routing(3, 2, 4))
    a, b = torch.zeros(4, 2, 72), torch.zeros(4, 80, 2)
    for message, make in {
        "a is a list": lambda: LowRank([], b),
        r"b is torch.int64 \[4, 80, 2\]": lambda: LowRank(a, b.long()),
        r"a is torch.float32 \[2, 72\]": lambda: LowRank(a[0], b),
        "rank, the second size, must be at least 1": lambda: LowRank(a[:, :0], b),
        r"b has shape \[4, 2, 80\], but must be \[4, outputs, 2\]": lambda: LowRank(a, b.mT),
        "scale=nan": lambda: LowRank(a, b, torch.nan),
        "up_lora is a tuple": lambda: (a, b),
        r"up_lora.a has shape \[4, 2, 8\], but must be \[4, 2, 72\]": lambda: LowRank(a[..., :8], b),
        r"up_lora.b has shape \[4, 40, 2\], but must be \[4, 80, 2\]": lambda: LowRank(a, b[:, :40]),
        "up_lora.b is on meta": lambda: LowRank(a, b.to("meta")),
    }.items():
        with pytest.raises(ValueError, match=message):
            layer._replace(up_lora=make()).run("torch")
    frozen = make_layer(CPU, CPU.routing(3, 2, 4), trained=[])
    with pytest.raises(ValueError, match="out cannot be given"):
        frozen._replace(up_lora=LowRank(a.requires_grad_(), b)).run("torch", out=frozen.x)


def test_one_compiled_graph_takes_any_token_count(place):
    def run(x, routing, up_proj, down_proj, up_a, up_b, down_a, down_b):
        adapters = {"up_lora": LowRank(up_a, up_b, 0.5), "down_lora": LowRank(down_a, down_b, 2.0)}
        return apply_experts(x, routing, up_proj, down_proj, backend=place.backend, **adapters)

    torch.compiler.reset()
    compiler = "inductor" if place.backend == "cutlass" else "aot_eager"  # Inductor would round the steps differently.
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in 37, 199:
        layer = with_adapters(place, make_layer(place, place.routing(tokens, 3, 4), trained=[0]), 16, 7, like_peft=True)
        arguments = layer.x, layer.routing, *layer[2:4], *layer.factors
        with torch.compiler.set_stance("default" if tokens == 37 else "fail_on_recompile"):
            y = compiled(*arguments)
        results = ((each, *torch.autograd.grad(each.sum(), layer.leaves)) for each in (y, run(*arguments)))
        assert all(map(torch.equal, *results))


@fused
def test_a_checkpoint_may_repeat_a_cached_call_as_the_operator():
    layer = with_adapters(GPU, make_layer(GPU, GPU.routing(37, 3, 4), trained=[0]), 16, 0)
    for each in layer, layer._replace(up_lora=None):
        expected = torch.autograd.grad(each.run("cutlass").sum(), each.leaves)
        counter = FlopCounterMode(display=False)  # A dispatch mode, under which the operator must be called.
        y = checkpoint(each.run, "cutlass", use_reentrant=False, context_fn=lambda mode=counter: (nullcontext(), mode))
        assert all(map(torch.equal, torch.autograd.grad(y.sum(), each.leaves), expected))
