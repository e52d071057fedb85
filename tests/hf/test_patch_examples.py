"""The examples that patch a model, on tiny ones."""

import re
import runpy
import signal
from pathlib import Path

import pytest
import torch
from full_disk import full_disk
from test_patch_models import tiny, transformers

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = "--layers 2 --hidden 32 --vocabulary 64 --prompt 3 --new-tokens 2 --train-length 8 --rounds 1 --device cpu"


def save_granite(folder):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2, ".": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    tiny("granitemoe", intermediate_size=32).save_pretrained(folder)


def test_the_patching_example_compares_generates_and_plots(tmp_path, monkeypatch, capsys):
    save_granite(tmp_path)
    flags = f"{tmp_path} --experts --dtype float32 --device cpu --new-tokens 2 --plot {tmp_path}/load.png"
    monkeypatch.setattr("sys.argv", ["", *flags.split()])
    runpy.run_path(str(EXAMPLES / "patch_transformers.py"), run_name="__main__")
    assert re.search(r"same top prediction: (\d+) of \1 tokens", capsys.readouterr().out)
    assert (tmp_path / "load.png").stat().st_size


@pytest.fixture
def finetune(tmp_path):
    pytest.importorskip("peft")
    save_granite(tmp_path)
    main = runpy.run_path(str(EXAMPLES / "finetune_transformers.py"))["main"]
    return lambda flags: main(f"{tmp_path}/text --model {tmp_path} --out {tmp_path}/out {flags}".split())


def test_the_finetuning_example_learns_balances_and_plots(finetune, tmp_path, capsys):
    (tmp_path / "text").write_text("the cat . a the a . . " * 40)
    finetune("--length 16 --steps 20 --lr 0.02 --balance-coeff 0.5")
    before, after = re.findall(r"held-out loss (\S+), busiest expert over the mean (\S+)", capsys.readouterr().out)
    assert all(float(new) < float(old) for old, new in zip(before, after, strict=True))
    saved = {path.name for path in (tmp_path / "out").iterdir()}
    assert saved >= {"adapter_model.safetensors", "load-before.png", "load-after.png"}


def test_the_finetuning_example_tunes_the_experts_as_stock_peft_does(finetune, tmp_path, capsys):
    from safetensors.torch import load_file

    (tmp_path / "text").write_text("the cat . a the a . . " * 10)
    saved = {}
    for flag in "--stock-experts", "", "--quantize mxfp4":
        finetune(f"--length 16 --steps 2 {flag}")
        assert re.search(r"step time \S+ ms", capsys.readouterr().out)
        tensors = load_file(tmp_path / "out/adapter_model.safetensors")
        saved[flag] = torch.cat([each.flatten() for key, each in tensors.items() if re.search("experts.*lora_B", key)])
    stock, ours, quantised = saved.values()
    assert (ours - stock).norm() < 0.02 * stock.norm() < (quantised - stock).norm()


def test_the_finetuning_example_keeps_gpt_oss_in_mxfp4_or_draws_its_layers(finetune, tmp_path, monkeypatch):
    from test_quantized_models import experts_of, write_gpt_oss

    write_gpt_oss(tmp_path)
    (tmp_path / "text").write_text("the cat . a the a . . " * 10)
    models, train = [], transformers.Trainer.train
    monkeypatch.setattr(transformers.Trainer, "train", lambda self: models.append(self.model) or train(self))
    finetune("--length 16 --steps 1")
    finetune("--length 16 --steps 1 --random-layers 1")
    loaded, drawn = (experts_of(each).get_base_layer().down_proj for each in models)
    assert loaded.format == "mxfp4" and drawn.dtype == torch.float32


def test_a_good_adapter_outlasts_divergence_a_full_disk_and_ctrl_c(finetune, tmp_path, monkeypatch):
    def saved():
        return {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir() if file.is_file()}

    (tmp_path / "text").write_text("the cat . a the a . . " * 10)
    finetune("--length 16 --steps 2")
    good = saved()
    with pytest.raises(SystemExit, match="diverged"):
        finetune("--length 16 --steps 2 --lr 1e30")
    with pytest.raises(SystemExit, match="File too large"), full_disk():
        finetune("--length 16 --steps 3")
    monkeypatch.setattr(transformers.Trainer, "floating_point_ops", lambda *_: signal.raise_signal(signal.SIGINT) or 0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    with pytest.raises(SystemExit, match="130"):
        finetune("--length 16 --steps 3")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert saved() == good
    (folder,) = (each for each in (tmp_path / "out").iterdir() if each.is_dir())
    assert folder.name == "interrupted-at-step-1" and {each.name for each in folder.iterdir()} == good.keys()


@pytest.mark.parametrize(("text", "cause"), [(None, "Cannot read"), (b"\xff\xfe", "Cannot read"), (b"a a", "2 tokens")])
def test_the_finetuning_example_names_a_bad_text(finetune, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "text").write_bytes(text)
    with pytest.raises(SystemExit, match=cause):
        finetune("")


@pytest.fixture(scope="module")
def timing():
    return runpy.run_path(str(EXAMPLES / "time_transformers.py"))


def test_the_timing_example_prints_a_row_for_each_kind_of_work(timing, capsys):
    timing["main"](f"{TINY} --batches 1 3".split())
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["generate, batch 1", "generate, batch 3", "training step, 4 x 8"]
    assert [len(row) for row in rows] == [4] * 3


def test_the_timed_models_differ_only_in_the_patch_and_train_on_the_balance_loss(timing):
    models = timing["build_models"](timing["parse_arguments"](TINY.split()), torch.device("cpu")).values()
    assert [repr(model.model.layers[0]).count("patched by moe_gate") for model in models] == [0, 1, 2]
    assert len({tuple(map(id, model.parameters())) for model in models}) == 1
    for model in models:
        model.loss_function = lambda logits, *_, **__: 0 * logits.sum()
        weight = model.model.layers[1].block_sparse_moe.router.weight
        before = weight.detach().clone()
        timing["train"](model, torch.arange(16).view(2, 8), torch.optim.SGD([weight], lr=1e3))
        assert not torch.equal(weight, before)


@pytest.mark.parametrize(("flags", "cause"), [("--hidden 40", "multiple of 32"), ("--rounds 0", "positive")])
def test_the_timing_example_names_bad_flags(timing, capsys, flags, cause):
    with pytest.raises(SystemExit):
        timing["main"](flags.split())
    assert cause in capsys.readouterr().err.splitlines()[-1]
