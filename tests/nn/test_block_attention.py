"""`MixtureOfBlockAttention`, against a loop over tokens."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_gate import KeyValueCache, MixtureOfBlockAttention

LENGTH = 14
MASK = torch.tensor([[1] * LENGTH, [0, 0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0], [0] * LENGTH], dtype=torch.bool)
masks = pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "padded"])


def make(top_k=3, **options):
    torch.manual_seed(0)
    options = {"block_size": 2, "num_key_value_heads": 2, "dtype": torch.float64} | options
    return MixtureOfBlockAttention(16, 4, 8, top_k, **options)


def tokens(mask=None):
    x = torch.randn(3, LENGTH, 16, dtype=torch.float64)
    return (x if mask is None else x.masked_fill(~mask[..., None], torch.nan)).requires_grad_()


def loop(layer, x):
    """One sequence without padding."""
    q, k, v = (x @ layer.qkv_proj.T).view(len(x), 8, 8).split([4, 2, 2], 1)
    if layer.qk_norm:
        q, k = (h / (h.square().mean(-1, True) + 1e-6).sqrt() for h in (q, k))
        q, k = q * layer.q_norm, k * layer.k_norm
    turns = torch.exp(1j * torch.arange(len(x))[:, None, None] * 10000 ** (-torch.arange(4.0).double() / 4))
    q, k = (torch.view_as_real(torch.complex(h[..., :4], h[..., 4:]) * turns).flatten(2) for h in (q, k))
    out, size = x.new_zeros(len(x), 2, 2, 8), layer.block_size
    for t, head in itertools.product(range(len(x)), range(2)):
        queries, offered = q[t, 2 * head : 2 * head + 2], max(t // size + 1 - layer.local_blocks, 0)
        scores = k[: offered * size, head].view(offered, size, 8).mean(1) @ queries.sum(0)
        chosen = scores.argsort(descending=True)[: layer.top_k - layer.local_blocks].tolist()
        seen = [s for s in range(t + 1) if s // size >= offered or s // size in chosen]
        out[t, head] = (queries @ k[seen, head].T / 8**0.5).softmax(1) @ v[seen, head]
    return out.flatten(1) @ layer.o_proj.T


def assert_same_with_gradients(layer, x, y, real, expected):
    torch.testing.assert_close(y[real], expected)
    assert not y[~real].any()
    torch.testing.assert_close(*(torch.autograd.grad(z.sin().sum(), [x, *layer.parameters()]) for z in (y, expected)))


@masks
@pytest.mark.parametrize("options", [{}, {"local_blocks": 2}, {"block_size": 3, "top_k": 2, "qk_norm": True}], ids=str)
def test_result_and_gradients_match_a_loop(mask, options):
    layer, x, real = make(**options), tokens(mask), torch.ones_like(MASK) if mask is None else mask
    expected = torch.cat([loop(layer, each[keep]) for each, keep in zip(x, real, strict=True)])
    assert_same_with_gradients(layer, x, layer(x, mask), real, expected)


@masks
@given(cuts=st.sets(st.integers(0, 3 * LENGTH - 1), max_size=4))
@settings(max_examples=8)
def test_each_document_is_a_sequence_of_its_own(mask, cuts):
    layer, x, real = make(2), tokens(mask), torch.ones_like(MASK) if mask is None else mask
    documents = torch.tensor([i in cuts for i in range(3 * LENGTH)]).cumsum(0).view(3, LENGTH)
    lengths = [row[keep].unique_consecutive(return_counts=True)[1] for row, keep in zip(documents, real, strict=True)]
    expected = torch.cat([layer(each[None])[0] for each in x[real].split(torch.cat(lengths).tolist())])
    assert_same_with_gradients(layer, x, layer(x, mask, documents=documents), real, expected)


@masks
@torch.no_grad()
def test_a_cache_gives_the_whole_sequences_result(mask):
    layer, x, cache, steps = make(), tokens(mask), KeyValueCache(LENGTH + 3), []
    for a, b in itertools.pairwise([0, 5, 6, 7, 12, 13, 14]):
        steps.append(layer(x[:, a:b], None if mask is None else mask[:, a:b], cache=cache))
        cache = pickle.loads(pickle.dumps(cache))
    torch.testing.assert_close(torch.cat(steps, 1), layer(x, mask))


@torch.no_grad()
def test_beams_and_a_cropped_cache_choose_as_their_own_sequences_do():
    layer, x, cache, beams = make(), tokens(MASK), KeyValueCache(LENGTH), [1, 0, 1, 2]
    layer(x[:, :11], MASK[:, :11], cache=cache)
    cache.reorder(beams)
    cache.crop(8)
    x = torch.cat([x[beams, :8], torch.randn(4, 6, 16, dtype=x.dtype)], 1)
    steps = [layer(x[:, [place]], MASK[beams][:, [place]], cache=cache) for place in range(8, LENGTH)]
    torch.testing.assert_close(torch.cat(steps, 1), layer(x, MASK[beams])[:, 8:])


def test_it_compiles_into_one_graph_and_runs_under_autocast():
    layer, x, documents = make(dtype=torch.float32), tokens(MASK).float(), torch.arange(3 * LENGTH).view(3, -1) // 11
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = (each(x, MASK, documents=documents) for each in (compiled, layer))
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.hopper
def test_on_the_kernels():
    torch.manual_seed(0)
    layer = MixtureOfBlockAttention(256, 8, 128, 3, num_key_value_heads=2, device="cuda", dtype=torch.bfloat16)
    x, mask = torch.randn(2, 900, 256).to(layer.o_proj), torch.rand(2, 900, device="cuda") > 0.1
    documents, results = (torch.arange(1800, device="cuda") // 700).view(2, -1), []
    for layer.backend in "cutlass", "torch":
        y, cache = layer(x.requires_grad_(), mask, documents=documents), KeyValueCache(1000)
        with torch.no_grad():
            steps = [layer(x[:, part], mask[:, part], cache=cache) for part in (slice(899), slice(899, None))]
        results.append([y, *torch.autograd.grad(y.float().square().sum(), x), *steps])
    for got, expected in zip(*results, strict=True):  # A few near ties choose otherwise.
        errors = (got - expected).float().norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-6)
        assert errors.quantile(0.8) < 0.05
