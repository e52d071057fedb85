"""MiniMax-M3's patched sparse attention, against the stock model."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lookups import looked_up, prebuilt
from torch.utils._python_dispatch import TorchDispatchMode

import moe_gate
from moe_gate.hf.models import minimax

m3 = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")

TAKES_COUNTS = not hasattr(m3.MiniMaxM3VLIndexer, "build_block_mask")  # Otherwise left padding stays with the model.
LENGTH = 29
IDS = torch.randint(3, 64, (2, LENGTH), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def stock_model(**settings):
    torch.manual_seed(0)
    sizes = {
        **dict.fromkeys(
            ["hidden_size", "intermediate_size", "dense_intermediate_size", "shared_intermediate_size"], 32
        ),
        **dict.fromkeys(["bos_token_id", "eos_token_id"]),
        "vocab_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "initializer_range": 0.2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rotary_dim": 8,
        "index_head_dim": 16,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
        "num_hidden_layers": 3,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]},
    }
    return m3.MiniMaxM3VLForCausalLM(m3.MiniMaxM3VLTextConfig(**sizes | settings))


def pair(**settings):
    ours = copy.deepcopy(stock := stock_model(**settings))
    assert not moe_gate.patch(ours, experts=True).skipped
    return stock, ours


def mask_of(*spans):
    return torch.tensor([[begin <= slot < end for slot in range(LENGTH)] for begin, end in spans]).long()


@pytest.fixture
def calls(monkeypatch):
    calls = []
    monkeypatch.setattr(minimax, "attend", lambda *a, **k: calls.append(k) or moe_gate.attend(*a, **k))
    return calls


def assert_trains_alike(stock, ours, mask):
    real, results = torch.ones_like(IDS).bool() if mask is None else mask.bool(), []
    for model in stock, ours:
        logits = model(IDS, attention_mask=mask).logits[real]
        gradients = torch.autograd.grad(logits.sin().mean(), list(model.parameters()), allow_unused=True)
        results.append((logits, gradients))
    torch.testing.assert_close(results[1], results[0], **CLOSE)


@pytest.mark.parametrize("local_blocks", [0, 1, 2])
@pytest.mark.parametrize("padding", ["none", "right", "left", "gap"])
def test_logits_and_gradients_are_as_before(padding, local_blocks, calls):
    masks = {"right": mask_of((0, 29), (0, 18)), "left": mask_of((8, 29), (5, 26)), "gap": 1 - mask_of((0, 0), (7, 9))}
    models = pair(index_local_blocks=local_blocks)
    calls.clear()
    assert_trains_alike(*models, masks.get(padding))
    assert len(calls) == (0 if padding == "gap" or (padding == "left" and not TAKES_COUNTS) else 2)


@given(st.integers(0, LENGTH), st.integers(0, LENGTH), st.integers(0, LENGTH - 1))
@settings(max_examples=10)
def test_any_padding_at_the_ends(begin, end, other):
    assert_trains_alike(*pair(), mask_of((begin, end), (other, LENGTH)))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("padding", [0, 6])
def test_generating(options, padding, calls):
    options = options | {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    models, mask = pair(), mask_of((0, LENGTH), (padding, LENGTH))
    calls.clear()
    expected, got = (model.eval().generate(IDS, attention_mask=mask, **options) for model in models)
    torch.testing.assert_close(got.logits, expected.logits, **CLOSE)
    assert len(calls) == (0 if padding and not TAKES_COUNTS else 10)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("local_blocks", [0, 1, 2])
def test_generating_after_padding_on_the_right(options, local_blocks):
    """The first token then comes from a query that is padding, and the others follow a gap."""
    options = options | {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    models, mask = pair(index_local_blocks=local_blocks), mask_of((0, 26), (5, 17))
    expected, got = (model.eval().generate(IDS, attention_mask=mask, **options) for model in models)
    torch.testing.assert_close(got.logits, expected.logits, **CLOSE)


@pytest.mark.skipif(not TAKES_COUNTS, reason="a compiled model keeps its own attention")
@torch.no_grad()
def test_a_compiled_step_takes_padding_anywhere():
    stock, ours = pair(mlp_layer_types=["dense", "dense", "sparse"])
    mask, cache = 1 - mask_of((3, 5), (7, 27)), m3.DynamicCache(config=ours.config)
    ours(IDS[:, :-1], attention_mask=mask[:, :-1], cache=cache)
    got = torch.compile(ours, backend="eager", fullgraph=True)(IDS[:, -1:], attention_mask=mask, cache=cache).logits
    torch.testing.assert_close(got, stock(IDS, attention_mask=mask).logits[:, -1:], **CLOSE)


def test_checkpointing_and_a_pickle():
    stock, ours = pair()
    ours = pickle.loads(pickle.dumps(ours))
    ours.gradient_checkpointing_enable()
    assert isinstance(ours.model.layers[1].self_attn, minimax.PatchedSparseAttention)
    assert_trains_alike(stock, ours, mask_of((0, 20), (5, 29)))


@pytest.mark.skipif(not TAKES_COUNTS, reason="a compiled model keeps its own attention")
def test_it_compiles_into_one_graph():
    stock, ours = pair(mlp_layer_types=["dense", "dense", "sparse"])
    graphs, mask = [], mask_of((0, 20), (5, 29))
    compiled = torch.compile(ours, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    assert_trains_alike(stock, compiled, mask)
    assert graphs[0].count("ops.moe_gate.route_blocks") == 2
    with pytest.raises(RuntimeError, match="padding between a prompt's tokens"):
        compiled(IDS, attention_mask=1 - mask_of((0, 0), (7, 9)))


def test_no_tensor_is_quadratic_in_the_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sizes = []
    for model in pair(sparse_attention_config={"sparse_attention_freq": [1]}, num_hidden_layers=1):
        with Largest() as largest:
            model(torch.zeros(1, 512, dtype=torch.long)).logits.sum().backward()
        sizes.append(largest.size)
    assert sizes[1] < 512**2 <= sizes[0]


def test_only_sparse_layers_are_patched_and_undo_restores_them():
    report = moe_gate.patch(model := stock_model(), experts=True)
    assert [name for name in report.patched if "attn" in name] == [f"model.layers.{i}.self_attn" for i in (1, 2)]
    report.undo()
    assert {type(layer.self_attn) for layer in model.model.layers} == {m3.MiniMaxM3VLAttention}
    model.set_attn_implementation("eager")
    assert "'eager'" in moe_gate.patch(model, experts=True).skipped["model.layers.1.self_attn"]


def test_a_hooked_indexer_is_called():
    (stock, ours), seen = pair(), []
    ours.model.layers[1].self_attn.indexer.register_forward_hook(lambda *_: seen.append(1))
    assert_trains_alike(stock, ours, None)
    assert seen


def test_prebuild_builds_what_the_model_looks_up():
    model = pair(index_block_size=64)[1].bfloat16()
    wanted = looked_up(lambda: model(IDS))
    assert prebuilt(model) == wanted
    assert any("16 blocks of 64" in build.name for build in wanted)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("queries", [1, 700])
def test_left_padding_on_the_kernels(queries):
    """Against the reference, which the tests above compare with the model. It needs no recent transformers."""
    layer = pair(head_dim=128, index_head_dim=128, index_block_size=128)[1].model.layers[1].self_attn
    shapes = (queries, 4), (750, 2), (750, 2), (queries, 2), (750, 1)
    operands = [torch.randn(4, *shape, 128, device="cuda").round() for shape in shapes]  # The scores are exact.
    rows = minimax._Rows(torch.full((4,), 700, device="cuda"), torch.tensor([0, 37, 256, 650], device="cuda"))
    real, results = torch.arange(700 - queries, 700, device="cuda") >= rows.first[:, None], []
    for layer.backend, dtype in ("cutlass", torch.bfloat16), ("torch", torch.float64):
        q, k, v, index_q, index_k = (each.to(dtype).requires_grad_() for each in operands)
        blocks = layer._route(index_q, index_k, rows)
        out = layer._attend(q, k, v, blocks, rows)[real]
        results.append((blocks, out, *torch.autograd.grad(out, (q, k, v), operands[0][real].to(dtype))))
    assert torch.equal(results[0][0], results[1][0])
    for got, expected in zip(results[0][1:], results[1][1:], strict=True):
        assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore:moe_gate.patch left all the experts")
def test_on_the_kernels(calls):
    stock = stock_model(head_dim=128, index_head_dim=128, index_block_size=128, mlp_layer_types=["dense"] * 3)
    ours = copy.deepcopy(stock.to("cuda", torch.bfloat16))
    moe_gate.patch(ours, experts=True, backend="cutlass")
    ids = torch.randint(64, (2, 700), generator=torch.Generator().manual_seed(0)).cuda()
    mask = torch.ones_like(ids)
    mask[1, : 150 * TAKES_COUNTS] = mask[0, 650:] = 0

    def run(model):
        logits = model(ids, attention_mask=mask).logits[mask.bool()]
        (gradient,) = torch.autograd.grad(logits.float().sin().sum(), model.model.embed_tokens.weight)
        with torch.no_grad():
            cache = {"cache" if TAKES_COUNTS else "past_key_values": m3.DynamicCache(config=model.config)}
            steps = [model(part, **cache).logits for part in ids.split([698, 1, 1], 1)]
        return logits, gradient, torch.cat(steps[1:])

    calls.clear()
    for got, expected in zip(run(ours), run(stock), strict=True):  # A few near ties choose otherwise.
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1
    assert [call["backend"] for call in calls] == ["cutlass"] * 8
