"""`examples/train_moe.py`, on a tiny model."""

import itertools
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from full_disk import full_disk

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "examples/train_moe.py"
TINY = "--layers 1 --width 32 --context 16 --batch-size 8 --validate-every 10"


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main = runpy.run_path(str(SCRIPT))["main"]

    def train(flags):
        main(f"{TINY} --out {tmp_path} --json {tmp_path}/run.json {flags}".split())
        return json.loads((tmp_path / "run.json").read_text())["reports"]

    return train


def test_it_learns_and_each_kind_of_balancing_evens_the_load(train, tmp_path):
    kinds = "none", "auxiliary", "loss-free", "quantile"
    runs = {kind: train(f"--steps 120 --balancing {kind} --no-plots --overwrite") for kind in kinds}
    for reports in runs.values():
        assert reports[-1]["validation_loss"] < reports[0]["validation_loss"] - 1
    for kind in kinds[1:]:
        assert runs[kind][-1]["max_over_mean"] < 0.8 * runs["none"][-1]["max_over_mean"]


def test_a_resumed_run_equals_an_unbroken_one_and_draws_its_plots(train, tmp_path):
    unbroken = train("--steps 20 --balancing loss-free --no-plots")
    train("--steps 10 --balancing loss-free --no-plots --overwrite")
    resumed = train("--steps 20 --balancing loss-free --resume")
    for key in "step", "loss", "validation_loss", "load":
        assert [report[key] for report in resumed] == [report[key] for report in unbroken]
    assert {plot.name for plot in tmp_path.glob("*.png")} == {"loss.png", "load.png"}
    with pytest.raises(SystemExit, match="--balancing loss-free"):
        train("--resume")


def test_bad_input_is_named(train, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("too short")
    with pytest.raises(SystemExit, match="has 9 bytes"):
        train(f"--text {tmp_path}/short.txt")
    for flags, cause in ("--text nowhere", "not a file"), ("--resume", "no checkpoint"), ("--width 50", "multiple"):
        with pytest.raises(SystemExit):
            train(flags)
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_an_output_that_cannot_be_written_is_refused_before_training(train, tmp_path, capsys):
    (text := tmp_path / "text").write_text("some words " * 50)
    wrong = [f"--json {path}" for path in (tmp_path, text / "run.json", text, tmp_path / "checkpoint.pt")]
    for flags in *wrong, f"--out {text}":
        with pytest.raises(SystemExit):
            train(f"--text {text} {flags}")
        assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [text]


def test_a_checkpoint_survives_every_mistake(train, tmp_path, capsys):
    for name in "text", "other":
        (tmp_path / name).write_text(f"the {name} has some words " * 50)
    flags, checkpoint = f"--no-plots --text {tmp_path}/text", tmp_path / "checkpoint.pt"
    train(f"{flags} --steps 2")
    saved = checkpoint.read_bytes()
    for mistake, cause in [
        ("", "exists: pass --resume"),
        ("--resume --seed 1", "--seed 0"),
        (f"--resume --text {tmp_path}/other", "another text"),
        ("--resume --lr 10", r"diverged.* step 2 is kept.* loss \d"),
        ("--resume --lr 1e30", "diverged.* step 2 is kept.* loss nan"),
        ("--resume --lr 1e4 --steps 3", "diverged.* step 2 is kept"),
        ("--overwrite --lr 1e30", "diverged.* nothing was saved"),
        ("--resume --backend cutlass", "NVIDIA GPU"),
    ]:
        with pytest.raises(SystemExit) as stop:
            train(f"{flags} --steps 10 {mistake}")
        assert stop.value.code and re.search(cause, f"{stop.value} {capsys.readouterr().err}")
        assert checkpoint.read_bytes() == saved
    for length in 0, 10, len(saved) // 2:
        checkpoint.write_bytes(saved[:length])
        with pytest.raises(SystemExit, match="is damaged"):
            train(f"{flags} --resume")


def test_ctrl_c_saves_its_step_and_the_run_goes_on_as_if_unbroken(train, tmp_path, monkeypatch, capsys):
    unbroken = train("--steps 6 --no-plots")
    steps, clip = itertools.count(1), torch.nn.utils.clip_grad_norm_

    def interrupt_third_step(*arguments):
        if next(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return clip(*arguments)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", interrupt_third_step)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    with pytest.raises(SystemExit, match="130"):
        train("--steps 6 --no-plots --overwrite")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert "--resume" in capsys.readouterr().err
    resumed = train("--steps 6 --no-plots --resume")
    assert [report["step"] for report in resumed] == [3, 6]
    assert resumed[-1]["validation_loss"] == unbroken[-1]["validation_loss"]


def test_a_full_disk_is_named_and_costs_no_checkpoint(train, tmp_path):
    train("--steps 1 --no-plots")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match="cannot save .*checkpoint.pt: File too large"), full_disk():
        train("--steps 2 --no-plots --resume")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_it_runs_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    flags = f"{TINY} --steps 20 --balancing loss-free --no-plots --out {tmp_path}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *launcher.split(), SCRIPT, *flags.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert [line.split()[1] for line in result.stdout.splitlines() if line.startswith("step")] == ["10:", "20:"]


@pytest.mark.parametrize("kind", ["mixture", "routed", "blocks"])
@pytest.mark.parametrize("backend", ["torch", pytest.param("cutlass", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def test_it_learns_with_expert_attention(train, kind, backend, monkeypatch):
    if backend == "cutlass":
        monkeypatch.undo()  # It hides the GPU.
    longer = "--context 256 --batch-size 2" * (kind == "blocks")
    reports = train(f"--steps 80 --attention {kind} --backend {backend} --no-plots {longer}")
    assert reports[-1]["validation_loss"] < reports[0]["validation_loss"] - 1
    assert len(reports[-1]["load"]) == (1 if kind == "blocks" else 2)  # Expert attention has a gate too.
