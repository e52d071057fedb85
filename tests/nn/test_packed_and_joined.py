"""A gate's sequences, when several share a row and when one comes in steps."""

import pytest
import torch
from gate_models import HIDDEN, tokens
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moe_gate
from moe_gate.nn.documents import first_tokens, ids_from_positions

ROWS = st.lists(st.lists(st.tuples(st.integers(-1, 1), st.booleans()), min_size=7, max_size=7), min_size=1, max_size=3)


@given(ROWS, st.sampled_from(["softmax", "sigmoid"]))
def test_the_loss_of_packed_rows_is_the_mean_over_their_documents(rows, score):
    documents, mask = torch.tensor(rows).unbind(-1)
    mask, x = mask.bool(), tokens(len(rows), 7)
    gate = moe_gate.TopKGate(HIDDEN, 8, 2, score=score, sequence_balance_coeff=1.0)
    moe_gate.set_auxiliary_loss_scale(gate, 1)
    (0 * gate(x, mask, documents=documents).weights.sum()).backward()

    alone = []
    for row, real, ids in zip(x, mask, documents, strict=True):
        parts = row[real].split(ids[real].unique_consecutive(return_counts=True)[1].tolist()) if real.any() else []
        alone += [moe_gate.route(part, gate.weight, 2, score=score, stats=True).balance_loss() for part in parts]
    expected = sum(alone, 0 * gate.weight.sum()) / max(len(alone), 1)
    torch.testing.assert_close(moe_gate.auxiliary_losses(gate)["sequence_balance"][0], expected)
    torch.testing.assert_close(gate.weight.grad, torch.autograd.grad(expected, gate.weight)[0])


@given(ROWS, st.booleans())
def test_positions_tell_the_same_documents_as_ids(rows, counts_padding):
    documents, real = torch.tensor(rows).unbind(-1)
    real = real.bool()
    first = first_tokens(documents, real)
    counted = torch.arange(7).expand_as(real) if counts_padding else real.cumsum(1)
    positions = (counted - counted.gather(1, first)).masked_fill(~real, 1)
    assert torch.equal(first_tokens(ids_from_positions(positions, real), real)[real], first[real])


def test_expert_choice_takes_documents():
    layer, x = moe_gate.MoE(moe_gate.ExpertChoiceGate(HIDDEN, 8, 2.0), 8), tokens(2, 6)
    assert torch.equal(layer(x, documents=torch.arange(12).view(2, 6) // 3), layer(x))


@pytest.mark.parametrize("wrap", [lambda gate: gate, checkpoint_wrapper], ids=["ours", "any module"])
def test_a_layer_gives_its_gate_the_documents(wrap):
    gate, x, losses = moe_gate.TopKGate(HIDDEN, 8, 2, sequence_balance_coeff=1.0), tokens(2, 6), []
    layer = moe_gate.MoE(wrap(gate), 8)
    for rows, documents in (x, torch.arange(12).view(2, 6) // 3), (x.view(4, 3, HIDDEN), None):
        layer(rows, documents=documents)
        losses.append(moe_gate.auxiliary_losses(layer, reset=True))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("documents", [torch.zeros(2, 7), torch.zeros(7, dtype=torch.int64), [[0] * 7] * 2])
def test_bad_documents_are_named(documents):
    with pytest.raises(ValueError, match="documents (has dtype|has shape|is a list)"):
        moe_gate.TopKGate(HIDDEN, 8, 2, sequence_balance_coeff=1.0)(tokens(2, 7), documents=documents)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64])
def test_documents_may_be_any_integers(dtype):
    documents = torch.tensor([[3, 3, 0, 0, 0, 3]])
    assert first_tokens(documents.to(dtype), documents >= 0).tolist() == [[0, 0, 2, 2, 2, 5]]


def recorded(gate, *steps):
    with moe_gate.record(gate) as recording:
        for step in steps:
            gate(step)
    return recording


def test_a_gates_steps_join_along_the_length():
    gate, x = moe_gate.TopKGate(HIDDEN, 8, 2), tokens(3, 7)
    joined, whole = recorded(gate, *x.split([5, 1, 1], 1)).joined(), recorded(gate, x)
    torch.testing.assert_close((joined.indices, joined.load), (whole.indices, whole.load))


@pytest.mark.parametrize("shapes", [[(6,), (2,)], [(2, 3), (3, 1)]])
def test_steps_that_are_not_of_one_batch_do_not_join(shapes):
    with pytest.raises(ValueError, match="of one batch size"):
        recorded(moe_gate.TopKGate(HIDDEN, 8, 2), *(tokens(*shape) for shape in shapes)).joined()
