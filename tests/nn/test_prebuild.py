"""`prebuild` builds exactly what our gates and layers look up when they run."""

import pytest
import torch
from lookups import looked_up, prebuilt
from torch import nn

import moe_gate
from moe_gate import ExpertChoiceGate, MixtureOfAttention, MoE, RoutedAttention, TopKGate
from moe_gate.prebuilding.layers import gate_calls

HIDDEN = 32


def gate(**options):
    return TopKGate(HIDDEN, 8, 2, **options)


MODELS = {
    "plain": gate,
    "grouped": lambda: TopKGate.from_preset("deepseek-v3", hidden_size=HIDDEN, balance_coeff=0.1),
    "wide, with a bias": lambda: TopKGate.from_preset("qwen3-next", hidden_size=HIDDEN, bias=True),
    "invariant": lambda: gate(batch_invariant=True, softcap=5.0),
    "sinkhorn": lambda: gate(sinkhorn_iterations=2, jitter=0.1, capacity_factor=1.0),
    "too many slots": lambda: TopKGate(HIDDEN, 64, 33),
    "expert choice": lambda: ExpertChoiceGate(HIDDEN, 8, 2.0, score="sigmoid"),
    "moe": lambda: MoE(gate(), 16, shared_intermediate_size=8),
    "moe of odd size": lambda: MoE(gate(), 12, activation="gelu", bias=True),
    "moe whose up projection alone is aligned": lambda: MoE(gate(), 12),
    "invariant shared expert": lambda: MoE(gate(batch_invariant=True), 5, shared_intermediate_size=8),
    "only the gate on kernels": lambda: MoE(gate(), 16, backend="torch"),
    "all but the gate on kernels": lambda: MoE(gate(backend="torch"), 16, backend="auto"),
    "mixture of attention": lambda: MixtureOfAttention(gate(), 2, 16),
    "attention of odd size": lambda: MixtureOfAttention(gate(), 1, 6),
    "block attention": lambda: moe_gate.MixtureOfBlockAttention(HIDDEN, 2, 96, 20, block_size=64),
    "routed attention": lambda: RoutedAttention(gate(), 1, 96),
}


def train_and_evaluate(model, dtype, autocast=None):
    if isinstance(model, TopKGate):
        moe_gate.set_auxiliary_loss_scale(model, 1)
    for training in True, False:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            y = model.train(training)(torch.randn(1, 4, HIDDEN, dtype=dtype))
        (y if isinstance(y, torch.Tensor) else y.weights).sum().backward()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float32, None), (torch.float64, None), (torch.float32, torch.float16)],
)
def test_it_builds_what_a_model_looks_up(name, dtype, autocast):
    with torch.device("meta"):
        empty = MODELS[name]().to(dtype)
    model = MODELS[name]().to(dtype)
    wanted = looked_up(lambda: train_and_evaluate(model, dtype, autocast))
    assert bool(wanted) == (dtype != torch.float64 and name != "too many slots")
    assert prebuilt(empty, dtype=autocast) == wanted


@pytest.mark.parametrize("name", ["moe", "mixture of attention"])
def test_another_card_gets_its_own_builds(name, monkeypatch):
    model = MODELS[name]().bfloat16()
    wanted = looked_up(lambda: train_and_evaluate(model, torch.bfloat16), capability=(8, 0))
    assert prebuilt(model, "sm_80") == wanted
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("MOE_GATE_ARCH", "sm_80")
    assert prebuilt(model, None) == wanted


def test_a_float32_gate_gets_the_tokens_of_its_layer():
    model = nn.Sequential(MoE(gate(), 16, dtype=torch.bfloat16), nn.Linear(HIDDEN, 4096))
    (call,) = set(gate_calls(model, None))
    assert (call.x_dtype, call.weight_dtype) == (torch.bfloat16, torch.float32)


def test_it_leaves_no_trace():
    model = MoE(gate(jitter=0.1, track_load=True), 16)
    model.gate.register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    random = torch.get_rng_state()
    with moe_gate.record(model) as recording:
        assert prebuilt(model)
    assert torch.equal(torch.get_rng_state(), random)
    assert not recording.load and not model.gate.load.any()
    assert model.gate.backend == "auto" and model.gate.training


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("qwen3", {}, "model is a str"),
        (nn.Linear(2, 2), {}, "Linear has no layer of moe_gate's"),
        (gate(), {"dtype": torch.float32}, "autocast's"),
        (gate(), {"arch": "hopper"}, "hopper"),
    ],
)
def test_bad_input_is_named(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        moe_gate.prebuild(model, **options)
