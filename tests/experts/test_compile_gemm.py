"""Builds the experts' GEMMs, which needs no GPU, and reads what the compiler made of them."""

import re
from dataclasses import replace

import pytest
import torch

from moe_gate import jit
from moe_gate.cuda.experts import gemm


@pytest.mark.compile
def test_instructions_and_no_spills(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GATE_CACHE", str(tmp_path / "cache"))
    build = gemm.build(torch.bfloat16)
    (library,) = jit.build([replace(build, flags=(*build.flags, "--keep", f"--keep-dir={tmp_path}"))])
    ptx, report = next(tmp_path.glob("*.ptx")).read_text(), library.with_suffix(".log").read_text()
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    assert "serialized" not in report  # ptxas's warning that it gave up on overlapping wgmma
    gemms = [kernel for kernel in ptx.split(".entry ") if re.match(r"\w*gemm_kernel", kernel)]
    for instruction in "wgmma.mma_async", "cp.async.bulk.tensor", "cp.async.cg":
        assert [instruction in kernel for kernel in gemms] == [True] * 3, instruction
    assert sum("multicast::cluster" in kernel for kernel in gemms) == 2  # The narrow form has no pairs.
