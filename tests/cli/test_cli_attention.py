"""`moe-gate bench --attention` and `moe-gate build --attention`."""

import json
from functools import partial

import pytest
import torch

import moe_gate
from moe_gate import cli, jit
from moe_gate.bench import attention as bench
from moe_gate.cuda import attention


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            [],
            {
                "4 x 4,096, heads 32/16 of 128, causal": "550 TFLOP/s",
                "8 x 32,768, heads 32/16 of 128, one query": "90% of copy",
                "1 x 8,192, heads 64/4 of 128, 16 blocks of 128": "468 TFLOP/s",
                "route_blocks, 1 x 32,768, heads 4/1 of 128": "611 TFLOP/s",
            },
        ),
        (
            ["--train"],
            {
                "4 x 4,096, heads 32/16 of 128, causal": "1374 TFLOP/s",
                "2 x 4,096, heads 32/32 of 192 and 128, causal": "893 TFLOP/s",
            },
        ),
    ],
)
def test_bench_turns_times_into_rates(flags, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli.bench, "find_device", partial(torch.device, "cpu"))
    monkeypatch.setattr(attention, "obstacle", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(bench, "_random", lambda like, *shape: like.new_empty(shape, device="meta"))
    for clock in "_clock", "_backward_clock":
        monkeypatch.setattr(bench, clock, lambda call, _: 1e3 if getattr(call, "func", 0) is moe_gate.attend else 900.0)
    monkeypatch.setattr(bench, "copy_time", lambda _: 900.0)
    assert cli.main(["bench", "--attention", *flags, "--json", f"{tmp_path}/attention.json"]) == 0
    rates = {row["work"]: row["rate"] for row in json.loads((tmp_path / "attention.json").read_text())["results"]}
    assert expected.items() <= rates.items()
    assert "0.90" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench --attention --host", "host is set"),
        ("bench --attention --dtype float32", "takes bfloat16 and float16"),
        ("build --attention --arch sm_80", "sm_80 has no attention kernel"),
    ],
)
def test_bad_flags(line, cause, capsys):
    assert cli.main(line.split()) == 1
    assert cause in capsys.readouterr().err


def test_build_includes_the_kernels(monkeypatch):
    asked = []
    monkeypatch.setattr(jit, "build", lambda builds, on_done: asked.extend(builds) or [each.name for each in builds])
    assert cli.main(["build", "--attention", "--arch", "sm_90a", "--dtype", "float16"]) == 0
    assert set(asked) & set(attention.builds()) == set(attention.builds([torch.float16]))
    assert attention.route.build(torch.float16, 96, 20, 64, "max") in asked
