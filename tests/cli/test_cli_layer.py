"""`moe-gate bench --layer` and `moe-gate build --layer`."""

import json

import pytest
import torch

from moe_gate import cli, jit
from moe_gate.cuda import experts, permute


def test_bench_reports_the_layer_and_its_parts(tmp_path, capsys):
    line = "bench --layer --cpu --hidden 32 --experts 4 --top-k 2 --intermediate 16 --tokens 37 --dtype float32"
    assert cli.main([*line.split(), "--json", f"{tmp_path}/layer.json"]) == 0
    (result,) = json.loads((tmp_path / "layer.json").read_text())["results"]
    times = result["microseconds"]
    # A copy moves 2 K rows for each token, and combine K + 1.
    assert result["share_of_copy"]["combine"] == pytest.approx(times["copy of the rows"] / times["combine"] * 3 / 4)
    assert f"{times['layer'] / times['two grouped GEMMs']:.2f}x its two GEMMs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [("bench --layer --train", "--train has no meaning with"), ("bench --intermediate 8", "without --layer")],
)
def test_a_flag_that_would_be_ignored_is_refused(line, cause, capsys):
    assert cli.main(line.split()) == 1
    assert cause in capsys.readouterr().err


def test_build_can_include_the_layers_kernels(monkeypatch):
    requested = []
    monkeypatch.setattr(jit, "build", lambda builds, on_done: requested.extend(builds) or list(map(id, builds)))
    assert cli.main(["build", "--layer", "--arch", "sm_80"]) == 0
    assert requested[-4:] == permute.builds("sm_80") + experts.builds(torch.bfloat16, "sm_80")
