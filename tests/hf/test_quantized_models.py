"""Quantised experts in transformers: `quantize_experts`, `FP8Experts`, `experts_implementation` and gpt-oss."""

import copy
import functools
import json
import pickle
import subprocess
import sys

import pytest
import torch
from lookups import looked_up, prebuilt
from ranks import on_ranks, only
from test_patch_models import IDS, assert_close, tiny, transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_gate
from moe_gate import QuantizedWeight, cli, jit, quantize_experts
from moe_gate.hf.experts import activations

FORMATS = ["fp8", "mxfp4", "int4"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def device(request):
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The up projection of each call of `apply_experts`. On a GPU such a call runs our kernels or raises."""
    calls = []

    def counted(x, routing, up_proj, *rest, **options):
        calls.append(up_proj)
        options |= {"backend": "cutlass"} if x.is_cuda else {}
        return moe_gate.apply_experts(x, routing, up_proj, *rest, **options)

    def insisting(rows, *rest, lora, backend):
        return moe_gate.grouped_linear(rows, *rest, lora=lora, backend="cutlass" if rows.is_cuda else backend)

    monkeypatch.setattr("moe_gate.hf.experts.call.grouped_linear", insisting)
    for module in "experts.call", "models.llama4":
        monkeypatch.setattr(f"moe_gate.hf.{module}.apply_experts", counted)
    return calls


def dtype_on(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def small(name, device="cpu", **settings):
    return tiny(name, **SIZES | {"moe_intermediate_size": 96} | settings).to(device, dtype_on(device))


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def assert_near(got, expected, name=None):
    """fp8 rounds the activations too."""
    bound = 0.2 if name == "fp8" else 0.04 if got.dtype == torch.bfloat16 else 1e-5
    assert (got.float() - expected.float()).norm() < bound * expected.float().norm()


def logits_and_gradients(model):
    """Of the embeddings, the attention and the router."""
    logits = model(IDS.to(model.device), use_cache=False).logits
    ends = "embed_tokens.weight", "v_proj.weight", "router.weight", "mlp.gate.weight"
    leaves = [each for name, each in model.named_parameters() if name.endswith(ends)]
    assert len(leaves) == 3
    return logits, *torch.autograd.grad(logits.float().square().mean(), leaves)


def dequantised(stock, quantised):
    """`stock`, with the weights that `quantised` holds."""
    for key in "gate_up_proj", "down_proj":
        floats = getattr(experts_of(quantised), key).dequantize(stock.dtype)
        getattr(experts_of(stock), key).data.copy_(floats.mT if experts_of(quantised).stores_transposed() else floats)
    return stock


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_a_quantised_model_is_the_stock_one_on_rounded_weights(family, name, device, calls):
    stock, ours = small(family, device), small(family, device)
    (found,) = quantize_experts(ours, name)
    weight, original = ours.get_submodule(found).gate_up_proj, experts_of(stock).gate_up_proj
    assert weight.halves is (name == "fp8" and family != "gpt_oss")
    original = original if family == "mixtral" else original.mT
    assert (weight.dequantize() - original).norm() < 0.15 * original.norm()
    assert sum(each.nbytes for each in experts_of(ours).parameters()) < 0.6 * 1.5 * original.nbytes
    calls.clear()
    for got, expected in zip(logits_and_gradients(ours), logits_and_gradients(dequantised(stock, ours)), strict=True):
        assert_near(got, expected, name)
    assert [each.format for each in calls] == [name]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_quantised_experts_outlast_undo_pickling_and_loading(family):
    model, other = small(family), small(family, initializer_range=1.0).to("meta")
    report = moe_gate.patch(model, experts=True)
    quantize_experts(model, "int4")
    expected = model(IDS).logits
    assert not moe_gate.patch(model, experts=True).skipped
    report.undo()
    assert_close(model(IDS).logits, expected)
    assert_close(pickle.loads(pickle.dumps(model))(IDS).logits, expected)
    quantize_experts(other, "int4")
    for saved in model.state_dict(), small(family).state_dict():
        other.load_state_dict(saved, assign=True)
        assert_close(experts_of(other).state_dict(), experts_of(model).state_dict(), rtol=0, atol=0)


def test_experts_that_cannot_be_quantised_are_named():
    with pytest.raises(ValueError, match=r"layers\.0\..*experts interface"):
        quantize_experts(small("jetmoe"), "fp8")
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts: .* multiples of 32"):
        quantize_experts(tiny("mixtral"), "fp8")
    with pytest.raises(ValueError, match="quantised already"):
        quantize_experts(fp8_pair()[1], "int4")
    with pytest.raises(ValueError, match="no experts"):
        quantize_experts(small("mixtral").lm_head, "fp8")


def assert_comes_back(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded = type(model).from_pretrained(folder)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    return loaded


@pytest.mark.parametrize(
    ("family", "name"),
    [("mixtral", "fp8"), ("mixtral", "mxfp4"), ("qwen3_moe", "int4"), ("gpt_oss", "fp8"), ("gpt_oss", "int4")]
    + [(family, "fp8") for family in ("llama4_text", "granitemoe", "deepseek_v3", "ernie4_5_moe")],
)
def test_a_quantised_model_is_saved_and_loaded_bit_for_bit(family, name, tmp_path):
    small(family, num_hidden_layers=2).bfloat16().save_pretrained(tmp_path)
    quantize_experts(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path), name)
    loaded = assert_comes_back(model, tmp_path / "first", max_shard_size="100KB")
    loaded = assert_comes_back(loaded, tmp_path / "second")
    assert_close(loaded(IDS).logits, model(IDS).logits, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_model_that_is_quantised_in_parts_comes_back_with_or_without_its_head(family, tmp_path):
    model = small(family, num_hidden_layers=3)
    quantize_experts(model.model.layers[0], "mxfp4")
    quantize_experts(model.model.layers[2].mlp.experts, "int4")
    assert_comes_back(model.bfloat16(), tmp_path)  # gpt-oss's biases stay in float32.
    assert_close(
        transformers.AutoModel.from_pretrained(tmp_path).state_dict(), model.model.state_dict(), rtol=0, atol=0
    )


def test_a_model_that_shares_the_configuration_is_saved_as_before(tmp_path):
    model = small("mixtral")
    other, before = type(model)(model.config), model.config.to_dict()
    quantize_experts(model, "fp8")
    loaded = assert_comes_back(model, tmp_path / "quantised")
    assert model.config is other.config and model.config.to_dict() == before
    for each in other, type(model)(loaded.config):
        assert isinstance(experts_of(assert_comes_back(each, tmp_path)).down_proj, torch.nn.Parameter)
        assert "moe_gate" not in (tmp_path / "config.json").read_text()


def test_no_checkpoint_loads_with_random_experts(tmp_path):
    from safetensors.torch import load_file, save_file

    quantize_experts(model := small("mixtral"), "fp8")
    model.save_pretrained(tmp_path)
    code = f"""
import pytest, transformers
with pytest.raises(ValueError, match="moe_gate"):
    transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
import moe_gate
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
assert model.model.layers[0].mlp.experts.down_proj.format == "fp8"
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if "down_proj_scales" not in key}, file, {"format": "pt"})
    with pytest.raises(ValueError, match="down_proj is not in the checkpoint"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(("family", "name"), [("mixtral", "fp8"), ("llama4_text", "int4"), ("gpt_oss", "mxfp4")])
def test_a_configuration_without_the_mark_is_refused_until_the_mark_is_put_back(family, name, tmp_path):
    quantize_experts(model := small(family), name)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantised in the checkpoint, but not in the configuration"):
        type(model).from_pretrained(tmp_path, config=model.config)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="was overwritten, add") as error:
        type(model).from_pretrained(tmp_path)
    remedy = json.loads("{" + str(error.value).partition(", add ")[2].removesuffix(" to it") + "}")
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | remedy))
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_of_floats_that_was_made_from_a_marked_configuration_comes_back(tmp_path):
    quantize_experts(model := small("mixtral"), "fp8")
    model.save_pretrained(tmp_path)
    fresh = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert isinstance(experts_of(assert_comes_back(fresh, tmp_path / "floats")).down_proj, torch.nn.Parameter)


@only("gloo2")
@on_ranks
def test_the_expert_parallelism_of_transformers_is_refused_for_weights_that_it_would_leave_whole(world, tmp_path):
    from transformers.distributed import DistributedConfig

    quantize_experts(model := small("mixtral"), "int4")
    model.save_pretrained(tmp_path)
    torch.distributed.barrier()
    loaded = type(model).from_pretrained(tmp_path, distributed_config=DistributedConfig(tp_size=2))
    assert_close(loaded(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="cannot divide them"):
        type(model).from_pretrained(
            tmp_path, distributed_config=DistributedConfig(tp_size=2, enable_expert_parallel=True)
        )


def test_a_model_with_two_methods_of_quantisation_is_not_saved(tmp_path):
    quantize_experts(model := small("mixtral"), "fp8")
    model.hf_quantizer = transformers.quantizers.AutoHfQuantizer.from_config(transformers.FineGrainedFP8Config())
    with pytest.raises(ValueError, match="only one method"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [True, False])
def test_an_adapter_trains_through_quantised_experts_and_is_saved(wrap, device, calls, tmp_path):
    peft, model = pytest.importorskip("peft"), small("mixtral", device)
    quantize_experts(model, "mxfp4")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config) if wrap else model.add_adapter(config) or model
    outputs = []
    experts_of(model).register_forward_hook(lambda _, __, y: outputs.append(y))
    calls.clear()
    model(IDS.to(device))
    outputs[0].float().square().sum().backward()  # So that every gradient has come through the experts.
    trained = [each for each in model.parameters() if each.requires_grad]
    assert len(trained) == 2 and all(each.grad.any() for each in trained) and len(calls) == 1
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def fp8_pair(name="fp8", device="cpu", scales=None, size=96, blocks=(128, 128), **settings):
    """A model with `FP8Experts` as transformers makes them on a GPU, and before it the same in floats."""
    from transformers.integrations import finegrained_fp8 as fp8

    stock, ours = (small("qwen3_moe", device, moe_intermediate_size=size, **settings) for _ in range(2))
    kind = transformers.integrations.use_experts_implementation(
        fp8.FP8Experts, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS
    )
    ours.model.layers[0].mlp.experts = experts = kind(ours.config, block_size=blocks)
    for key in "gate_up_proj", "down_proj":
        floats = getattr(experts_of(stock), key).data
        floats[:, : floats.shape[1] // 2] *= 4  # The scales of one half must not serve the other.
        weight = QuantizedWeight.quantize(floats, name, halves=key == "gate_up_proj")
        data = weight.data.view(torch.int8) if name == "mxfp4" else weight.data
        stored = weight.scales.view(torch.float8_e8m0fnu) if name == "mxfp4" else weight.scales.to(scales)
        floats.copy_(
            QuantizedWeight(data, stored.float() if scales else stored, halves=weight.halves).dequantize(floats.dtype)
        )
        for suffix, each in ("", data), ("_scale_inv", stored):
            setattr(experts, key + suffix, torch.nn.Parameter(each, requires_grad=each.is_floating_point()))
    return stock, ours


@pytest.mark.parametrize("way", ["patch", "implementation"])
@pytest.mark.parametrize(
    ("name", "options"), [("fp8", {}), ("fp8", {"size": 192, "scales": torch.bfloat16}), ("mxfp4", {})]
)
def test_fp8_experts_run_in_place(name, options, way, device, calls):
    stock, ours = fp8_pair(name, device, **options)
    if way == "patch":
        assert moe_gate.patch(experts_of(ours), experts=True).patched
    else:
        ours.set_experts_implementation("moe_gate")
    fp8_pair()  # Loading another model wraps the class's forward again.
    calls.clear()
    for got, expected in zip(logits_and_gradients(ours), logits_and_gradients(stock), strict=True):
        assert_near(got, expected, name)
    assert [(each.format, each.data.data_ptr()) for each in calls] == [(name, experts_of(ours).gate_up_proj.data_ptr())]


@pytest.mark.parametrize(
    "settings",
    [
        {"swiglu_limit": 0.5},
        {"swiglu_limit": 0.5, "swiglu_alpha": 1.7},
        {"swiglu_limit": 0.5, "limit_after_act": True},
        {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 0.7},
        {"hidden_act": "mish"},
    ],
)
def test_fp8_experts_keep_their_own_gate(settings):
    stock, ours = map(experts_of, fp8_pair("mxfp4", **settings))
    stock.config._experts_implementation, stock._apply_gate = "grouped_mm", ours._apply_gate
    assert moe_gate.patch(ours, experts=True).patched
    assert (activations.stated_activation(ours) is None) == ("hidden_act" in settings)
    x, (weights, indices) = torch.randn(9, 64), torch.rand(9, 8).topk(2)
    assert_near(ours(x, indices, weights), stock(x, indices, weights))


def test_fp8_experts_of_another_scheme_are_skipped():
    _, model = fp8_pair(blocks=(16, 16))
    with pytest.warns(UserWarning, match="left all the experts"):
        assert "blocks are (16, 16)" in moe_gate.patch(model, experts=True).skipped["model.layers.0.mlp.experts"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_from_pretrained_takes_our_implementation(family, device, calls, tmp_path):
    stock = small(family, device)
    stock.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_gate").to(device)
    for got, expected in zip(logits_and_gradients(ours), logits_and_gradients(stock), strict=True):
        assert_near(got, expected)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["floats", "mxfp4", "stepwise"])
def test_another_ranks_marker_is_skipped(kind, device, calls):
    stock, ours = fp8_pair("mxfp4", device, hidden_act="mish" if kind == "stepwise" else "silu")
    ours = ours if kind == "mxfp4" else copy.deepcopy(stock)
    ours.set_experts_implementation("moe_gate")
    x, (weights, indices) = torch.randn(9, 64).to(device, stock.dtype), torch.rand(9, 9, device=device).topk(3)
    assert (elsewhere := indices == 8).any()  # noqa: RUF018
    expected = experts_of(stock)(x, indices.clamp(max=7), weights.masked_fill(elsewhere, 0).to(x.dtype))
    assert_near(experts_of(ours)(x, indices, weights), expected)
    assert len(calls) == (kind != "stepwise")


def test_the_implementations_first_call_may_be_in_a_selective_checkpoint(monkeypatch):
    monkeypatch.setattr(activations, "_verdicts", {})
    ours, stock = (experts_of(small("mixtral", experts_implementation=name)) for name in ("moe_gate", "eager"))
    x, (weights, indices) = torch.randn(9, 64), torch.rand(9, 8).topk(2)
    saves_all = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
    checkpoint(ours, x, indices, weights, use_reentrant=False, context_fn=saves_all).sum().backward()
    stock(x, indices, weights).sum().backward()
    assert_close(ours.gate_up_proj.grad, stock.gate_up_proj.grad)


@pytest.mark.parametrize("fault", ["formula", "setting"])
def test_the_implementation_calls_a_gate_that_it_would_state_wrongly(fault, monkeypatch):
    if fault == "formula":
        monkeypatch.setitem(activations._FUNCTIONS, "SiLUActivation", "relu")
    else:
        monkeypatch.setitem(activations._READERS, "_default_apply_gate", lambda experts: experts.renamed)
    monkeypatch.setattr(activations, "_verdicts", {})
    assert_close(small("mixtral", experts_implementation="moe_gate")(IDS).logits, small("mixtral")(IDS).logits)


@pytest.mark.parametrize("way", ["quantize_experts", "patch", "implementation"])
def test_the_experts_compile_whole(way, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(activations, "_verdicts", {})
    stock, ours = fp8_pair()
    if way == "quantize_experts":
        quantize_experts(ours := stock, "fp8")
    elif way == "patch":
        moe_gate.patch(ours, experts=True)
        fp8_pair()
    else:
        ours.set_experts_implementation("moe_gate")
    experts, x, (weights, indices) = experts_of(ours), torch.randn(9, 64), torch.rand(9, 8).topk(2)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, indices, weights), experts(x, indices, weights))


def test_importing_the_package_registers_the_implementation_without_importing_transformers():
    code = """
import sys, moe_gate.hf
assert "transformers" not in sys.modules
from transformers.integrations import finegrained_fp8, moe
assert "moe_gate" in moe.ALL_EXPERTS_FUNCTIONS and "moe_gate" in finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
from transformers import MixtralForCausalLM, quantizers
assert "moe_gate" in quantizers.auto.AUTO_QUANTIZER_MAPPING
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def write_gpt_oss(folder, device="cpu"):
    """Writes a checkpoint in the published layout. Returns the same model in floats, and the checkpoint's tensors."""
    from safetensors.torch import save_file

    stock, e2m1 = small("gpt_oss", device), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors = {key: each.cpu() for key, each in stock.state_dict().items()}
    for key in "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj":
        experts, inputs, outputs = tensors.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(121, 125, codes.shape[:-1])
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{key}_scales"] = scales.to(torch.uint8)
        tensors[f"{key}_bias"] = tensors[f"{key}_bias"].float() * 1.0001
        floats = torch.cat([e2m1, -e2m1])[codes] * 2.0 ** (scales[..., None] - 127)
        stock.get_parameter(key).data.copy_(floats.flatten(2).mT)
        stock.get_parameter(f"{key}_bias").data.copy_(tensors[f"{key}_bias"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    extra = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": skipped}}
    (folder / "config.json").write_text(json.dumps(stock.config.to_dict() | extra | {"dtype": None}))
    return stock, tensors


def load_gpt_oss(folder, **options):
    models = transformers.AutoModelForCausalLM
    return models.from_pretrained(folder, quantization_config=moe_gate.hf.Mxfp4Config(), **options)


def test_gpt_oss_loads_in_mxfp4_trains_and_saves_as_published(device, calls, tmp_path):
    from safetensors.torch import load_file

    stock, tensors = write_gpt_oss(tmp_path, device)
    ours = load_gpt_oss(tmp_path, dtype=stock.dtype).to(device)
    moe_gate.patch(stock)  # So that both break ties alike.
    calls.clear()
    with moe_gate.record(ours) as recording:
        results = logits_and_gradients(ours)
    assert list(recording.indices) == ["model.layers.0.mlp.router"]
    assert [each.format for each in calls] == ["mxfp4"]
    for got, expected in zip(results, logits_and_gradients(stock), strict=True):
        assert_near(got, expected)
    ours.save_pretrained(tmp_path / "saved")
    assert_close(load_file(tmp_path / "saved/model.safetensors"), tensors, rtol=0, atol=0)
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"


@pytest.mark.parametrize("source", ["floats", "expanded"])
def test_gpt_oss_that_we_quantised_to_mxfp4_is_saved_as_published(source, tmp_path):
    from safetensors.torch import load_file

    (stock, tensors), load = write_gpt_oss(tmp_path), transformers.AutoModelForCausalLM.from_pretrained
    if source == "floats":
        stock.save_pretrained(tmp_path)
    quantize_experts(ours := load(tmp_path, dtype=torch.float32), "mxfp4")
    ours.save_pretrained(saved := tmp_path / "saved")
    assert load_file(saved / "model.safetensors").keys() == tensors.keys()
    moe_gate.patch(ours)  # So that both break ties alike.
    assert_near(load_gpt_oss(saved)(IDS).logits, ours(IDS).logits)
    assert_near(experts_of(load(saved)).down_proj.float(), experts_of(stock).down_proj)


def test_fp8_experts_that_were_cast_say_so():
    _, ours = fp8_pair()
    ours.set_experts_implementation("moe_gate")
    with pytest.raises(ValueError, match=r"were cast to torch\.bfloat16"):
        ours.to(torch.bfloat16)(IDS)


def test_a_checkpoint_that_is_not_whole_mxfp4_is_refused(tmp_path):
    from safetensors.torch import save_file

    stock, tensors = write_gpt_oss(tmp_path)
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="down_proj_scales is not in the checkpoint"):
        load_gpt_oss(tmp_path)
    stock.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not in MXFP4"):
        load_gpt_oss(tmp_path)


@pytest.mark.parametrize("kind", ["gpt-oss", "fp8", "int4", "mxfp4"])
def test_prebuild_and_the_command_know_quantised_models(kind, tmp_path, monkeypatch):
    flags = ["build", "--arch", "sm_90a", "--model", str(tmp_path), "--dtype", "bfloat16", "--patch-experts"]
    if kind == "gpt-oss":
        write_gpt_oss(tmp_path)
        model = load_gpt_oss(tmp_path, dtype=torch.bfloat16)
    else:
        model = small("qwen3_moe").bfloat16()
        extra = (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}} if kind == "fp8" else {}
        )
        (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | extra))
        if kind == "fp8":
            model.model.layers[0].mlp.experts = experts_of(fp8_pair()[1])
        elif kind == "mxfp4":
            quantize_experts(model, kind)
            model.save_pretrained(tmp_path)
        else:
            quantize_experts(model, kind)
            flags += ["--format", kind]
        moe_gate.patch(model, experts=True)
    wanted, asked = looked_up(lambda: model(IDS)), set()
    assert prebuilt(model) == wanted
    monkeypatch.setattr(jit, "build", lambda builds, on_done: asked.update(builds) or builds)
    assert cli.main(flags) == 0
    assert asked == wanted
    assert any(kind.replace("gpt-oss", "mxfp4") in each.name for each in asked)
