"""Quantile balancing of patched models, by hand and through the callback."""

import pytest
import torch
from test_callback import LEARNING_RATE, rows, trainer
from test_patch_models import IDS, PADDING, assert_close, tiny

import moe_gate
from moe_gate.nn.training.balancing import selection_biases

RIGHT = PADDING.flip(1)


def balanced(name="deepseek_v3", **options):
    model = tiny(name)
    for router in model.modules():
        if hasattr(router, "num_group"):
            router.num_group = router.topk_group = 1
    moe_gate.patch(model, balancing="quantile", **options)
    return model


def histograms(model):
    return [model.get_submodule(name).accumulators().histogram for name in selection_biases(model)]


@pytest.mark.parametrize("name", ["deepseek_v3", "minimax_m2", "ernie4_5_moe"])
@pytest.mark.parametrize("z_coeff", [0, 0.1])
def test_a_padded_batch_under_checkpointing_moves_the_bias_as_its_sequences_do(name, z_coeff):
    alone, model = balanced(name).train(), balanced(name, z_coeff=z_coeff).train()
    for row, real in zip(IDS, RIGHT, strict=True):
        alone(row[real][None])
    model.gradient_checkpointing_enable()
    logits = model(IDS, RIGHT, use_cache=False).logits
    assert_close(logits[RIGHT], alone.eval()(IDS, RIGHT).logits[RIGHT])
    (moe_gate.add_auxiliary_losses(model, logits.sum()) if z_coeff else logits.sum()).backward()
    assert all((each.sum(1) == RIGHT.sum()).all() for each in histograms(model))

    before = [bias.clone() for bias in selection_biases(model).values()]
    for each in alone.train(), model:
        moe_gate.update_selection_bias(each, 1.0)
    torch.testing.assert_close(selection_biases(model), selection_biases(alone), rtol=0, atol=5e-3)
    assert not any(map(torch.equal, before, selection_biases(model).values()))


def test_the_callback_takes_the_steps_of_a_loop(tmp_path):
    run = trainer(balanced(), tmp_path, count=8, rate=1.0)
    run.train()
    model, data = balanced().train(), rows(8)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for first in 0, 4:
        batches = [torch.utils.data.default_collate(data[row : row + 2]) for row in (first, first + 2)]
        targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
        for batch in batches:
            model(**batch, num_items_in_batch=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert all(each.any() for each in histograms(model))
        moe_gate.update_selection_bias(model, 1.0)
    assert_close(run.model.state_dict(), model.state_dict())


def test_patching_again_keeps_it_until_it_is_turned_off():
    model = balanced()
    moe_gate.patch(model, round_logits=False)
    assert all(each is not None for each in histograms(model))
    moe_gate.patch(model, balancing="sign")
    assert all(each is None for each in histograms(model))


@pytest.mark.parametrize(("name", "message"), [("deepseek_v3", "takes no groups"), ("mixtral", "no router .* has one")])
def test_a_model_that_has_no_quantile_is_refused_and_left_as_it_was(name, message):
    model = tiny(name)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        moe_gate.patch(model, balancing="quantile")
    assert [type(module) for module in model.modules()] == kinds
