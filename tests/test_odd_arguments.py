"""Every argument of every public name, given odd values: a call works, or raises a ValueError that names the cause."""

import inspect
import math
import random
import re
import traceback
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np
import pytest
import torch
from torch import nn

import moe_gate
from moe_gate import MoE, TopKGate

HIDDEN, EXPERTS, K = 8, 4, 2
TOKENS = (2, 3)
PAIRS = 40  # Of odd arguments, drawn for each call.

ODD = [
    *(None, True, 0, -1, 3, 2.5, -1e39, 1e39, 1e-46, 10**30, math.nan, math.inf, 1j),
    *("", "false", b"x", [], [2], (2, 2), {}, {"a": 1}, {2: torch.ones(2)}, object(), int, nn.ReLU()),
    *(np.int8(2), np.float16(0.5), np.bool_(False), np.array(2), np.ones(1, np.float32)),
    *(torch.int32, torch.float8_e4m3fn, torch.device("meta")),
    *(torch.tensor(2), torch.tensor(0.5), torch.ones(0), torch.ones(2, 0), torch.ones(EXPERTS), torch.ones(TOKENS)),
]


def spoiled(value):
    """Near misses of a valid value."""
    if isinstance(value, torch.Tensor):
        value = value.detach()
        dtypes = torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64
        cuts = (value[..., :0], value[..., 1:], value[0]) if value.ndim else ()
        return [*map(value.to, dtypes), *cuts, value[None], value.numpy(), value.tolist()]
    if isinstance(value, moe_gate.Routing | moe_gate.DispatchPlan):
        given = ("weights", "indices", "num_experts", "kept", "offsets", "positions")  # What users fill in themselves.
        fields = {name: each for name, each in value._asdict().items() if name in given}
        changes = [{name: odd} for name, each in fields.items() for odd in [None, "2", 2.5, *spoiled(each)]]
        return [tuple(value), *(value._replace(**change) for change in changes)]
    return []


def ones(*shape):
    return torch.ones(shape)


def tokens():
    return torch.linspace(-2, 3, math.prod(TOKENS) * HIDDEN).sin().view(*TOKENS, HIDDEN)


def per_token():
    return {"mask": ones(*TOKENS).bool(), "indices": torch.arange(K).repeat(*TOKENS, 1)}


def routing():
    return moe_gate.select(tokens()[..., :EXPERTS], K, mask=ones(*TOKENS).bool(), stats=True, return_logits=True)


def gate(**options):
    return TopKGate(HIDDEN, EXPERTS, K, **options)


def trained():
    model = gate(selection_bias=True, balance_coeff=0.1, sequence_balance_coeff=0.1)
    moe_gate.set_auxiliary_loss_scale(model, 1)
    model(tokens()).weights.sum().backward()
    return model


def used_cache():
    with torch.no_grad():
        moe_gate.MixtureOfAttention(gate(), 1, 4)(tokens(), cache=(cache := moe_gate.KeyValueCache(8)))
    return cache


def quantized():
    return moe_gate.QuantizedWeight.quantize(ones(2, 64, 32), "mxfp4")


def qwen3_block():
    qwen3 = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": 8, "num_experts": EXPERTS, "num_experts_per_tok": K}
    return qwen3.Qwen3MoeSparseMoeBlock(qwen3.Qwen3MoeConfig(**sizes))


class OwnGate(nn.Module):
    hidden_size, num_experts = HIDDEN, EXPERTS

    def forward(self, x):
        return moe_gate.route(x, ones(EXPERTS, HIDDEN), K)


SIZES = {"hidden_size": HIDDEN, "num_experts": EXPERTS}
UP, DOWN = ones(EXPERTS, 16, HIDDEN), ones(EXPERTS, HIDDEN, 8)
ROWS, PLAN = moe_gate.dispatch(tokens(), routing())
DOCUMENTS = {"documents": ones(*TOKENS).long()}

# A valid call of each public name. Its other arguments are read from its signature.
NAMES = {
    "Activation": dict,
    "ExpertChoiceGate": lambda: {**SIZES, "capacity_factor": 2.0, "max_experts": 2},
    "GradScaler": dict,
    "KeyValueCache": lambda: {"max_length": 8},
    "LowRank": lambda: {"a": ones(2, 3, 8), "b": ones(2, 8, 3)},
    "MixtureOfAttention": lambda: {"gate": gate(), "num_heads": 2, "head_dim": 4, "window": 2},
    "MixtureOfBlockAttention": lambda: {
        "hidden_size": HIDDEN,
        "num_heads": 2,
        "head_dim": 4,
        "top_k": K,
        "block_size": 1,
    },
    "MoE": lambda: {"gate": gate(), "intermediate_size": 8, "shared_intermediate_size": 8},
    "Preset": lambda: {"hidden_size": HIDDEN, "rule": moe_gate.Rule(EXPERTS, K)},
    "QuantizedWeight": lambda: {"data": quantized().data, "scales": quantized().scales},
    "RoutedAttention": lambda: {"gate": gate(), "num_heads": 2, "head_dim": 4, "num_key_value_heads": 1},
    "Rule": lambda: {"experts": EXPERTS, "top_k": K, "softcap": 4.0},
    "SwiGLUExperts": lambda: {**SIZES, "intermediate_size": 8},
    "TopKGate": lambda: {**SIZES, "top_k": K, "capacity_factor": 1.0, "softcap": 4.0, "track_load": True},
    "add_auxiliary_losses": lambda: {"model": trained(), "loss": ones()},
    "apply_experts": lambda: {
        "x": tokens(),
        "routing": routing(),
        "up_proj": UP,
        "down_proj": DOWN,
        "up_bias": UP[..., 0],
        "down_bias": DOWN[..., 0],
        "max_kept": 12,
        "expert_map": torch.arange(EXPERTS),
        "out": tokens(),
    },
    "attend": lambda: {
        "block_size": 4,
        **dict.fromkeys("qkv", tokens()[:, :, None]),
        "window": 2,
        "scale": 0.5,
        "seqused_k": ones(2).int(),
    },
    "auxiliary_losses": lambda: {"model": trained()},
    "selective_checkpoint_contexts": dict,
    "clip_grad_norm_": lambda: {"parameters": list(trained().parameters()), "max_norm": 1.0},
    "combine": lambda: {"expert_rows": ROWS, "plan": PLAN},
    "dispatch": lambda: {"x": tokens(), "routing": routing()},
    "expert_load": lambda: {"model": trained()},
    "global_balance_loss": lambda: {"routing": routing()},
    "grouped_linear": lambda: {"rows": ROWS, "offsets": PLAN.offsets, "weight": UP, "bias": UP[..., 0]},
    "limit_capacity": lambda: {"routing": routing(), "capacity_factor": 1.0},
    "load_stats": lambda: {"load": ones(2, EXPERTS)},
    "patch": lambda: {"model": qwen3_block()},
    "plot_load": lambda: {"load": ones(2, EXPERTS)},
    "prebuild": lambda: {"model": gate().bfloat16(), "arch": "sm_80"},
    "quantize_experts": lambda: {"model": moe_gate.SwiGLUExperts(32, 2, 32), "format": "fp8"},
    "record": lambda: {"model": gate()},
    "replay": lambda: {"model": gate(), "recording": {"": per_token()["indices"]}},
    "route": lambda: {
        "x": tokens(),
        "weight": ones(EXPERTS, HIDDEN),
        "top_k": K,
        "softcap": 4.0,
        **per_token(),
        "bias": ones(EXPERTS),
        "selection_bias": ones(EXPERTS),
    },
    "route_blocks": lambda: {
        **dict.fromkeys("qk", tokens()[:, :, None]),
        "top_k": K,
        "block_size": 2,
        "seqused_k": ones(2).int(),
    },
    "select": lambda: {"logits": tokens(), "top_k": K, "selection_bias": ones(HIDDEN), **per_token()},
    "sequence_balance_loss": lambda: {"routing": routing(), "score": "softmax", **DOCUMENTS},
    "set_auxiliary_loss_scale": lambda: {"model": trained(), "scale": 0.5},
    "share_workspaces": dict,
    "swiglu_experts": lambda: {"rows": ROWS, "offsets": PLAN.offsets, "gate_up_proj": UP, "down_proj": DOWN},
    "update_selection_bias": lambda: {"model": trained(), "rate": 0.5},
}
# These only hold values, which the functions that take them check.
RECORDS = {"DispatchPlan", "LoadStats", "PatchReport", "PRESETS", "Recording", "Routing"}
METHODS = {
    "Activation()": lambda: (moe_gate.Activation(), {"inputs": tokens()}),
    "BalancingCallback": lambda: (pytest.importorskip("moe_gate.hf.callback").BalancingCallback, {}),
    "ExpertChoiceGate()": lambda: (moe_gate.ExpertChoiceGate(HIDDEN, EXPERTS, 2).forward, {"x": tokens()}),
    "ExpertChoiceGate.max_kept": lambda: (moe_gate.ExpertChoiceGate(HIDDEN, EXPERTS, 2).max_kept, {"tokens": 6}),
    "KeyValueCache.crop": lambda: (used_cache().crop, {"length": 2}),
    "KeyValueCache.reorder": lambda: (used_cache().reorder, {"batch_indices": torch.tensor([1, 0])}),
    "MixtureOfAttention()": lambda: (moe_gate.MixtureOfAttention(gate(), 1, 4).forward, {"x": tokens(), **per_token()}),
    "MixtureOfBlockAttention()": lambda: (
        moe_gate.MixtureOfBlockAttention(HIDDEN, 1, 4, K, block_size=1).forward,
        {"x": tokens(), "mask": per_token()["mask"], **DOCUMENTS},
    ),
    "MoE()": lambda: (MoE(gate(), 8, shared_intermediate_size=8).forward, {"x": tokens(), **per_token()}),
    "MoE() with a gate of one's own": lambda: (
        MoE(OwnGate(), 8).__call__,
        {"x": tokens(), "mask": ones(*TOKENS).int()},
    ),
    "QuantizedWeight.copy_": lambda: (quantized().copy_, {"other": ones(2, 64, 32)}),
    "QuantizedWeight.dequantize": lambda: (quantized().dequantize, {}),
    "QuantizedWeight.quantize": lambda: (quantized().quantize, {"tensor": ones(2, 64, 32), "format": "fp8"}),
    "RoutedAttention()": lambda: (moe_gate.RoutedAttention(gate(), 1, 4).forward, {"x": tokens(), **per_token()}),
    "SwiGLUExperts()": lambda: (moe_gate.SwiGLUExperts(HIDDEN, EXPERTS, 8).forward, {"rows": ROWS, "offsets": PLAN[0]}),
    "TopKGate()": lambda: (
        gate(jitter=0.1, sinkhorn_iterations=1, sequence_balance_coeff=0.1, capacity_factor=1.0).forward,
        {"x": tokens(), "mask": per_token()["mask"], **DOCUMENTS},
    ),
    "TopKGate.from_linear": lambda: (TopKGate.from_linear, {"linear": nn.Linear(HIDDEN, EXPERTS), "top_k": K}),
    "TopKGate.from_preset": lambda: (TopKGate.from_preset, {"name": "mixtral", "hidden_size": HIDDEN}),
}
every_call = pytest.mark.parametrize("name", [*NAMES, *METHODS])


@pytest.fixture(autouse=True)
def quick_and_quiet(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(moe_gate.jit, "build", list)  # What `prebuild` would compile.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)
    warnings.simplefilter("ignore")


def valid_call(name):
    """The function, and a value for each of its arguments."""
    function, given = (getattr(moe_gate, name), NAMES[name]()) if name in NAMES else METHODS[name]()
    parameters = inspect.signature(function).parameters.values()
    return function, {each.name: each.default for each in parameters if each.default is not each.empty} | given


def outcome(function, arguments):
    """What the call raises or returns. A new module is called too, since it must not accept what it cannot run on."""
    try:
        result = function(**arguments)
        if isinstance(result, AbstractContextManager):
            with result:
                if function is moe_gate.replay and arguments["recording"]:  # It must use its calls.
                    arguments["model"](tokens())
    except Exception as error:
        return error
    if isinstance(result, nn.Module) and not isinstance(result, moe_gate.SwiGLUExperts):
        first = result.gate if hasattr(result, "gate") else result
        if all(each.is_cpu for each in result.parameters()) and arguments.get("experts") is None:
            result(ones(*TOKENS, first.hidden_size))
    return result


def test_every_public_name_has_a_call():
    assert NAMES.keys() | RECORDS == set(moe_gate.__all__)


@every_call
def test_an_odd_argument_works_or_is_a_value_error(name):
    function, valid = valid_call(name)
    assert not isinstance(result := outcome(function, valid), Exception), result
    singles = [{key: odd} for key, value in valid.items() for odd in [*ODD, *spoiled(value)]]
    draw = random.Random(name)
    faults = []
    for change in [*singles, *(draw.choice(singles) | draw.choice(singles) for _ in range(PAIRS) if singles)]:
        error = outcome(function, valid | change)
        if isinstance(error, Exception) and not (isinstance(error, ValueError) and names_a_cause(error, valid)):
            faults.append(f"{change!r:.90}: {error!r:.200}")
    assert not faults, "\n".join(faults)


def names_a_cause(error, arguments):
    """Whether the message is ours, and names an argument, a projection that does not fit, or a lack of gates."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals["__name__"].startswith("moe_gate")
    return is_ours and re.search(rf"\b({'|'.join(arguments)}|experts|\w+_proj|this \w+ has no)\b", str(error))


@every_call
def test_a_flag_is_a_bool_or_0_or_1(name):
    function, valid = valid_call(name)
    for key in [key for key, value in valid.items() if isinstance(value, bool)]:
        for wrong in "false", 2, 0.5, [], torch.tensor(True):
            with pytest.raises(ValueError, match=rf"{key}\b.* True or False"):
                function(**valid | {key: wrong})
        assert not isinstance(result := outcome(function, valid | {key: int(valid[key])}), Exception), result


@every_call
def test_a_number_is_one_that_float32_can_hold(name):
    function, valid = valid_call(name)
    for key in [key for key, value in valid.items() if isinstance(value, float)]:
        for wrong in 1e39, -1e39, 10**39, math.nan:
            with pytest.raises(ValueError, match=f"{key}="):
                function(**valid | {key: wrong})


@every_call
def test_numpy_numbers_give_what_pythons_do(name):
    def run(convert):
        torch.manual_seed(0)
        function, valid = valid_call(name)
        result = outcome(function, {key: convert(value) for key, value in valid.items()})
        assert not isinstance(result, Exception), result
        return contents(result)

    kinds = {bool: np.bool_, int: np.int8, float: np.float32}
    assert run(lambda value: kinds.get(type(value), lambda same: same)(value)) == run(lambda value: value)


def contents(value):
    """The numbers inside a result, each with its type."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, int | float | np.generic):
        return type(value), value
    if isinstance(value, Mapping):
        return {key: contents(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return list(map(contents, value))
    return contents(vars(value)) if type(value).__module__.startswith(("moe_gate.nn", "moe_gate.r")) else None
