"""Which patched experts run on `apply_experts`, and that they take all that their originals do."""

import copy
import re
from contextlib import nullcontext

import manual
import pytest
import torch
from experts.expert_cases import as_on_other_cards
from test_patch_families import SOURCES, build, classes
from test_patch_models import IDS, assert_close, pair, step, tiny
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moe_gate
from moe_gate.hf.experts import activations

# Those with a gate or a layout of their own, and one each with SwiGLU and with GELU.
FAMILIES = [name for name, text in SOURCES.items() if re.search(r"def _apply_gate|@use_experts_implementation\(", text)]
FAMILIES += [name for name in ("mixtral", "gemma4") if name in SOURCES]


@pytest.fixture
def calls(monkeypatch):
    """The up projection of each call of `apply_experts`."""
    calls = []

    def counted(x, routing, up_proj, *rest, **options):
        calls.append(up_proj)
        return moe_gate.apply_experts(x, routing, up_proj, *rest, **options)

    for module in "experts.call", "models.jetmoe", "models.llama4":
        monkeypatch.setattr(f"moe_gate.hf.{module}.apply_experts", counted)
    return calls


def run(experts, dtype=torch.float32):
    x = 2 * torch.randn(24, 32, generator=torch.Generator().manual_seed(0))
    weights, indices = x[:, :16].softmax(-1).topk(3)
    return experts(x.to(dtype), indices, weights)


def experts_of(family, name):
    stock = build(family, classes(family, name)[0])
    ours = copy.deepcopy(stock)
    assert moe_gate.patch(ours, experts=True).patched
    return stock, ours


@pytest.mark.parametrize("family", FAMILIES)
def test_each_activation_is_stated_and_follows_its_settings_with_no_copy_of_the_weights(family, calls):
    for name in re.findall(r"^@use_experts_implementation.*?^class (\w+)", SOURCES[family], re.M | re.S):
        if getattr(build(family, classes(family, name)[0]), "has_post_expert_norm", False):
            continue
        stock, ours = experts_of(family, name)
        for module in stock, ours:
            changes = {"limit": 0.75, "swiglu_limit": 0.75, "alpha": 1.3, "swiglu_alpha": 1.3}
            vars(module).update({key: value for key, value in changes.items() if key in vars(module)})
            for index, cap in enumerate(each for each in module.modules() if "softcap" in vars(each)):
                cap.softcap = 0.5 + index
        calls.clear()
        assert_close(run(ours), run(stock))
        stored = ours.gate_up_proj if ours.has_gate else ours.up_proj
        assert [each.data_ptr() for each in calls] == [stored.data_ptr()]


@pytest.mark.parametrize("name", ["mixtral", "jetmoe", "llama4_text"])
@pytest.mark.parametrize("function", ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2", "swish", "mish"])
def test_the_activation_of_the_configuration(name, function, calls):
    settings = {"activation_function" if name == "jetmoe" else "hidden_act": function, "num_hidden_layers": 1}
    model = tiny(name, **settings)
    expected = model(IDS).logits
    moe_gate.patch(model, experts=True)
    calls.clear()
    assert_close(model(IDS).logits, expected, rtol=1e-5, atol=1e-5)  # The two GELUs differ by little.
    assert len(calls) == (function != "mish")


@pytest.mark.parametrize("change", ["instance", "class", "hook"])
def test_a_gate_that_is_changed_later_is_called(change, monkeypatch):
    stock, ours = experts_of("mixtral", "MixtralExperts")
    before = run(ours)
    for module in stock, ours:
        if change == "hook":
            module.act_fn.register_forward_hook(lambda _, __, result: 2 * result)
        else:
            gate = staticmethod(lambda both: 2 * torch.nn.functional.silu(both[:, :8]) * both[:, 8:])
            monkeypatch.setattr(module if change == "instance" else type(stock), "_apply_gate", gate)
    assert_close(run(ours), 2 * before)


def test_an_activation_that_fails_the_probe_leaves_the_steps(monkeypatch, calls):
    monkeypatch.setitem(activations._FUNCTIONS, "SiLUActivation", "relu")
    monkeypatch.setattr(activations, "_verdicts", {})
    stock, ours = experts_of("mixtral", "MixtralExperts")
    calls.clear()
    assert_close(run(ours), run(stock))
    assert not calls


@pytest.mark.parametrize(
    ("name", "suffixes"),
    [("qwen3_moe", ("_proj",)), ("qwen3_moe", ("gate_up_proj",)), ("gpt_oss", ("_proj",)), ("gpt_oss", ("_bias",))],
)
def test_a_float32_model_with_some_of_its_experts_parameters_in_bfloat16(name, suffixes):
    model = tiny(name, experts_implementation="grouped_mm", num_hidden_layers=1)
    for key, parameter in model.named_parameters():
        if ".experts." in key and key.endswith(suffixes):
            parameter.data = parameter.data.bfloat16()
    ours = copy.deepcopy(model)
    assert not moe_gate.patch(ours, experts=True).skipped
    assert_close(step(ours), step(model), rtol=0.05, atol=0.03)


def test_llama4_runs_only_the_chosen_experts():
    stock, ours = pair("llama4_text")
    x, blocks = torch.randn(1, 1, 32), [model.model.layers[0].feed_forward for model in (stock, ours)]
    idle = blocks[0].router(x[0])[0][0] == 0
    blocks[1].experts.down_proj.data[idle] = torch.nan
    assert_close(blocks[1](x), blocks[0](x))


def test_llama4s_experts_that_are_hooked_see_what_the_originals_do():
    stock, ours = pair("llama4_text")
    for model in stock, ours:
        model.model.layers[0].feed_forward.experts.register_forward_hook(lambda _, inputs, rows: rows + inputs[0])
    with pytest.warns(UserWarning, match="runs unpatched"):
        assert_close(ours(IDS).logits, stock(IDS).logits)


@pytest.mark.filterwarnings("error:.*runs unpatched")
@pytest.mark.parametrize("sharded", [False, True])
def test_lora_on_llama4s_experts(sharded, calls):
    peft, results = pytest.importorskip("peft"), []
    for model in pair("llama4_text"):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, init_lora_weights=False, target_modules=[], target_parameters=["experts.down_proj"]
        )
        calls.clear()
        adapted = peft.get_peft_model(model, config)
        with manual.one_rank() if sharded else nullcontext():
            if sharded:
                mesh = init_device_mesh("cpu", (1,))
                for module in (*(layer.feed_forward.experts for layer in model.model.layers), adapted):
                    fully_shard(module, mesh=mesh)
            results.append(step(adapted))
    assert_close(*results)
    assert len(calls) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "batch", "other_card"), [(torch.float32, 2, False), (torch.float16, 24, False), (torch.float16, 24, True)]
)
@torch.no_grad()
def test_generate_captures_a_graph_with_a_static_cache(dtype, batch, other_card):
    torch.compiler.reset()
    stock = tiny("mixtral", num_hidden_layers=1).to("cuda", dtype)
    ours, ids = copy.deepcopy(stock), torch.randint(2, 64, (batch, 5), device="cuda")
    # In float16 this router would cost a build of its own.
    part = ours if dtype == torch.float32 else ours.model.layers[0].mlp.experts
    assert moe_gate.patch(part, True, backend="cutlass").patched
    if dtype == torch.float32 or other_card:  # Some of their GEMMs are PyTorch's.
        ours.model.layers[0].mlp.experts.backend = "auto"
    with as_on_other_cards() if other_card else nullcontext():
        options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        result = ours.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation="static", **options)
    got, expected = torch.stack(result.logits, 1), stock(result.sequences[:, :-1]).logits[:, 4:].float()
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors < 0.02).float().mean() > 0.9  # The rest are near ties of the router.
