"""Today's code keeps the names of the last release, and opens, runs and trains what every release saved."""

import functools
import json
import pkgutil
import subprocess
import sys

import manual
import pytest
import release_cases as cases
import torch

import moe_gate

FACTS = {version: json.loads((cases.folder_of(version) / "facts.json").read_text()) for version in cases.FORMATS}
LAST = FACTS[cases.FORMATS[-1]]
# CHANGELOG.md explains each of these.
NEW_DEFAULTS = {
    "moe_gate.TopKGate": "renormalize drop_by",
    "moe_gate.limit_capacity": "drop_by",
    "moe_gate.patch": "experts round_logits track_load backend balance_coeff sequence_balance_coeff z_coeff",
}
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
every_format = pytest.mark.parametrize("version", cases.FORMATS)


def every(*groups):
    pairs = [
        (version, name) for version in cases.FORMATS for group in groups for name in cases.saved_by(version, group)
    ]
    return pytest.mark.parametrize(("version", "name"), pairs)


def load(version, name):
    if name in (*cases.BLOCKS, "model"):
        pytest.importorskip("transformers")
    return cases.load(version, name)


def test_every_call_of_a_public_name_still_binds_the_same_way():
    for name, released in LAST["names"].items():
        value = pkgutil.resolve_name(name)
        if released is not None:
            today = cases.parameters(value)
            for argument in NEW_DEFAULTS.get(name, "").split():
                new = next(each for each in today if each.startswith(f"{argument} "))
                released[:] = [new if each.split()[:2] == new.split()[:2] else each for each in released]
            positional = [each for each in released if " POSITIONAL" in each]
            assert today[: len(positional)] == positional, name
            assert set(released) <= set(today), name
            required = [each for each in set(today) - set(released) if each.count(" ") == 1 and " VAR_" not in each]
            assert not required, name


def test_presets_keep_their_values():
    for name, (hidden_size, rule, *biases) in LAST["presets"].items():
        assert moe_gate.PRESETS[name] == moe_gate.Preset(hidden_size, moe_gate.Rule(*rule), *biases)


@every(cases.LAYERS, cases.BLOCKS)
def test_a_pickled_module_goes_on_training(version, name):
    saved = load(version, name)
    assert_close(cases.train_step(saved["module"]), saved["step"])


@every(cases.LAYERS)
def test_a_pickled_layer_has_the_attributes_of_a_new_one(version, name):
    old, new = load(version, name)["module"], cases.make(name)
    assert repr(old) == repr(new)
    for opened, made in zip(old.modules(), new.modules(), strict=True):
        assert [key for key in vars(made) if not hasattr(opened, key)] == []
        assert vars(opened).keys() <= vars(made).keys()


@every(cases.BLOCKS)
def test_a_pickled_patch_can_be_changed_and_undone(version, name):
    block = load(version, name)["module"]
    report = moe_gate.patch(block, experts=True, round_logits=False)
    assert not report.skipped
    report.undo()
    for module in block.modules():
        assert not [value for value in (module, *vars(module).values()) if "moe_gate" in type(value).__module__]


@every(cases.LAYERS, cases.BLOCKS)
def test_a_state_dict_fills_a_new_module(version, name):
    saved, module = load(version, name), cases.make(name)
    module.load_state_dict(saved["state_dict"])
    assert_close(cases.output(module, cases.tokens()), saved["step"]["output"])


@every_format
def test_pickled_values_work(version):
    saved, x = load(version, "values"), cases.tokens()
    assert saved["rule"] == moe_gate.Rule(8, 2, "sigmoid", False, 2.5, 4, 2, 1, 30.0, True)
    assert saved["preset"] == moe_gate.PRESETS["deepseek-v3"]
    assert_close(saved["stats"], moe_gate.load_stats(saved["recording"].load))
    assert_close(saved["routing"], moe_gate.route(x, saved["layer"].gate.weight, 2, return_logits=True, stats=True))
    assert_close(moe_gate.dispatch(x, saved["routing"])[0], saved["rows"])
    assert_close(moe_gate.combine(saved["rows"], saved["plan"]), saved["combined"])
    with moe_gate.replay(saved["layer"], saved["recording"]):
        assert_close(saved["layer"](x), saved["replayed"])


@every_format
@torch.no_grad()
def test_a_pickled_cache_goes_on_generating(version):
    saved = load(version, "values")
    assert_close(saved["attention"](cases.tokens(1), cache=saved["cache"]), saved["next token"])
    saved["cache"].crop(-1)
    assert_close(saved["attention"](cases.tokens(1), cache=saved["cache"]), saved["next token"])


def test_the_tokens_in_a_cache_of_format_1_cannot_be_cropped():
    with pytest.raises(ValueError, match="cannot be cropped"):
        load(1, "values")["cache"].crop(-1)


@torch.no_grad()
def test_a_pickled_generation_can_be_joined_and_cropped():
    saved = load(2, "generation")
    assert_close(saved["recording"].joined().indices, saved["joined"])
    assert saved["cache"].length == 5
    saved["cache"].crop(-2)
    assert_close(saved["attention"](cases.tokens(1), cache=saved["cache"]), saved["after a crop"])


def test_a_pickled_model_goes_on_balancing_its_real_tokens():
    saved = load(2, "model")
    # The attention is transformers' own, and does not open across its releases.
    saved["model"].model.layers[0].self_attn = cases.stock_model("mixtral").model.layers[0].self_attn
    assert_close(cases.padded_step(saved["model"]), saved["step"])


def test_an_adapter_brings_its_selection_bias_and_resumes_training(tmp_path):
    peft, saved = pytest.importorskip("peft"), load(2, "adapter")
    folder, model = cases.write_files(tmp_path / "checkpoint-2", saved["files"]), cases.stock_model("deepseek_v3")
    assert not torch.equal(cases.adapted_state(model)["bias"], saved["trained"]["bias"])
    assert_close(cases.adapted_state(peft.PeftModel.from_pretrained(model, folder)), saved["trained"])
    resumed = cases.train_adapter(tmp_path, 3, str(folder))
    assert_close(cases.adapted_state(resumed), saved["resumed"])


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4", "moe"])
def test_an_adapter_of_the_experts_gives_the_same_output(name, tmp_path):
    peft, saved = pytest.importorskip("peft"), load(2, "expert_adapters")[name]
    model, folder = cases.model_for_adapter(name), cases.write_files(tmp_path / name, saved["files"])
    assert not torch.allclose(cases.adapted_output(name, model), saved["output"], atol=1e-3)
    assert_close(cases.adapted_output(name, peft.PeftModel.from_pretrained(model, folder)), saved["output"])


@every_format
def test_the_training_example_resumes_from_its_checkpoint(version, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.save(load(version, "checkpoint"), tmp_path / "checkpoint.pt")
    report, expected = cases.run_example(tmp_path, "--steps 25 --resume")[-1], FACTS[version]["resumed"]
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_the_parallel_example_resumes_from_its_checkpoint(tmp_path):
    saved = load(2, "parallel")
    cases.write_files(tmp_path / "step-2", saved["files"])
    with manual.one_rank():
        assert cases.run_parallel_example(tmp_path, 4) == pytest.approx(saved["resumed"], rel=1e-3)


def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package():
    script = "import pickle; assert pickle.loads(b'cmoe_gate.nn.ledger\\nLedger\\n.').__module__.startswith('moe_gate')"
    subprocess.run([sys.executable, "-c", script], cwd=cases.EXAMPLES.parent, check=True)


def run_in_bfloat16(module, backend):
    """The output and the tokens' gradient on the GPU."""
    for part in module.modules():
        if hasattr(part, "backend"):
            part.backend = backend
    x = cases.tokens().to("cuda", torch.bfloat16).requires_grad_()
    y = cases.output(module.to("cuda", torch.bfloat16).eval(), x)
    return y, *torch.autograd.grad(y, x, cases.waves(y.numel()).view_as(y).to(y))


@pytest.mark.gpu
@pytest.mark.hopper
@every(cases.LAYERS, cases.BLOCKS)
def test_a_pickled_module_runs_on_the_kernels(version, name):
    """The backend "cutlass" raises where no kernel serves a call. The tests above tie "torch" to the release."""
    ours, expected = (run_in_bfloat16(load(version, name)["module"], backend) for backend in ("cutlass", "torch"))
    output, gradient = ((a.float() - b.float()).norm() / b.float().norm() for a, b in zip(ours, expected, strict=True))
    assert output < 0.03 and gradient < 0.15  # Rounding can move a value across a clamp, where the gradient jumps.
