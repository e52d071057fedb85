"""PEFT's `target_parameters` on experts that we run, against stock PEFT on stock experts."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_patch_models import IDS, transformers
from test_quantized_models import (
    FORMATS,
    assert_comes_back,
    assert_near,
    calls,  # noqa: F401
    dequantised,
    device,  # noqa: F401
    experts_of,
    fp8_pair,
    load_gpt_oss,
    small,
    write_gpt_oss,
)
from torch.utils._python_dispatch import TorchDispatchMode

import moe_gate
from moe_gate import MoE, SwiGLUExperts, TopKGate, quantize_experts

peft = pytest.importorskip("peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
FAMILIES = ["qwen3_moe", "gpt_oss", "llama4_text"]  # PEFT lays out the factors of each in another way.


def config(targets=BOTH, **options):
    options = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, "target_modules": []} | options
    return peft.LoraConfig(target_parameters=targets, **options)


def adapt(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def patched(model):
    assert not moe_gate.patch(model, experts=True).skipped
    return model


def logits(model):
    return model(IDS.to(model.device), use_cache=False).logits


def assert_same_step(ours, stock, format=None, run=logits):
    """The outputs, and the gradients of all that trains."""
    results = []
    for model in ours, stock:
        model.zero_grad()
        (y := run(model)).float().square().mean().backward()
        results.append({"y": y} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad})
    assert results[0].keys() == results[1].keys() and len(results[0]) > 2
    for name, got in results[0].items():
        assert_near(got.to(y.dtype), results[1][name].to(y.dtype), format)


@pytest.fixture
def added(monkeypatch):
    """The names of the parameters to which PEFT has added an update since, in all modules but stock ones."""
    added, register = [], torch.nn.utils.parametrize.register_parametrization

    def noting(module, name, proxy):
        named_us = getattr(getattr(module, "config", None), "_experts_implementation", None) == "moe_gate"
        if named_us or any(kind.__module__.startswith("moe_gate.") for kind in type(module).__mro__):
            added.append(name)
        return register(module, name, proxy)

    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", noting)
    return added


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize(
    ("family", "way"),
    [(family, "patch") for family in FAMILIES] + [("mixtral", "patch later"), ("gpt_oss", "implementation")],
)
def test_the_factors_reach_the_experts_and_give_pefts_result(family, way, device, added):  # noqa: F811
    stock, ours = adapt(small(family, device)), small(family, device)
    moe_gate.patch(stock)  # So that both break ties alike.
    moe_gate.patch(ours, experts=way == "patch")
    if way == "implementation":
        ours.set_experts_implementation("moe_gate")
    ours = patched(adapt(ours)) if way == "patch later" else adapt(ours)
    assert_same_step(ours, stock)
    assert not added


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def test_nothing_of_a_weights_size_is_made():
    for model, makes_one in (adapt(small("mixtral")), True), (adapt(patched(small("mixtral"))), False):
        with LargestResult() as largest:
            logits(model).sum().backward()
        assert (largest.elements >= experts_of(model).get_base_layer().down_proj.numel()) is makes_one


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize(("family", "format"), list(zip(FAMILIES, FORMATS, strict=True)))
@pytest.mark.parametrize("quantize_first", [True, False])
def test_quantised_experts_train_as_the_rounded_weights_do(family, format, quantize_first, device):  # noqa: F811
    rounded = small(family, device)
    quantize_experts(rounded, format)
    stock = adapt(dequantised(small(family, device), rounded))
    ours = adapt(rounded if quantize_first else small(family, device))
    quantize_experts(ours, format)
    assert_same_step(ours, stock, format)


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize(("format", "way"), [("fp8", "patch"), ("mxfp4", "patch"), ("fp8", "implementation")])
def test_fp8_experts_train_as_the_rounded_weights_do(format, way, device):  # noqa: F811
    stock, ours = fp8_pair(format, device)
    patched(experts_of(ours)) if way == "patch" else ours.set_experts_implementation("moe_gate")
    fp8_pair()  # Loading another model wraps the class's forward again.
    stock, ours = adapt(stock), adapt(ours)
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(stock))
    assert_same_step(ours, stock, format)
    with pytest.raises(ValueError, match="in 16 bits, and merge it there"):
        ours.merge_and_unload()
    assert_same_step(ours, stock, format)


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_go_to_stock_peft_and_back(family, tmp_path):
    ours = small(family)
    quantize_experts(ours, "int4")
    stock, empty = dequantised(small(family), ours), copy.deepcopy(ours)
    targets = BOTH + ["experts.gate_up_proj_bias"] * (family == "gpt_oss")
    (ours := adapt(ours, targets=targets)).save_pretrained(tmp_path / "ours")
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "ours")
    assert_near(logits(stock), expected := logits(ours))
    stock.save_pretrained(tmp_path / "stock")
    assert_near(logits(peft.PeftModel.from_pretrained(copy.deepcopy(empty), tmp_path / "stock")), expected)
    empty.load_adapter(tmp_path / "stock")
    assert_near(logits(empty), expected)
    assert_near(logits(pickle.loads(pickle.dumps(ours))), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_merged_model_is_saved_as_a_stock_one(family, format, tmp_path):
    model = patched(small(family, num_hidden_layers=2))
    if format:
        quantize_experts(model, format)
    base = logits(model)
    model = adapt(model, targets=[f"1.{'feed_forward' if family == 'llama4_text' else 'mlp'}.{name}" for name in BOTH])
    expected = logits(model)
    assert not torch.allclose(base, expected, atol=1e-2)
    model.merge_adapter()
    assert_near(logits(model), expected)
    with model.disable_adapter():
        assert_near(logits(model), base)
    (merged := model.merge_and_unload()).save_pretrained(tmp_path)
    assert_near(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
    quantize_experts(merged, "fp8")
    assert_comes_back(merged, tmp_path)


def test_gpt_oss_is_tuned_in_mxfp4_and_merged_into_floats(tmp_path):
    stock, _ = write_gpt_oss(tmp_path)
    ours, stock = adapt(load_gpt_oss(tmp_path, dtype=torch.float32)), adapt(stock)
    ours.train().gradient_checkpointing_enable()
    assert_same_step(ours, stock)
    assert experts_of(ours).get_base_layer().gate_up_proj.format == "mxfp4"
    (merged := ours.merge_and_unload()).save_pretrained(tmp_path / "merged")
    assert_near(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(stock))
    quantize_experts(merged, "mxfp4")
    merged.save_pretrained(tmp_path / "rounded")
    assert_near(logits(load_gpt_oss(tmp_path / "rounded")), logits(merged))


@pytest.mark.parametrize("mixed", [False, True])
def test_no_placeholder_is_left_in_quantised_experts_or_their_copies(mixed):
    model = small("mixtral")
    quantize_experts(model, "int4")
    before = set(experts_of(model).state_dict())
    peft.get_peft_model(model, config(layer_replication=None if mixed else [(0, 1), (0, 1)]), mixed=mixed)
    stored = [set(layer.mlp.experts.get_base_layer().state_dict()) for layer in model.model.layers]
    assert stored == [before] * (1 if mixed else 2)


def test_experts_that_hold_a_merged_adapter_are_not_quantised():
    (model := adapt(small("mixtral"))).merge_adapter()
    with pytest.raises(ValueError, match="an adapter is merged"):
        quantize_experts(model, "fp8")


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant, added):
    ours, stock = adapt(patched(small("gpt_oss"))), adapt(small("gpt_oss"))
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(ours, stock)
    assert not added


@pytest.mark.parametrize(("family", "act"), [("qwen3_moe", "mish"), ("llama4_text", "silu")])
@pytest.mark.filterwarnings("ignore:.*runs unpatched")
def test_hooked_experts_and_activations_of_their_own(family, act, added):
    ours, stock = adapt(patched(small(family, hidden_act=act))), adapt(small(family, hidden_act=act))
    for model in ours, stock:
        experts_of(model).base_layer.register_forward_hook(lambda _, __, y: 2 * y)
    assert_same_step(ours, stock)
    assert not added


@pytest.mark.parametrize("where", ["instance", "class"])
@pytest.mark.filterwarnings("ignore:.*runs unpatched")
def test_another_librarys_forward_gets_the_adapted_weights(where, monkeypatch):
    ours, stock = adapt(patched(small("mixtral"))), adapt(small("mixtral"))
    quantised = adapt(small("mixtral"))
    quantize_experts(quantised, "fp8")
    kind = type(experts_of(stock).get_base_layer())
    forward = kind.forward
    if where == "class":
        monkeypatch.setattr(kind, "forward", lambda self, *args, **_: forward(self, *args))
    else:
        for experts in (experts_of(each).get_base_layer() for each in (ours, quantised)):
            experts.forward = lambda *args, experts=experts, **_: forward(experts, *args)
    assert_same_step(ours, stock)
    with pytest.raises(ValueError, match="down_proj is quantised, so its adapter must be plain LoRA"):
        logits(quantised)


def test_a_variant_with_its_own_update_is_left_to_peft(added):
    class Squashed(peft.tuners.lora.ParamWrapper):
        def get_delta_factors(self, name):
            left, right, scale = super().get_delta_factors(name)
            return (20 * left).tanh(), right, scale

    ours, stock = adapt(patched(small("mixtral"))), adapt(small("mixtral"))
    experts_of(ours).__class__ = experts_of(stock).__class__ = Squashed
    assert_same_step(ours, stock)
    assert added == ["down_proj"]


class OwnForward(SwiGLUExperts):
    """PEFT adds to the weights of these."""

    def forward(self, rows, offsets):
        return super().forward(rows, offsets)


def layer_pair(**options):
    """Our layer, and the same with experts that PEFT adapts in its own way."""
    torch.manual_seed(0)
    ours = MoE(TopKGate(16, 4, 2), 8, **options)
    stock = copy.deepcopy(ours)
    stock.experts.__class__ = OwnForward
    return ours, stock


def on_tokens(layer):
    return layer(torch.randn(11, 16, generator=torch.Generator().manual_seed(0)))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    ranks=st.lists(st.sampled_from([1, 2, 5, 200]), min_size=1, max_size=3),
    active=st.sets(st.integers(0, 2), min_size=1),
    targets=st.sets(st.sampled_from([*BOTH, "experts.down_proj_bias", "gate.weight"]), min_size=1),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_any_set_of_adapters_on_our_layer_gives_pefts_result(ranks, active, targets, flags):
    (rslora, hooked, trains_all), models = flags, []
    for layer in layer_pair(bias=True):
        experts = layer.experts
        if hooked:
            experts.register_forward_hook(lambda _, __, y: y + 1)
        models.append(model := adapt(layer, targets=sorted(targets)))
        for index, rank in enumerate(ranks):
            model.add_adapter(str(index), config(sorted(targets), r=rank, lora_alpha=index + 1, use_rslora=rslora))
        model.base_model.set_adapter(sorted({str(index % len(ranks)) for index in active}))
        experts.down_proj.requires_grad_(trains_all)
    assert_same_step(*models, run=on_tokens)
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_near(*map(on_tokens, models))


def test_an_adapted_layer_compiles_whole(added):
    torch.compiler.reset()
    ours, stock = map(adapt, layer_pair())
    ours.base_model.model.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, stock, run=lambda model: on_tokens(model.base_model.model))
    assert sorted(added) == ["down_proj", "gate_up_proj"]  # Those of `OwnForward`.


def test_adapted_experts_of_a_model_compile_whole():
    for model in patched(small("gpt_oss")), small("mixtral", experts_implementation="moe_gate"):
        torch.compiler.reset()
        experts, x, (weights, indices) = experts_of(adapt(model)), torch.randn(9, 64), torch.rand(9, 8).topk(2)
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
        assert_near(compiled(x, indices, weights), experts(x, indices, weights))


def test_the_experts_name_a_bad_adapter():
    experts, rows, offsets = layer_pair()[0].experts, torch.randn(4, 16), torch.arange(1, 5, dtype=torch.int32)
    with pytest.raises(ValueError, match="'up_proj'.*gate_up_proj"):
        experts(rows, offsets, adapters={"up_proj": moe_gate.LowRank(torch.ones(4, 1, 16), torch.ones(4, 16, 1))})
