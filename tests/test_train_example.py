"""`examples/train_moe.py`, on a tiny model."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


def test_it_learns_and_both_kinds_of_balancing_even_the_load(train, tmp_path):
    runs = {kind: train(f"--steps 120 --balancing {kind} --no-plots") for kind in ("none", "auxiliary", "loss-free")}
    for reports in runs.values():
        assert reports[-1]["validation_loss"] < reports[0]["validation_loss"] - 1
    for kind in "auxiliary", "loss-free":
        assert runs[kind][-1]["max_over_mean"] < 0.8 * runs["none"][-1]["max_over_mean"]


def test_a_resumed_run_equals_an_unbroken_one_and_draws_its_plots(train, tmp_path):
    unbroken = train("--steps 20 --balancing loss-free --no-plots")
    train("--steps 10 --balancing loss-free --no-plots")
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


@pytest.mark.parametrize("kind", ["mixture", "routed"])
def test_it_learns_with_expert_attention(train, kind):
    reports = train(f"--steps 80 --attention {kind} --no-plots")
    assert reports[-1]["validation_loss"] < reports[0]["validation_loss"] - 1
    assert len(reports[-1]["load"]) == 2  # The attention has a gate too.
