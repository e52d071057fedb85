"""Quantile balancing's histogram, from the reference and from every kernel, against margins in float64."""

from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F
from backends import on

from moe_gate.cuda.router import forward
from moe_gate.ops.router.verbs import route_by_rule
from moe_gate.options import RouterOptions

SCORES = {"softmax": lambda z: z.softmax(-1), "sigmoid": torch.sigmoid, "sqrt_softplus": lambda z: F.softplus(z).sqrt()}


def run(backend, p, histogram=True, **options):
    keyword = "torch" if backend.name.startswith("torch") else "cutlass"
    options = RouterOptions(True, backend=keyword, histogram=histogram, **options)
    return route_by_rule(p.x, p.weight, p.bias, p.rule, p.selection_bias, p.mask, p.indices, options=options)


def check(routing, p, counted):
    """Below each edge lie as many margins as there should, but for those within a rounding of it."""
    scores, bias = SCORES[p.rule.score](routing.logits[counted].double()), p.selection_bias.double()
    margins = ((scores + bias).sort(descending=True).values[:, p.rule.top_k, None] - scores).T.sort().values
    finite = bias[bias.isfinite()]
    edges = torch.linspace(finite.min().item() - 1, finite.max().item() + 1, 1001, dtype=torch.float64)[1:-1]
    edges, below = edges.to(bias.device).expand(len(bias), -1), routing.histogram.cumsum(1)
    fewest, most = (torch.searchsorted(margins.contiguous(), edges + slack) for slack in (-3e-6, 3e-6))
    assert routing.histogram.dtype == torch.int32
    assert (below[:, -1] == counted.sum()).all()
    assert ((fewest <= below[:, :-1]) & (below[:, :-1] <= most)).all()


@pytest.fixture
def ran(monkeypatch):
    """The kinds of kernel that were planned for calls with a histogram."""
    kinds, use = set(), forward.Forward.use

    def watched(self, option, *rest):
        kinds.update([option.kind] * self.call.histogram)
        return use(self, option, *rest)

    monkeypatch.setattr(forward.Forward, "use", watched)
    return kinds


@pytest.mark.hopper
@on("select", "split", "tiled", "decode", "persistent")
@pytest.mark.parametrize("integers", [False, True], ids=["floats", "ties"])
def test_each_kernel_counts_real_tokens_and_routes_as_without(backend, ran, integers):
    tokens = 131 if backend.name == "decode" else 20_011  # The persistent kernel's CTAs then take several tiles.
    p = backend.problem("kimi_k2", tokens, integers=integers, masked=True)
    for stats in False, True:
        routing = run(backend, p, stats=stats)
        check(routing, p, p.mask)
        oracle.check(routing, p)
        assert torch.equal(routing.histogram, run(backend, p, stats=stats).histogram)
    assert ran == {backend.name}


@on("torch", "select")
@pytest.mark.parametrize("variant", ["biased_257", "sqrt_softplus", "kimi_k2"])
@pytest.mark.parametrize("integers", [False, True], ids=["floats", "ties"])
def test_every_score_and_margins_beyond_the_bins(backend, variant, integers):
    p = backend.problem(variant, 199, integers=integers, masked=True, given_logits=True)
    p.x.mul_(4)
    check(run(backend, p), p, p.mask)


@on("torch", "select", "split", "tiled", "decode", "persistent")
def test_a_diverged_token_counts_for_nothing_and_a_retired_expert_moves_no_bin(backend):
    p = backend.problem("kimi_k2", 37)
    p.x[::5] = torch.nan
    p.selection_bias[3] = -torch.inf
    check(run(backend, p), p, ~p.x[:, 0].isnan())


@on("torch", "select")
def test_one_nan_logit_leaves_its_token_out(backend):
    p = backend.problem("kimi_k2", 37, given_logits=True)
    p.x[::5, 200] = torch.nan
    check(run(backend, p), p, ~p.x[:, 200].isnan())


@on("torch", "split")
def test_a_replay_counts_the_cutoffs_of_the_free_choice(backend):
    p = backend.problem("kimi_k2", 37, replay=True, masked=True)
    routing = run(backend, p)
    oracle.check(routing, p)
    assert torch.equal(routing.histogram, run(backend, replace(p, indices=None)).histogram)


@on("torch", "split")
def test_no_tokens_give_an_empty_histogram(backend):
    histogram = run(backend, backend.problem("kimi_k2", 0)).histogram
    assert histogram.shape == (384, 1000) and not histogram.any()
