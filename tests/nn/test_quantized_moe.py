"""`MoE` on quantised weights: assigning, casting, saving, compiling and sharding them."""

import copy
import io
import weakref

import manual
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from lookups import looked_up, prebuilt
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils

import moe_gate
from moe_gate import Activation, MoE, QuantizedWeight, SwiGLUExperts, TopKGate, apply_experts, quantize_experts

HIDDEN, EXPERTS, FORMATS = 64, 8, ["fp8", "mxfp4", "int4"]
every_format = pytest.mark.parametrize("name", FORMATS)
on_cpu_and_kernels = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])]
)


def make(name=None, device="cpu", dtype=torch.bfloat16, intermediate=96, seed=0, **options):
    """With 96, fp8's scales have one shape with halves and without. On a GPU the experts run our kernels or raise."""
    torch.manual_seed(seed)
    gate = TopKGate(HIDDEN, EXPERTS, 2, backend="torch", device=device, dtype=dtype)
    layer = MoE(gate, intermediate, **{"backend": "cutlass" if device == "cuda" else "auto"} | options)
    if name:
        assert quantize_experts(layer, name) == ["experts"]
    return layer


def tokens(device="cpu", dtype=torch.bfloat16):
    return torch.randn(12, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def random_weight(name, *shape, device="cpu", dtype=torch.bfloat16, halves=False, seed=0):
    floats = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 8
    return QuantizedWeight.quantize(floats.to(device, dtype), name, halves=halves)


def weights(layer):
    return [getattr(layer.experts, name).dequantize(torch.float64) for name in layer.experts.projection_names()]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def distance(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


@on_cpu_and_kernels
@every_format
@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_an_assigned_weight_is_read_in_place_and_frees_the_old_one(name, activation, device):
    layer, x = make(None, device, activation=activation), tokens(device)
    given_weights = []
    for key, shape in layer.experts.projection_shapes().items():
        old = weakref.ref(getattr(layer.experts, key))
        given_weights.append(random_weight(name, *shape, device=device, halves=name == "fp8" and key == "gate_up_proj"))
        setattr(layer.experts, key, given_weights[-1])
        assert old() is None
        assert getattr(layer.experts, key).data.data_ptr() == given_weights[-1].data.data_ptr()
    assert_same(layer(x), apply_experts(x, layer.gate(x), *given_weights, activation=activation, backend=layer.backend))
    assert sum(each.nbytes for each in layer.experts.parameters()) == sum(each.nbytes for each in given_weights)


@on_cpu_and_kernels
@every_format
def test_outputs_and_gradients_are_near_those_of_the_dequantised_layer(name, device):
    ours, plain, results = make(name, device, bias=True), make(None, device, bias=True, backend="torch"), []
    for key in "gate_up_proj", "down_proj":
        setattr(plain.experts, key, nn.Parameter(getattr(ours.experts, key).dequantize()))
    for layer in ours, plain:
        y = layer(x := tokens(device).requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x, layer.gate.weight, layer.experts.gate_up_proj_bias], x)])
    assert max(map(distance, *results)) < (0.1 if name == "fp8" else 0.03)


def test_the_layer_neither_keeps_nor_reads_memory_that_its_parameters_have_left():
    layer, other = make("fp8"), make("fp8", seed=1)
    layer(tokens())
    for ours, theirs in zip(layer.parameters(), other.parameters(), strict=True):
        ours.data = theirs.data.clone()
    assert_same(layer(tokens()), other(tokens()))
    view = weakref.ref(layer.experts.down_proj)
    layer.cpu()
    assert view() is None


def test_a_parameter_makes_the_projection_trainable_again():
    layer = make("int4")
    layer.experts.down_proj = nn.Parameter(layer.experts.down_proj.dequantize())
    layer(tokens()).sum().backward()
    assert layer.experts.down_proj.grad.any()
    assert set(layer.experts.state_dict()) == {"gate_up_proj_int4", "gate_up_proj_scales_bfloat16", "down_proj"}


def test_a_weight_that_does_not_fit_is_refused_and_the_old_one_stays():
    layer = make()
    before = layer(tokens())
    with pytest.raises(ValueError, match=r"must be \[8, 64, 96\]"):
        layer.experts.down_proj = random_weight("fp8", EXPERTS, 96, 64)
    with pytest.raises(ValueError, match="not to 'up_proj'"):
        layer.experts.up_proj = random_weight("fp8", EXPERTS, 96, 64)
    assert_same(layer(tokens()), before)


@pytest.mark.parametrize(
    ("activation", "halves"), [("swiglu", True), (Activation(interleaved=True), False), ("gelu", False)]
)
def test_only_a_gate_that_lies_before_the_up_matrix_is_tiled_by_halves(activation, halves):
    experts = make("fp8", activation=activation, intermediate=192).experts
    assert getattr(experts, experts.projection_names()[0]).halves is halves


@given(st.sampled_from([*FORMATS, "halves", "e8m0", "float16"]), st.sampled_from(["fresh", "meta", "quantised"]))
def test_a_state_dict_comes_back_whole(kind, target):
    safetensors = pytest.importorskip("safetensors.torch")
    name = {"halves": "fp8", "e8m0": "fp8", "float16": "int4"}.get(kind, kind)
    layers = [make(seed=seed) for seed in (0, 1)]
    for seed, layer in enumerate(layers[: 1 + (target == "quantised")]):
        dtype = torch.float16 if kind == "float16" else torch.bfloat16
        weight = random_weight(name, EXPERTS, 192, HIDDEN, halves=kind == "halves", dtype=dtype, seed=seed)
        if kind == "e8m0":
            weight = QuantizedWeight(weight.data, weight.scales.to(torch.float8_e8m0fnu), halves=False)
        layer.experts.gate_up_proj = weight
    source, layer = layers[0], layers[1].to("meta" if target == "meta" else "cpu")
    places = [each.data_ptr() for each in layer.parameters()]
    layer.load_state_dict(safetensors.load(safetensors.save(source.state_dict())), assign=target == "meta")
    assert layer.experts.gate_up_proj.halves is (kind == "halves")
    assert_same(*(each.experts.gate_up_proj.dequantize(torch.float64) for each in (layer, source)))
    assert_same(layer(tokens()), source(tokens()))
    assert target != "quantised" or places == [each.data_ptr() for each in layer.parameters()]


@every_format
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_float_checkpoint_is_quantised_as_it_is_loaded(name, device):
    layer, saved = make(name, device, seed=1), make().state_dict()
    layer.load_state_dict(saved, assign=device == "meta")
    assert_same(weights(layer), weights(make(name)))
    assert "experts.down_proj" in saved


def test_a_checkpoint_that_would_be_cast_or_misread_is_refused():
    saved, plain = make("fp8").state_dict(), make()
    with pytest.raises(ValueError, match="fp8 with float32 scales in halves in the checkpoint, and int4"):
        make("int4").load_state_dict(saved)
    with pytest.raises(ValueError, match=r"gate_up_proj_fp8 is torch.bfloat16 .* must be torch.uint8"):
        plain.load_state_dict({key: each.bfloat16() for key, each in saved.items()})
    with pytest.raises(ValueError, match=r"must be torch.uint8 \[8, 192, 64\]"):
        plain.load_state_dict(make("fp8", intermediate=32).state_dict())
    with pytest.raises(
        ValueError, match=r"down_proj_fp8 is torch.uint8 \[4, 64, 96\]"
    ):  # The first projection is sound.
        plain.load_state_dict(saved | {"experts.down_proj_fp8": saved["experts.down_proj_fp8"][:4]})
    assert_same(plain.experts.state_dict(), make().experts.state_dict())


@pytest.mark.parametrize(("name", "scales"), [("fp8", torch.float32), ("fp8", torch.bfloat16), ("mxfp4", None)])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_the_state_dict_of_transformers_fp8_experts_loads(name, scales, is_quantised):
    source, layer, saved = make(name), make(name if is_quantised else None, seed=1), make().state_dict()
    for key in source.experts.projection_names():
        weight = getattr(source.experts, key)
        weight.scales.copy_(weight.scales.to(scales))
        saved |= {f"experts.{key}": weight.data, f"experts.{key}_scale_inv": weight.scales.to(scales)}
    layer.load_state_dict(saved)
    assert_same(layer.state_dict(), source.state_dict())


@pytest.mark.parametrize("way", ["quantize_experts", "load_state_dict"])
def test_a_layer_that_was_quantised_in_inference_mode_trains(way):
    layer, source, x = make(), make("int4"), tokens().requires_grad_()
    with torch.inference_mode():
        quantize_experts(layer, "int4") if way == "quantize_experts" else layer.load_state_dict(source.state_dict())
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (layer, source)))


@every_format
def test_casts_reach_neither_the_weights_nor_a_float32_bias(name):
    layer = make(name, dtype=torch.float32, bias=True)
    y, before = layer(tokens(dtype=torch.float32)), copy.deepcopy(layer.experts.state_dict())
    y.sum().backward()
    with torch.autocast("cpu"):
        assert layer(tokens(dtype=torch.float32)).dtype == torch.bfloat16
    for dtype in torch.float16, torch.bfloat16:
        assert layer.to(dtype)(tokens(dtype=dtype)).dtype == layer.gate.weight.dtype == dtype
        assert_same(layer.experts.state_dict(), before)
        assert layer.experts.down_proj_bias.grad.dtype == torch.float32
    layer.type(torch.float16).to(memory_format=torch.channels_last)  # The first casts integers too.
    torch.testing.assert_close(layer.experts.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert layer.experts.token_dtype == torch.float16


@every_format
def test_copies_and_moves(name):
    layer, file = make(name), io.BytesIO()
    with torch.inference_mode():
        layer(tokens())
    layer(tokens().requires_grad_()).sum().backward()
    torch.save(layer, file)
    for other in copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same(other(tokens()), layer(tokens()))
        assert other.to("meta").experts.down_proj.device.type == "meta"
        other.to_empty(device="cpu").reset_parameters()
        assert 0.8 < weights(other)[1].std() / weights(layer)[1].std() < 1.25


AVERAGES = {
    "swa": ({}, [1 / 3, 1 / 3, 1 / 3]),
    "swa at once": ({"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()}, [1 / 3, 1 / 3, 1 / 3]),
    "ema": ({"avg_fn": swa_utils.get_ema_avg_fn(0.9)}, [0.81, 0.09, 0.1]),
    "ema at once": ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}, [0.81, 0.09, 0.1]),
}


@every_format
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", AVERAGES)
def test_averaged_model_averages_what_trains_and_keeps_the_quantised_weights(name, use_buffers, kind):
    (options, shares), layer = AVERAGES[kind], make(name, dtype=torch.float32, bias=True)
    average, names = swa_utils.AveragedModel(layer, use_buffers=use_buffers, **options), list(layer.state_dict())
    for step in range(3):
        layer.experts.down_proj_bias.data.fill_(step)
        average.update_parameters(layer)
    assert_same(weights(average.module), weights(make(name, dtype=torch.float32, bias=True)))
    assert average.module.experts.down_proj_bias.detach().unique().item() == pytest.approx(shares[1] + 2 * shares[2])
    assert list(layer.state_dict()) == list(average.module.state_dict()) == names


def test_averaged_model_follows_replaced_weights_and_refuses_another_format():
    layer, late = make("int4"), make()
    average, early = swa_utils.AveragedModel(layer), swa_utils.AveragedModel(late)
    for seed in 0, 1:
        layer.load_state_dict(make("int4", seed=seed).state_dict())
        average.update_parameters(layer)
        assert_same(weights(average.module), weights(layer))
    quantize_experts(late, "fp8")
    with pytest.raises(ValueError, match="quantise before making the AveragedModel"):
        early.update_parameters(late)
    assert_same(early.module.state_dict(), make().state_dict())


@on_ranks
def test_averaged_model_keeps_sharded_quantised_weights(world):
    layer = make("int4", world.device, expert_group=world.mesh())
    average = swa_utils.AveragedModel(layer, avg_fn=swa_utils.get_ema_avg_fn(0.9))
    for _ in range(2):
        average.update_parameters(layer)
    assert_same(weights(average.module), weights(layer))


def through_a_file(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_the_meta_device(layer, assign):
    other = copy.deepcopy(layer).to("meta")
    other = other if assign else other.to_empty(device="cpu")
    torch.save(layer.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    return other


@every_format
@pytest.mark.parametrize("way", ["parameters", "data", "assignment", "state_dict"])
@torch.no_grad()
def test_an_average_written_by_hand_keeps_the_weights_or_raises(name, way):
    def average_into(ema, model):
        pairs = [each.experts.state_dict(keep_vars=way != "state_dict").values() for each in (ema, model)]
        for old, new in zip(*pairs, strict=True):
            if way == "assignment":
                old.data = 0.999 * old.data + 0.001 * new.data
            else:
                (old.data if way == "data" else old).copy_(0.999 * old + 0.001 * new)

    layer = make(name)
    for ema in copy.deepcopy(layer), through_a_file(layer), *(through_the_meta_device(layer, each) for each in (0, 1)):
        average_into(ema, layer)
        with pytest.raises(ValueError, match="same quantised weights"):
            average_into(ema, make(name, seed=1))
        assert_same(weights(ema), weights(layer))


def test_the_quantised_weights_stay_frozen_when_the_whole_layer_is_made_trainable():
    layer = make("fp8", bias=True).requires_grad_(False).requires_grad_()
    trained = {name for name, each in layer.named_parameters() if each.requires_grad}
    assert trained == {"gate.weight", "experts.gate_up_proj_bias", "experts.down_proj_bias"}


@every_format
def test_it_exports_and_runs_on_given_parameters(name):
    layer, other, x = make(name), make(name, seed=1), tokens()
    assert_same(torch.export.export(layer, (x,)).module()(x), layer(x))
    assert_same(torch.func.functional_call(layer, other.state_dict(), x), other(x))


@on_cpu_and_kernels
@every_format
def test_it_compiles_whole(name, device):
    torch.compiler.reset()
    layer, results = make(name, device), []
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        y = run(x := tokens(device).requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x], x)])
    assert max(map(distance, *results)) < 0.02


@pytest.mark.gpu
@pytest.mark.hopper
@torch.no_grad()
def test_inductor_reads_the_stored_bytes_as_fp8():
    torch.compiler.reset()
    layer, x = make("fp8", "cuda"), tokens("cuda")
    assert_same(torch.compile(layer.experts, fullgraph=True)(x, layer.gate(x)), layer.experts(x, layer.gate(x)))


@pytest.mark.gpu
@pytest.mark.hopper
@every_format
@torch.no_grad()
def test_a_captured_graph_sees_a_loaded_checkpoint(name):
    layer, other, x, graph = make(name, "cuda"), make(name, "cuda", seed=1), tokens("cuda"), torch.cuda.CUDAGraph()
    routing = layer.gate(x)
    before = layer.experts(x, routing)
    with torch.cuda.graph(graph):
        y = layer.experts(x, routing)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same(y, other.experts(x, routing))
    assert not torch.equal(y, before)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prebuild_follows_the_format_and_later_casts(name, dtype):
    layer = make(name, bias=True).to(dtype)
    built = prebuilt(layer)
    assert built == looked_up(lambda: layer(tokens(dtype=dtype)))
    assert any(name in each.name for each in built)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: make(intermediate=48), "1.experts: down_proj has shape .* multiples of 32"),
        (lambda: make("int4"), "is int4 already"),
        (lambda: MoE(TopKGate(HIDDEN, EXPERTS, 2), experts=nn.Identity()), "not SwiGLUExperts"),
        (lambda: make().apply(lambda m: [each.data.fill_(torch.inf) for each in m.parameters()]), "an infinity"),
        (lambda: prune.identity(make().experts, "down_proj"), "down_proj is computed from other parameters"),
        (lambda: parametrize.register_parametrization(make().experts, "down_proj", nn.Identity()), "parametrisation"),
    ],
)
def test_nothing_is_quantised_unless_all_can_be(layer, cause):
    model = nn.Sequential(make(), layer())
    with pytest.raises(ValueError, match=cause):
        quantize_experts(model, "fp8")
    assert_same(model[0].state_dict(), make().state_dict())


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@every_format
def test_fully_shard_casts_only_the_floats(name):
    layer, policy = make(name, dtype=torch.float32), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    expected = copy.deepcopy(layer).bfloat16()(tokens())
    ignored = set(layer.experts.parameters()) if torch.__version__ < "2.13" else None  # It cannot shard integers.
    with manual.one_rank():
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        y = fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=ignored)(tokens())
        y.sum().backward()
        assert_same(y, expected)
        with pytest.raises(ValueError, match="quantise first"):
            quantize_experts(fully_shard(make(), mesh=mesh), name)


@every_format
@on_ranks
def test_expert_group_before_and_after_quantising(world, name):
    device, options = world.device, {"bias": True, "dtype": torch.float32}
    whole, x = make(name, device, **options).bfloat16(), tokens(device).requires_grad_()
    after = make(name, device, expert_group=world.mesh(), **options).bfloat16()
    before = MoE(whole.gate, experts=copy.deepcopy(whole.experts), expert_group=world.mesh(), backend=whole.backend)
    assigned = make(None, device, expert_group=world.mesh(), **options)
    assigned.experts.gate_up_proj, assigned.experts.down_proj = whole.experts.gate_up_proj, after.experts.down_proj
    expected = [y := whole(x), *torch.autograd.grad(y, [x], x)]
    for layer in before, after, assigned.bfloat16():
        assert_same(weights(layer), [each.chunk(world.size)[world.rank] for each in weights(whole)])
        y = layer(x)
        assert max(map(distance, [y, *torch.autograd.grad(y, [x], x)], expected)) < 0.02
    with pytest.MonkeyPatch.context() as patch:
        seen = []
        patch.setattr("moe_gate.nn.moe.experts.apply_experts", lambda x, *_, up_bias, **__: seen.append(up_bias) or x)
        after(x)
    assert seen[0].dtype == torch.float32
    for layer in whole, after:
        torch.manual_seed(5)
        layer.experts.reset_parameters()
    assert_same(weights(after), [each.chunk(world.size)[world.rank] for each in weights(whole)])


@on_ranks
def test_a_sharded_checkpoint_loads_on_any_mesh(world, tmp_path):
    sharded = make("fp8", world.device, expert_group=world.mesh())
    dcp.save(sharded.state_dict(), checkpoint_id=tmp_path)
    whole = make("fp8", world.device, seed=1)
    dcp.load(whole.state_dict(), checkpoint_id=tmp_path)
    assert_same(weights(whole), weights(make("fp8", world.device)))
    floats = make(None, world.device, expert_group=world.mesh()).state_dict()
    for name, saved in (None, sharded.state_dict()), ("fp8", floats):
        layer = make(name, world.device, expert_group=world.mesh(), seed=1)
        layer.load_state_dict(saved)
        assert_same(weights(layer), weights(sharded))


def test_the_experts_alone_can_be_quantised():
    experts = SwiGLUExperts(32, 2, 32)
    assert moe_gate.quantize_experts(experts, "mxfp4") == [""]
    assert "down_proj=mxfp4" in repr(experts)
