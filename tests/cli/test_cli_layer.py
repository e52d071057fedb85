"""`moe-gate bench --layer` and `moe-gate build --layer`."""

import importlib.util
import json

import pytest
import torch

from moe_gate import apply_experts, cli, jit
from moe_gate.cuda import experts, permute


def bench(flags, tmp_path):
    assert cli.main(["bench", "--layer", *flags.split(), "--json", f"{tmp_path}/layer.json"]) == 0
    return json.loads((tmp_path / "layer.json").read_text())["results"]


@pytest.mark.parametrize(("flags", "backward"), [("--intermediate 16", False), ("--intermediate 100 --train", True)])
def test_bench_reports_the_layer(flags, backward, tmp_path, capsys, monkeypatch):
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(
        torch.autograd, "grad", lambda y, leaves, d_y: calls.append(len(leaves)) or grad(y, leaves, d_y)
    )
    results = bench(f"--cpu --hidden 32 --experts 4 --top-k 2 --tokens 37 3 {flags}", tmp_path)
    assert [result["tokens"] for result in results] == [3, 37]
    assert set(calls) == ({4} if backward else set())  # x, the gate's weight and both projections
    output = capsys.readouterr().out
    for result in results:
        is_compared = "16" in flags and importlib.util.find_spec("transformers") is not None
        assert list(result["microseconds"]) == ["moe_gate"] + ["transformers"] * is_compared
        assert all(f"{time:,.1f}" in output for time in result["microseconds"].values())


@pytest.mark.parametrize("where", ["--cpu", pytest.param("", marks=[pytest.mark.gpu, pytest.mark.hopper], id="gpu")])
@pytest.mark.parametrize(("name", "flags"), [("fp8", ""), ("mxfp4", "--train"), ("int4", "")])
def test_bench_times_quantised_experts(name, flags, where, tmp_path, capsys, monkeypatch):
    formats = set()

    def counted(x, routing, up_proj, down_proj, **options):
        formats.update([up_proj.format, down_proj.format])
        return apply_experts(x, routing, up_proj, down_proj, **options | {"backend": "torch" if where else "cutlass"})

    monkeypatch.setattr("moe_gate.nn.moe.experts.apply_experts", counted)
    sizes = "--hidden 32 --experts 4 --top-k 2" if where else "--hidden 256"
    (result,) = bench(f"{where} {sizes} --tokens 3 --intermediate 32 --format {name} {flags}", tmp_path)
    assert formats == {name}
    assert "transformers" not in result["microseconds"]
    assert f"frozen {name} experts" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--format mxfp4"])
def test_bench_times_frozen_experts_with_and_without_adapters(flags, tmp_path, monkeypatch):
    trained, grad = set(), torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda y, leaves, d_y: trained.add(len(leaves)) or grad(y, leaves, d_y))
    sizes = "--hidden 32 --experts 4 --top-k 2 --tokens 3 --intermediate 32"
    (result,) = bench(f"--cpu {sizes} --train --lora 3 {flags}", tmp_path)
    assert list(result["microseconds"]) == ["moe_gate", "with LoRA"]
    assert trained == {1, 5}  # x alone, and x with four factors


@pytest.mark.gpu
@pytest.mark.hopper
def test_bench_on_the_kernels(tmp_path, capsys):
    small = "--hidden 256 --tokens 700"
    assert "moe_gate in a graph" in bench(f"{small} --intermediate 64", tmp_path)[0]["microseconds"]
    kept = bench(f"{small} --intermediate 64 --train", tmp_path)[0]["kept_megabytes"]["moe_gate"]
    pre_activation = 700 * 8 * 128 * 2 / 1e6
    assert pre_activation < kept < 2 * pre_activation  # A sorted copy of the tokens alone would be twice as large.
    adapted = bench(f"{small} --intermediate 256 --train --lora 16", tmp_path)[0]["kept_megabytes"]
    assert adapted["moe_gate"] < adapted["with LoRA"] < 1.15 * adapted["moe_gate"]
    assert cli.main(f"bench --layer {small} --intermediate 100".split()) == 1
    assert "use --host" in capsys.readouterr().err
    assert list(bench(f"{small} --intermediate 100 --host", tmp_path)[0]["microseconds"]) == ["moe_gate"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench --layer --compile", "--compile has no meaning with"),
        ("bench --intermediate 8", "without --layer"),
        ("bench --format fp8", "without --layer"),
        ("bench --lora 16", "without --layer"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(line, cause, capsys):
    assert cli.main(line.split()) == 1
    assert cause in capsys.readouterr().err


def test_build_can_include_the_layers_kernels(monkeypatch):
    requested = []
    monkeypatch.setattr(jit, "build", lambda builds, on_done: requested.extend(builds) or list(map(id, builds)))
    assert cli.main(["build", "--layer", "--arch", "sm_80"]) == 0
    stepwise = [experts.few_rows.KERNEL, experts.swiglu.KERNEL]
    assert set(requested[-4:]) == {*permute.builds("sm_80"), *(each.build("sm_80") for each in stepwise)}
    assert cli.main(["build", "--layer", "--arch", "sm_90a", "--format", "fp8"]) == 0
    fused = [experts.gemm.build(torch.bfloat16, name) for name in (None, "fp8")]
    assert set(requested[-6:]) == {*permute.builds(), *fused, *(each.build("sm_90a") for each in stepwise)}
