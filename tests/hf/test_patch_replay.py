"""What `generate` routed replays in one training pass, whatever has wrapped the model since."""

import pickle

import pytest
import torch
from test_patch_models import IDS, PADDING, assert_close, tiny
from test_patch_neighbours import adapt, tune_prefix

import moe_gate

MASK = torch.nn.functional.pad(PADDING, (0, 3), value=True)


def generated(name="qwen3_moe", **options):
    model = tiny(name)
    moe_gate.patch(model, experts=True)
    with moe_gate.record(model) as recording:
        sequences = model.generate(IDS, attention_mask=PADDING, max_new_tokens=4, **options)
    return model, recording, sequences


def one_pass(model, sequences):
    return model(sequences[:, :-1], attention_mask=MASK, position_ids=(MASK.cumsum(1) - 1) * MASK).logits[MASK]


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_moe", {}), ("jetmoe", {}), ("granitemoe", {"cache_implementation": "static"})]
)
def test_joined_steps_are_the_choices_of_one_pass(name, options):
    model, recording, sequences = generated(name, **options)
    joined = recording.joined()
    with moe_gate.record(model) as free:
        expected = one_pass(model, sequences)
    for key, (ids,) in joined.indices.items():
        assert torch.equal(ids[MASK], free.indices[key][0][MASK.flatten()])
    assert_close(joined.load, free.load)
    with moe_gate.replay(model.train(), joined):
        assert_close(one_pass(model, sequences), expected)


@pytest.mark.parametrize("prompt", [1, 7])
@pytest.mark.parametrize("send", [lambda each: each, lambda each: pickle.loads(pickle.dumps(each))])
def test_steps_in_the_wrong_order_and_a_token_too_many_are_named(prompt, send):
    model = tiny("qwen3_moe")
    moe_gate.patch(model)
    with moe_gate.record(model) as recording:
        sequences = model.generate(IDS[:, :prompt], max_new_tokens=4)
    recording = send(recording)
    by_step = {key: torch.cat(steps) for key, steps in recording.indices.items()}
    with pytest.raises(ValueError, match=r"replay recording.joined\(\)"), moe_gate.replay(model, by_step):
        pass
    with pytest.raises(ValueError, match=r"pass sequences\[:, :-1\]"), moe_gate.replay(model, recording.joined()):
        model(sequences)


def test_the_steps_of_one_sequence_may_still_be_concatenated():
    model = generated()[0]
    with moe_gate.record(model) as recording:
        sequence = model.generate(IDS[:1], max_new_tokens=3)[:, :-1]
    with moe_gate.replay(model, {key: torch.cat(steps) for key, steps in recording.indices.items()}):
        replayed = model(sequence).logits
    assert_close(replayed, model(sequence).logits)


class Parallel(torch.nn.Module):
    """Names its model as DDP does, and needs no process group."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, ids):
        return self.module(ids)


WRAPPERS = {
    "lora": adapt,
    "lora on the router": lambda model: adapt(model, target_parameters=["mlp.gate.weight"]),
    "modules_to_save": lambda model: adapt(model, modules_to_save=["mlp.gate"]),
    "all at once": lambda model: torch.compile(Parallel(adapt(model)), backend="eager"),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_recording_replays_across_wrappers_both_ways(wrap):
    plain, model = generated()[0], wrap(generated()[0])
    forced = torch.tensor([5, 6]).expand(IDS.numel(), 2)
    by_plain_name = dict.fromkeys(moe_gate.patch(plain).patched, forced)
    with (
        torch.compiler.set_stance("force_eager"),
        moe_gate.replay(model, by_plain_name),
        moe_gate.record(model) as recording,
    ):
        expected = model(IDS).logits
    with moe_gate.replay(plain, recording):
        assert_close(plain(IDS).logits, expected)
    assert_close(list(recording.indices.values()), [[forced]] * 2)


def test_a_recording_replays_under_prompt_learning():
    model, recording, sequences = generated()
    joined, model = recording.joined(), tune_prefix(model)
    with moe_gate.replay(model, joined), moe_gate.record(model) as replayed:
        model(sequences[:, :-1])
    assert_close(list(replayed.joined().indices.values()), list(joined.indices.values()))
