"""vLLM's MoE blocks on the CPU, with and without the plug-in. `make test-vllm` runs these."""

import importlib.metadata
import json
import logging
from types import SimpleNamespace
from unittest import mock

import checkpoints
import pytest
import torch
from checkpoints import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K
from safetensors.torch import load_file

from moe_gate import jit
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.experts import gemm
from moe_gate.cuda.router import builds, sharing
from moe_gate.operators import is_plain
from moe_gate.ops.router import verbs
from moe_gate.ops.router.plan import cached_plan
from moe_gate.vllm import logger

pytestmark = pytest.mark.skipif(not any(importlib.metadata.distributions(name="vllm")), reason="needs vLLM")

X = torch.randn(37, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
GATES_HANDED_OVER = "qwen3", "deepseek"
MODELS = [
    *((family, None) for family in checkpoints.FAMILIES),
    ("qwen3", "fp8"),
    ("deepseek", "fp8"),
    ("deepseek", "compressed-fp8"),
    ("deepseek", "int4"),
    ("gpt-oss", "mxfp4"),
    ("mixtral", "v4-mxfp4"),
]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes each checkpoint once."""
    folders = {}

    def write(family, format=None, *, expand=False, **changes):
        key = repr((family, format, format and expand, changes))
        if key not in folders:
            folders[key] = checkpoints.write(tmp_path_factory.mktemp("model"), family, format, expand=expand, **changes)
        return folders[key]

    return write


@pytest.fixture(autouse=True)
def lab(monkeypatch, write):
    """The plug-in plans for an H100 and builds nothing. Its calls get the reference, since the tensors are on a CPU."""
    import on_cpu

    from moe_gate.vllm import experts, router, runner

    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    lab = SimpleNamespace(Engine=on_cpu.Engine, warnings=lines, card_arch=runner.card_arch, write=write)
    monkeypatch.setattr(runner, "card_arch", lambda _: HOPPER)
    runner._build.cache_clear()
    for name in "build", "build_in_background", "obstacle":
        monkeypatch.setattr(jit, name, mock.Mock(return_value=None))
    for module, name in (router, "route_by_rule"), (experts, "apply_experts"):
        setattr(lab, name, mock.Mock(wraps=getattr(module, name)))
        monkeypatch.setattr(module, name, getattr(lab, name))
    return lab


def assert_same(got, expected, format=None):
    """For each token. fp8 rounds the activations too, and stock runs the expanded weights."""
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    assert float(errors.max()) < (0.08 if format and "fp8" in format else 0.015)


@pytest.mark.parametrize(("family", "format"), MODELS)
def test_a_block_gives_stocks_result(lab, family, format):
    expected = lab.Engine(lab.write(family, format, expand=True), stock=True)(X)
    assert not lab.route_by_rule.called and not lab.apply_experts.called

    engine = lab.Engine(lab.write(family, format))
    assert_same(engine(X), expected, format)
    assert not lab.warnings
    lab.route_by_rule.assert_called_once()
    lab.apply_experts.assert_called_once()
    assert (lab.route_by_rule.call_args.args[1] is not None) == (family in GATES_HANDED_OVER)
    assert engine.runner.gate is (engine.block.gate if family in GATES_HANDED_OVER else None)
    for weight in lab.apply_experts.call_args.args[2:]:  # On a GPU, a tensor subclass would get the slow reference.
        assert is_plain(weight.data, weight.scales) if format else is_plain(weight)


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_float16_gives_stocks_result(lab, format):
    """DeepSeek's block then divides its shared expert by the routed scale, so that no sum overflows."""
    expected = lab.Engine(lab.write("deepseek", format, expand=True), stock=True, dtype="float16")(X.half())
    assert_same(lab.Engine(lab.write("deepseek", format), dtype="float16")(X.half()), expected, format)
    assert lab.apply_experts.call_args.args[0].dtype == torch.float16 and not lab.warnings


@pytest.mark.parametrize("split", ["tensor", "expert"])
@pytest.mark.parametrize(
    ("family", "format"), [("qwen3", None), ("qwen3", "fp8"), ("deepseek", "int4"), ("gpt-oss", "mxfp4")]
)
def test_two_ranks_add_up_to_stocks_result(lab, family, format, split):
    expected, folder = lab.Engine(lab.write(family, format, expand=True), stock=True)(X), lab.write(family, format)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": split == "expert"}
    assert_same(sum(lab.Engine(folder, rank=rank, **options)(X) for rank in range(2)), expected, format)
    shape = (EXPERTS // 2, HIDDEN, INTERMEDIATE) if split == "expert" else (EXPERTS, HIDDEN, INTERMEDIATE // 2)
    assert [call.args[3].shape for call in lab.apply_experts.call_args_list] == [shape] * 2


def test_shards_of_gpt_oss_may_be_padded(lab):
    """Its 2,880 does not divide into whole groups for most numbers of ranks, and neither does 160 for two."""
    options = {"family": "gpt-oss", "format": "mxfp4", "intermediate_size": 160}
    expected, folder = lab.Engine(lab.write(**options, expand=True), stock=True)(X), lab.write(**options)
    assert_same(sum(lab.Engine(folder, rank=rank, tensor_parallel_size=2)(X) for rank in range(2)), expected)
    assert lab.apply_experts.call_count == 2


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"norm_topk_prob": False}),
        ("deepseek", {"n_group": 1, "topk_group": 1}),
        ("deepseek", {"scoring_func": "softmax"}),
        ("deepseek", {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "norm_topk_prob": False}),
        ("deepseek", {"moe_router_dtype": "float32"}),
    ],
    ids=str,
)
def test_other_rules_give_stocks_result_and_captured_ids(lab, family, changes):
    folder = lab.write(family, **changes)
    ours, stock = lab.Engine(folder), lab.Engine(folder, stock=True)
    for engine in ours, stock:
        engine.runner.router.set_capture_fn(mock.Mock())
    assert_same(ours(X), stock(X))
    assert torch.equal(*(engine.runner.router.capture_fn.call_args.args[0].sort().values for engine in (ours, stock)))
    assert lab.route_by_rule.call_args.args[1].data_ptr() == ours.block.gate.weight.data_ptr()


def test_eplb_maps_our_ids_and_moves_our_weights(lab, monkeypatch):
    from vllm.model_executor.layers.fused_moe.router import base_router

    folder = lab.write("deepseek", "fp8")
    expected, places = lab.Engine(folder)(X), torch.randperm(EXPERTS, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(base_router, "eplb_map_to_physical_and_record", lambda topk_ids, **_: places[topk_ids].int())
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
    ranks = [lab.Engine(folder, rank=rank, **options) for rank in range(2)]
    for halves in zip(*(engine.runner.get_expert_weights() for engine in ranks), strict=True):
        for half, moved in zip(halves, torch.cat(halves)[places.argsort()].chunk(2), strict=True):
            half.copy_(moved)
    for engine in ranks:
        assert engine.runner.eplb_state is not None
        engine.runner.router.eplb_state = mock.MagicMock()  # The model runner would fill it in.
    assert_same(sum(engine(X) for engine in ranks), expected)
    assert lab.apply_experts.call_count == 3


@pytest.mark.parametrize("way", ["load_weights", "layerwise", "direct"])
@pytest.mark.parametrize(
    ("family", "format"), [("qwen3", None), ("qwen3", "fp8"), ("deepseek", "int4"), ("gpt-oss", "mxfp4")]
)
def test_weights_reload_in_place(lab, family, format, way):
    from vllm.model_executor.model_loader import reload

    if way == "direct":
        pytest.importorskip(f"{reload.__name__}.direct")  # Later releases have it, and prefer it.
    engine, other = lab.Engine(lab.write(family, format)), lab.write(family, format, seed=1)
    before, addresses = engine(X), [each.data_ptr() for each in engine.block.parameters()]
    with engine.active():
        if way == "layerwise":
            reload.initialize_layerwise_reload(engine.model)
        elif way == "direct":
            assert reload.direct.reloads_directly(engine.model)
            reload.start_reload(engine.model)
        engine.model.load_weights(load_file(other / "model.safetensors").items())
        if way == "layerwise":
            reload.finalize_layerwise_reload(engine.model, engine.config.model_config)
        elif way == "direct":
            reload.finish_reload(engine.model, engine.config.model_config, torch.device("cpu"))
    assert addresses == [each.data_ptr() for each in engine.block.parameters()]  # So CUDA graphs stay valid.
    assert torch.equal(engine(X), lab.Engine(other)(X)) and not torch.equal(engine(X), before)


@pytest.mark.parametrize("family", ["deepseek", "gpt-oss"])
def test_a_block_compiles_to_one_graph(lab, family):
    engine = lab.Engine(lab.write(family))
    compiled = torch.compile(engine.block, fullgraph=True, backend="aot_eager", dynamic=True)
    for x in X, X[:5]:
        assert torch.equal(engine(x, compiled), engine(x))
    assert lab.apply_experts.call_count == 4


@pytest.mark.parametrize(("family", "format"), [("qwen3", "fp8"), ("deepseek", "int4"), ("gpt-oss", "mxfp4")])
def test_start_up_builds_what_the_calls_need(lab, monkeypatch, family, format):
    engine = lab.Engine(lab.write(family, format))
    jit.build.assert_called_once()  # All of them in one call, and so side by side.
    assert jit.build_in_background.call_args == jit.build.call_args
    monkeypatch.setattr(verbs, "cached_plan", spy := mock.Mock(wraps=cached_plan))  # Only plain tensors reach it.
    engine(X)
    needed = {
        *builds(cached_plan(*spy.call_args.args).call, HOPPER),
        gemm.build(torch.bfloat16, format, torch.bfloat16),
    }
    assert needed <= set(jit.build.call_args.args[0])


def test_the_router_shares_its_workspaces_between_graphs(lab):
    seen = []
    lab.route_by_rule.side_effect = lambda *_, **__: seen.append(sharing.pool_workspace.get()) or mock.DEFAULT
    lab.Engine(lab.write("qwen3"))(X)
    with sharing.share_workspaces():
        assert seen == [sharing.pool_workspace.get()]
    assert seen != [sharing.pool_workspace.get()]


@pytest.mark.parametrize("is_marked", [True, False])
def test_rows_that_pad_a_batch_reach_no_expert(lab, monkeypatch, is_marked):
    from vllm import envs
    from vllm.forward_context import get_forward_context

    monkeypatch.setattr(envs, "VLLM_MOE_SKIP_PADDING", is_marked)  # Without it, vLLM's mask is out of date.
    engine, is_padding = lab.Engine(lab.write("qwen3")), torch.empty(len(X), dtype=torch.bool)

    def two_passes(x):
        get_forward_context().is_padding = is_padding
        for real in 20, 30:
            torch.ge(torch.arange(len(X)), real, out=is_padding)
            results = [layer.mlp(x) for layer in engine.model.model.layers]
        return results[-1]

    expected, got = engine(X), engine(X, two_passes)
    assert_same(got[:30], expected[:30])
    assert bool(got[30:].any()) != is_marked
    assert len({id(call.args[1].kept) for call in lab.apply_experts.call_args_list[-checkpoints.LAYERS :]}) == 1


def test_a_parameter_that_is_replaced_is_read_anew(lab):
    engine = lab.Engine(lab.write("qwen3", "fp8"))
    before, layer = engine(X), engine.runner.routed_experts
    layer.w2_weight_scale_inv = torch.nn.Parameter(2 * layer.w2_weight_scale_inv, requires_grad=False)
    assert torch.equal(engine(X), 2 * before)


def layers(lab, make_options=dict, **options):
    """The same bare layer, with and without the plug-in. These reach settings that no model here has."""
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    factory, folder = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE, lab.write("mixtral")
    options = {"top_k": TOP_K, "params_dtype": torch.bfloat16, "prefix": "bare.experts"} | options
    results = []
    for engine in lab.Engine(folder), lab.Engine(folder, stock=True):
        torch.manual_seed(0)
        with engine.active():
            layer = factory(EXPERTS, hidden_size=HIDDEN, intermediate_size=64, **options, **make_options())
            for each in layer.parameters():
                each.data.normal_(0, 0.1)
            process_weights_after_loading(layer, engine.config.model_config, torch.device("cpu"))
        logits = torch.randn(len(X), EXPERTS)
        results.append(engine(X, lambda x, layer=layer, logits=logits: layer(x, logits)))
    return results


BIAS = torch.linspace(-0.1, 0.1, EXPERTS)


@pytest.mark.parametrize(
    "options",
    [
        {"scoring_func": "sigmoid", "renormalize": False},
        {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 1.5},
        {"scoring_func": "softmax", "e_score_correction_bias": BIAS, "routed_scaling_factor": 1.5},
        {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": BIAS, "routed_scaling_factor": 1.5},
        {"apply_router_weight_on_input": True, "top_k": 1, "scoring_func": "sigmoid", "renormalize": False},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "relu2_no_mul"},
        {"activation": "swiglustep"},
        {"swiglu_limit": 1.5},
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 1.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0},
    ],
    ids=lambda options: "-".join(str(value) for value in options.values() if value is not BIAS),
)
def test_a_layers_settings_give_stocks_result(lab, options):
    if "no_mul" in options.get("activation", ""):
        options = options | {"ckpt_names": ("up_proj", "down_proj", None)}
    assert_same(*layers(lab, **options))
    assert lab.route_by_rule.call_count == lab.apply_experts.call_count == 1


@pytest.mark.parametrize("kind", ["float32", "biased", "subclass"])
def test_a_gate_is_fused_only_if_it_is_a_plain_linear_layer(lab, kind):
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    class Negated(GateLinear):
        def forward(self, x):
            return super().forward(-x)

    options = {"params_dtype": torch.bfloat16, "bias": kind == "biased"}
    if kind == "float32":
        options |= {"params_dtype": torch.float32, "out_dtype": torch.float32}
    gate = Negated if kind == "subclass" else GateLinear
    assert_same(*layers(lab, lambda: {"gate": gate(HIDDEN, EXPERTS, **options)}))
    assert (lab.route_by_rule.call_args.args[1] is None) == (kind == "subclass")


def test_a_router_that_stays_stock_may_mark_slots_as_padding(lab):
    def route(hidden_states, gating_output, topk, renormalize):
        weights, ids = gating_output.topk(topk)
        ids[::3, 1:] = -1
        return weights, ids.int()

    assert_same(*layers(lab, custom_routing_function=route))
    assert lab.apply_experts.called and not lab.route_by_rule.called
    assert lab.warnings == [
        "moe_gate runs the experts of bare.experts, and leaves its router stock: it is a CustomRoutingRouter"
    ]


def test_fused_shared_experts_are_further_slots(lab, monkeypatch):
    from vllm.model_executor.layers.fused_moe import expert_map_manager, layer

    monkeypatch.setattr(expert_map_manager.ExpertMapManager, "_init_aiter_shared_experts_topK_buffer", mock.Mock())
    monkeypatch.setattr(
        layer, "determine_expert_counts", lambda experts, _, shared, __: (experts, experts, shared or 0)
    )
    assert_same(*layers(lab, scoring_func="sigmoid", e_score_correction_bias=BIAS, n_shared_experts=1))
    assert lab.apply_experts.call_args.args[1].indices[:, TOP_K].eq(EXPERTS).all()
    assert lab.apply_experts.call_args.args[2].shape[0] == EXPERTS + 1


def assert_stays_stock(lab, engine, reason):
    assert len(lab.warnings) == checkpoints.LAYERS
    assert lab.warnings[-1].startswith(f"moe_gate leaves {engine.runner.layer_name} stock: ")
    assert reason in lab.warnings[-1]
    assert type(engine.runner._quant_method).__module__.startswith("vllm.")
    assert "_compute_routing" not in vars(engine.runner.router)
    assert not jit.build.called and not jit.build_in_background.called


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        (checkpoints.int4(group_size=128), "groups of 32"),
        (checkpoints.int4(num_bits=8, group_size=64), "int4"),
        (checkpoints.int4(symmetric=False), "symmetric"),
        (checkpoints.QUANTIZATION["fp8"] | {"weight_block_size": None}, "128 by 128"),
    ],
)
def test_another_format_stays_stock(lab, quantization, reason):
    engine = lab.Engine(lab.write("qwen3", quantization_config=quantization), load=False)
    assert_stays_stock(lab, engine, reason)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "float32"}, "the tokens are torch.float32"),
        ({"moe_backend": "triton"}, "moe_backend asks for 'triton'"),
        ({"enable_lora": True}, "LoRA"),
        ({"cpu_offload_gb": 1}, "offloaded weights"),
        ({"load_format": "modelexpress"}, "another engine's weights"),
    ],
)
def test_a_feature_that_we_lack_leaves_the_layer_stock(lab, options, reason):
    assert_stays_stock(lab, lab.Engine(lab.write("qwen3"), load=False, **options), reason)


@pytest.mark.parametrize("reason", ["sm_80 has no grouped GEMM", "need an NVIDIA GPU", "no nvcc"])
def test_without_our_kernels_a_layer_gives_stocks_bits(lab, monkeypatch, reason):
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    from moe_gate.vllm import runner

    if reason == "no nvcc":
        jit.obstacle.return_value = reason
    else:
        monkeypatch.setattr(runner, "card_arch", lab.card_arch if "GPU" in reason else lambda _: "sm_80")
    stock = lab.Engine(folder := lab.write("qwen3"), stock=True)
    backend = stock.runner._quant_method.unquantized_backend, stock.runner._quant_method.experts_cls
    monkeypatch.setattr(method, "select_unquantized_moe_backend", lambda **_: backend)
    engine = lab.Engine(folder)
    assert_stays_stock(lab, engine, reason)
    assert torch.equal(engine(X), stock(X))


def test_a_models_own_runner_is_reported(lab):
    from vllm.model_executor.layers.fused_moe import MoERunner

    engine = lab.Engine(lab.write("mixtral"), stock=True)
    with engine.active():
        runner = engine.runner
        type("Latent", (MoERunner,), {})("other", runner.moe_config, runner.router, runner.routed_experts)
    assert lab.warnings[-1] == f"moe_gate leaves {runner.layer_name} stock: the model has its own Latent"


def test_a_hook_that_has_changed_leaves_everything_stock(lab, monkeypatch):
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

    from moe_gate.vllm import register

    monkeypatch.delitem(op_registry_oot, "MoERunner")
    monkeypatch.setattr(BaseRouter, "_compute_routing", lambda self, logits: None)
    register()
    assert "MoERunner" not in op_registry_oot
    assert len(lab.warnings) == 1 and "BaseRouter._compute_routing" in lab.warnings[0]


def test_the_timing_example_hands_its_options_to_vllm(lab, monkeypatch, tmp_path):
    import time_vllm
    import vllm

    monkeypatch.setattr(vllm.LLM, "__init__", start := mock.Mock(return_value=None))
    argv = [str(folder := lab.write("qwen3")), "--batches", "1", "9", "--tensor-parallel-size", "2", "-cc"]
    time_vllm.start_engine(*time_vllm.parse_arguments([*argv, json.dumps({"cudagraph_capture_sizes": [9]})]))
    given = start.call_args.kwargs
    assert (given["model"], given["max_num_seqs"], given["tensor_parallel_size"]) == (str(folder), 9, 2)
    assert given["skip_tokenizer_init"] and not given["enable_prefix_caching"]
    assert time_vllm.count_our_layers(lab.Engine(folder).model) == checkpoints.LAYERS
    assert time_vllm.count_our_layers(lab.Engine(folder, stock=True).model) == 0
