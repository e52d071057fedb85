"""Experts on quantised weights, on the reference and on Hopper's kernels."""

from contextlib import nullcontext

import pytest
import torch
from expert_cases import QUANTIZED_TILINGS, as_on_other_cards, check_layer, tiled, without_cached_launches
from hypothesis import given
from hypothesis import strategies as st
from layers import CPU, GPU
from quantized_cases import FORMATS, FP8, expanded, quantized_layer, random_weight

from moe_gate import Activation, QuantizedWeight, Routing, apply_experts, formats, grouped_linear
from moe_gate.cuda.experts import linear
from moe_gate.cuda.experts import tiling as tiling_rules

GPT_OSS = Activation(alpha=1.702, limit=1.4, shift=1.0, interleaved=True)
FUSED = pytest.mark.gpu, pytest.mark.hopper
every_format = pytest.mark.parametrize("name", FORMATS)


def fused(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


@pytest.fixture(params=["torch", *(pytest.param(name, marks=FUSED) for name in ("short", "longest"))])
def place(request):
    """The reference, and the kernel with short and with long tiles. "cutlass" raises unless our kernel runs."""
    with nullcontext() if request.param == "torch" else tiled(request.param):
        yield CPU if request.param == "torch" else GPU


def roundings(name, dtype=torch.bfloat16):
    """Where two activations differ in their last bit, fp8 may round them to codes that are 1/16 apart."""
    return round(1 / 16 / torch.finfo(dtype).eps) if name == "fp8" else 4


def project(place, x, data, scales):
    """One expert's product with one token."""
    weight = QuantizedWeight(data[None], scales[None]).to(place.device)
    x, offsets = x[None].to(place.device, torch.bfloat16), torch.ones(1, dtype=torch.int32, device=place.device)
    return grouped_linear(x, offsets, weight, backend=place.backend)[0].float().cpu()


def test_fp8_cases(place):
    ones, x = torch.ones(32, 128).to(FP8), torch.ones(128)
    assert project(place, x, ones, torch.tensor([[0.375]])).tolist() == [48] * 32
    for token, codes, scale in (0 * x, ones, 1.0), (x, ones, 0.0), (x, torch.zeros_like(ones), 1.0):
        assert project(place, token, codes, torch.tensor([[scale]])).tolist() == [0] * 32
    for value in 1e-37, 3e38:
        assert project(place, torch.eye(128)[0] * value, ones, torch.tensor([[1.0]])).isfinite().all()
    for value in torch.nan, torch.inf:
        assert project(place, x.index_fill(0, torch.tensor(77), value), ones, torch.tensor([[1.0]])).isnan().all()
    scales = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    assert project(place, torch.eye(384)[128], torch.ones(256, 384).to(FP8), scales).tolist() == [2] * 128 + [5] * 128


def test_mxfp4_cases(place):
    def first(x, byte, scale):
        return project(place, x, torch.full((32, 16), byte).byte(), torch.full((32, 1), scale).byte())[0].item()

    eye = torch.eye(32)
    assert [first(eye[0], 0x72, 128), first(eye[1], 0x72, 128)] == [2, 12]
    assert [first(eye[0] * 2.0**100, byte, 0) for byte in (0x22, 0x11)] == [2**-27, 2**-28]
    assert first(eye[0] * 2.0**-100, 0x99, 254) == -(2**26)
    assert first(eye[0], 0x11, 255) != first(eye[0], 0x11, 255)
    memory = torch.full((32 * 90 + 64,), 0xFF, dtype=torch.uint8, device=place.device)
    scales = memory[: 32 * 90].fill_(127).view(32, 90)
    scales[1] = 0xFF
    sums = project(place, torch.ones(2880), torch.full((32, 1440), 0x22, device=place.device).byte(), scales)
    assert sums[[0, *range(2, 32)]].tolist() == [2880] * 31


def test_int4_cases(place):
    words = torch.full((32, 4), 0xFEDCBA98 - 2**32, dtype=torch.int32)
    assert [project(place, x, words, torch.ones(32, 1).bfloat16())[0] for x in torch.eye(32)[:8]] == list(range(8))
    assert project(place, torch.eye(32)[1] * 2.0**30, words, torch.full((32, 1), 2.0**-30).bfloat16())[0] == 1


def check_products(place, weight, counts, dtype=torch.bfloat16):
    """Integer rows, with a peak of 7 in each group, give one right answer. Spare rows hold NaN."""
    (_, outputs, inputs), used = weight.shape, sum(counts)
    offsets = torch.tensor(counts, device=place.device).cumsum(0).int()
    rows, d_result = (place.normal(used + 3, n, dtype=dtype, seed=n).round().clamp(-2, 2) for n in (inputs, outputs))
    rows[:, ::128] = 7
    rows[used:] = d_result[used:] = torch.nan
    result = grouped_linear(rows.requires_grad_(), offsets, weight, backend=place.backend)
    (d_rows,), matrices, first = torch.autograd.grad(result, rows, d_result), expanded(weight), 0
    assert not result[used:].any()
    assert not d_rows[used:].any()
    for expert, count in enumerate(counts):
        own, first = slice(first, first + count), first + count
        exact = rows[own].detach().double() @ matrices[expert].T
        if weight.format == "fp8":  # The rows' scale is rounded, which can tip a tie.
            torch.testing.assert_close(result[own].double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)
        else:
            assert torch.equal(result[own], exact.to(dtype))
        assert torch.equal(d_rows[own], (d_result[own].double() @ matrices[expert]).to(dtype))


@fused
@every_format
@pytest.mark.parametrize("tiling", QUANTIZED_TILINGS)
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs"),
    [
        ([1], 32, 32),
        ([0, 37, 0, 8, 9, 1, 5], 2880, 224),
        (list(range(1, 132, 7)), 160, 544),
        ([1500, 0, 257], 1184, 2336),
    ],
    ids=["smallest", "few", "every_length", "bands"],
)
def test_products_are_exact(name, tiling, counts, inputs, outputs):
    with tiled(tiling):
        check_products(GPU, random_weight(name, len(counts), outputs, inputs, device="cuda"), counts)


@every_format
@pytest.mark.parametrize("where", [CPU, pytest.param(GPU, marks=FUSED)], ids=["torch", "cutlass"])
@given(
    st.lists(st.integers(0, 11) | st.integers(0, 200), min_size=1, max_size=9),
    st.tuples(st.integers(1, 9), st.integers(1, 21)),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.booleans(),
)
def test_products_of_any_shape_are_exact(name, where, counts, groups, dtype, flag):
    """For fp8, `flag` gives the halves their own e8m0 scales. For int4 it gives float16 tokens bfloat16 scales."""
    halves, outputs = flag and name == "fp8", 32 * groups[0] * (1 + flag)
    options = {"device": where.device, "dtype": torch.bfloat16 if flag else dtype, "halves": halves}
    weight = random_weight(name, len(counts), outputs, 32 * groups[1], **options)
    if halves:
        weight = QuantizedWeight(weight.data, (weight.scales.log2() + 127).to(torch.uint8), halves=True)
    check_products(where, weight, counts, dtype)


@fused
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tiling", ["short", "longest"])
def test_the_kernel_rounds_activations_as_the_reference_does(dtype, tiling):
    """Every mantissa is some row's peak."""
    rows = GPU.normal(1024, 128, dtype=torch.float32).clamp(-3, 3) / 4
    rows[:, 5] = 1 + torch.arange(1024) / 1024
    rows, offsets = rows.to(dtype), torch.tensor([1024], dtype=torch.int32, device="cuda")
    identity = QuantizedWeight(torch.eye(128)[None].to(FP8), torch.ones(1, 1, 1)).to("cuda")
    with tiled(tiling):
        assert torch.equal(
            grouped_linear(rows, offsets, identity, backend="cutlass"), formats.round_activations(rows).to(dtype)
        )


@fused
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["mxfp4", "int4"])
def test_every_code_and_scale_widens_as_dequantize_does(name, dtype):
    weight = random_weight(name, 1, 256, 128, device="cuda", dtype=dtype)
    if name == "mxfp4":
        weight.scales[0] = torch.arange(256).clamp(max=252 if dtype == torch.bfloat16 else 140)[:, None]
    else:
        weight.scales.copy_(
            GPU.normal(1, 256, 4, dtype=dtype) * 2 ** torch.linspace(-20, 3, 256, device="cuda")[:, None]
        )
    for tiling, size in ("short", 128), ("longest", 128), ("longest", 256):
        eye, offsets = torch.eye(size, dtype=dtype, device="cuda"), torch.tensor([size], device="cuda").int()
        with tiled(tiling):
            if size == 128:
                got = grouped_linear(eye, offsets, weight, backend="cutlass").T
            else:
                got = linear.input_gradient(eye, offsets, weight.data, weight.scales, False)
        assert torch.equal(got, weight.dequantize(dtype)[0])


@every_format
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "relu2", GPT_OSS], ids=str)
@pytest.mark.parametrize(("bias", "weigh_inputs"), [(False, False), (True, False), (True, True)])
def test_every_activation_and_the_gradients(place, name, activation, bias, weigh_inputs):
    routing = place.routing(99, 3, 5, keep=0.7)
    routing = routing.replace(weights=2 ** (3 * routing.weights).floor() / 4)
    layer = quantized_layer(place, routing, name, 160, 352, activation=activation, bias=bias, weigh_inputs=weigh_inputs)
    check_layer(place, layer, roundings(name))


@pytest.mark.parametrize("intermediate", [32, 96, 192])
@pytest.mark.parametrize("halves", [False, True])
def test_fp8_halves_with_and_without_their_own_scales(place, intermediate, halves):
    layer = quantized_layer(place, place.routing(37, 2, 3), "fp8", 64, intermediate, halves=halves)
    y = check_layer(place, layer, roundings("fp8"))
    if halves:  # As a checkpoint gives it, with nothing said.
        plain = QuantizedWeight(layer.up_proj.data, layer.up_proj.scales)
        assert torch.equal(type(layer)(*layer._replace(up_proj=plain)).run(place.backend), y)


@pytest.mark.parametrize(("up", "down"), [("fp8", None), ("fp8", "int4"), ("mxfp4", "fp8")])
def test_each_projection_has_a_format_of_its_own(place, up, down):
    check_layer(place, quantized_layer(place, place.routing(37, 2, 3), up, down=down), roundings("fp8"))


@every_format
def test_float32_biases_are_rounded_as_a_cast_would(place, name):
    layer = quantized_layer(place, place.routing(37, 2, 3), name, activation=GPT_OSS, bias=True)
    wide = [(each.detach().float() * 1.001).requires_grad_() for each in layer[4:6]]
    results = []
    for up_bias, down_bias in wide, [each.bfloat16() for each in wide]:
        y = type(layer)(*layer._replace(up_bias=up_bias, down_bias=down_bias)).run(place.backend)
        results.append([y, *torch.autograd.grad(y.sum(), wide)])
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(*results, rtol=2**-8, atol=0)


@fused
@every_format
@pytest.mark.parametrize("activation", ["swiglu", "relu2", GPT_OSS], ids=str)
def test_a_token_gets_the_same_bits_in_any_batch_and_tiling(name, activation):
    routing = GPU.routing(1031, 4, 8, keep=0.9)
    layer = quantized_layer(GPU, routing, name, 672, 544, activation=activation, bias=activation == GPT_OSS, trained=())
    options = {"activation": activation, "up_bias": layer.up_bias, "down_bias": layer.down_bias, "backend": "cutlass"}
    x = GPU.normal(1031, 672).masked_fill(layer.x.isnan(), torch.nan)  # Off the grid, so that sums round.

    def run(part):
        some = Routing(routing.weights[part], routing.indices[part], 8, routing.kept[part])
        return apply_experts(x[part], some, layer.up_proj, layer.down_proj, **options)

    y = run(slice(None))
    assert y.isfinite().all()
    for part in slice(0, 1), slice(500, 537), slice(900, 1031):
        assert torch.equal(run(part), y[part])
    for tiling in QUANTIZED_TILINGS:
        with tiled(tiling):
            assert torch.equal(run(slice(None)), y)
            assert torch.equal(run(slice(7, 20)), y[7:20])


@fused
@every_format
@pytest.mark.parametrize("tokens", [12, 64, 150, 1500])
def test_overlapping_the_projections_changes_no_bit(name, tokens, monkeypatch):
    """The calls share their scratch memory, so a tile that started too early would read the last call's rows."""
    routing = GPU.routing(tokens, 4, 96, keep=0.9)
    layer = quantized_layer(GPU, routing, name, 1184, 544, trained=())
    batches = [GPU.normal(tokens, 1184) * scale for scale in (1, -2, 0.5)] * 4

    def run(overlaps):
        monkeypatch.setattr(tiling_rules, "overlaps", lambda *_: overlaps)
        with without_cached_launches():
            return [apply_experts(x, routing, layer.up_proj, layer.down_proj, backend="cutlass") for x in batches]

    assert torch.equal(torch.stack(run(True)), torch.stack(run(False)))


@fused
@every_format
@pytest.mark.parametrize("tiling", ["narrow", "middle"])
@pytest.mark.parametrize("draws", [False, True])
def test_taking_several_tiles_at_a_time_changes_no_bit(name, tiling, draws):
    """The down projection has seven tiles of outputs, so the last run is short."""
    routing = GPU.routing(700, 4, 96, keep=0.9)
    layer = quantized_layer(GPU, routing, name, 1568, 256, trained=())
    results = []
    for run in 1, 2, 4:
        with tiled(tiling, run=run, draws=draws):  # The factor keeps a skipped tile from finding the last call's rows.
            apply_experts(layer.x * 3, routing, layer.up_proj, layer.down_proj, backend="cutlass")
            results.append(layer.run("cutlass"))
    assert all(torch.equal(each, results[0]) for each in results[1:])


@fused
@every_format
def test_the_backward_pass_expands_a_few_experts_at_a_time(name, monkeypatch):
    layer = quantized_layer(GPU, GPU.routing(199, 3, 7, keep=0.8), name, bias=True)
    whole = torch.autograd.grad(layer.run("cutlass").sum(), layer.leaves)
    monkeypatch.setattr(linear, "_MOST_EXPANDED_BYTES", 3 * 2 * 160 * 96)
    assert all(map(torch.equal, torch.autograd.grad(layer.run("cutlass").sum(), layer.leaves), whole))


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("tokens", [1, 199])
@pytest.mark.parametrize("other_card", [False, True])
def test_a_captured_graph_sees_copy(name, tokens, other_card):
    layer = quantized_layer(GPU, GPU.routing(tokens, 2, 4), name, trained=())
    with as_on_other_cards() if other_card else nullcontext():
        layer.run("auto")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer.run("auto")
        layer.down_proj.copy_(random_weight(name, 4, 160, 96, seed=9))
        graph.replay()
    expected = layer.loop()
    assert (y - expected).abs().max() <= 0.05 * expected.abs().max()


@every_format
@pytest.mark.parametrize("where", [CPU, pytest.param(GPU, marks=FUSED)], ids=["torch", "cutlass"])
def test_it_compiles_whole(name, where):
    torch.compiler.reset()
    compiled = torch.compile(
        apply_experts, fullgraph=True, dynamic=True, backend="inductor" if where == GPU else "aot_eager"
    )
    for tokens in 7, 37:
        layer = quantized_layer(where, where.routing(tokens, 3, 4), name)
        arguments = layer.x, layer.routing.replace(weights=layer.weights), layer.up_proj, layer.down_proj
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            y = compiled(*arguments, backend=where.backend)
        results = ((each, *torch.autograd.grad(each.sum(), layer.leaves)) for each in (y, layer.run(where.backend)))
        assert all(map(torch.equal, *results))


@fused
@every_format
def test_weights_past_two_billion_bytes(name):
    one = random_weight(name, 1, 4096, 8192, device="cuda")
    data, scales = (each.new_empty(130, *each.shape[1:]) for each in (one.data, one.scales))
    data[-1], scales[-1] = one.data[0], one.scales[0]
    for count in 2, 2000:
        rows, offsets = GPU.normal(count, 8192), torch.tensor([0] * 129 + [count], device="cuda").int()
        last = grouped_linear(rows, offsets, QuantizedWeight(data, scales), backend="cutlass")
        assert torch.equal(last, grouped_linear(rows, offsets[-1:], one, backend="cutlass"))


def test_autocast_casts_the_tokens_and_leaves_the_weights():
    layer = quantized_layer(CPU, CPU.routing(9, 2, 3), "fp8")
    with torch.autocast("cpu", torch.bfloat16):
        y = apply_experts(layer.x.float(), layer.routing, layer.up_proj, layer.down_proj)
    assert torch.equal(y, layer.run("torch"))
