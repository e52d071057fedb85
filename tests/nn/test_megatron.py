"""Agreement with Megatron's own functions. Optional: `pip install --no-deps megatron-core`."""

import warnings

import pytest
import torch
from gate_models import gate_on

import moe_gate

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # About the GPU libraries that it goes without.
    megatron = pytest.importorskip("megatron.core.transformer.moe.moe_utils")

TOKENS, EXPERTS, K = 60, 16, 4


@pytest.fixture
def logits():
    torch.manual_seed(0)
    return (torch.randn(TOKENS, EXPERTS) + torch.linspace(0, 1, EXPERTS)).requires_grad_()


def assert_same_loss(ours, theirs, logits):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, theirs)), rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"renormalize": False}, {"use_pre_softmax": True}),
        (
            {"score": "sigmoid", "scale": 2.5, "num_groups": 4, "top_groups": 2, "group_top": K // 2},
            {"score_function": "sigmoid", "scaling_factor": 2.5, "num_groups": 4, "group_topk": 2},
        ),
    ],
)
def test_weights(logits, ours, theirs):
    bias = torch.randn(EXPERTS) * 0.1 if "score" in ours else None
    wanted, _ = megatron.topk_routing_with_score_function(logits, K, expert_bias=bias, **theirs)
    torch.testing.assert_close(moe_gate.select(logits, K, selection_bias=bias, **ours).dense(), wanted)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_balance_loss(logits, score):
    chosen, scores = megatron.compute_routing_scores_for_aux_loss(logits, K, score)
    theirs = megatron.switch_load_balancing_loss_func(scores, chosen.sum(0), TOKENS, K, EXPERTS, 1.0)
    assert_same_loss(moe_gate.select(logits, K, score=score, stats=True).balance_loss(), theirs, logits)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_sequence_balance_loss(logits, score):
    batch, length = 3, TOKENS // 3
    # Megatron's tokens are [length, batch], and it takes the sequences as that many more experts.
    chosen, scores = (t.view(length, -1) for t in megatron.compute_routing_scores_for_aux_loss(logits, K, score))
    theirs = megatron.switch_load_balancing_loss_func(scores, chosen.sum(0), length, K, EXPERTS, 1.0) / batch
    routing = moe_gate.select(logits.view(length, batch, -1).transpose(0, 1), K, score=score, return_logits=True)
    assert_same_loss(moe_gate.sequence_balance_loss(routing, score), theirs, logits)


def test_z_loss(logits):
    real = torch.arange(TOKENS) % 3 != 0
    theirs = megatron.z_loss_func(logits, 1.0, padding_mask=~real)
    assert_same_loss(moe_gate.select(logits, K, mask=real, stats=True).z_loss(), theirs, logits)


def test_selection_bias_rule(logits, monkeypatch):
    gate, x = gate_on(logits.detach(), K, score="sigmoid", selection_bias=True)
    theirs = torch.zeros(EXPERTS)
    # Its all-reduce over one rank would change nothing.
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *args, **kwargs: None)
    monkeypatch.setattr(megatron.parallel_state, "get_tensor_and_data_parallel_group", lambda **kwargs: None)
    for _ in range(20):
        gate(x)
        theirs = megatron.get_updated_expert_bias(gate.load.float(), theirs, 1e-2)
        moe_gate.update_selection_bias(gate, 1e-2)
        torch.testing.assert_close(gate.selection_bias, theirs)


def test_dropping_by_weight(logits):
    weights, chosen = megatron.topk_routing_with_score_function(logits, K)
    wanted, _ = megatron.apply_router_token_dropping(weights, chosen, K, capacity_factor=0.9)
    routing = moe_gate.limit_capacity(moe_gate.select(logits, K), 0.9)
    assert routing.dropped.any()
    torch.testing.assert_close(routing.dense(), wanted)


def test_sinkhorn(logits):
    gate, x = gate_on(logits.detach(), K, sinkhorn_iterations=30)
    assert torch.equal(gate(x).indices, megatron.sinkhorn(x.double(), tol=1e-6).topk(K).indices)
