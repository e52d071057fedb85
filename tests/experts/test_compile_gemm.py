"""Builds the experts' GEMMs, which needs no GPU, and reads what the compiler made of them."""

import re
from dataclasses import replace

import pytest
import torch

from moe_gate import jit
from moe_gate.cuda.experts import gemm


@pytest.mark.compile
@pytest.mark.parametrize("name", [None, "fp8", "mxfp4", "int4"])
def test_instructions_and_no_spills(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GATE_CACHE", str(tmp_path / "cache"))
    build = gemm.build(torch.bfloat16, name)
    (library,) = jit.build([replace(build, flags=(*build.flags, "--keep", f"--keep-dir={tmp_path}"))])
    ptx, report = next(tmp_path.glob("*.ptx")).read_text(), library.with_suffix(".log").read_text()
    # The warps beside the mainloop are a few registers short in one kernel: fp8's long one, and the wide one in 4 bits.
    *others, largest = sorted(map(int, re.findall(r"(\d+) bytes stack frame", report)))
    assert not any(others)
    assert largest <= {None: 0, "fp8": 48, "mxfp4": 8, "int4": 8}[name]
    assert "serialized" not in report  # ptxas's warning that it gave up on overlapping wgmma
    gemms = [kernel for kernel in ptx.split(".entry ") if re.match(r"\w*gemm_kernel", kernel)]
    assert len(gemms) == (2 if name else 3)
    assert all("cp.async.bulk.tensor" in kernel for kernel in gemms)
    assert all("wgmma.mma_async" in kernel for kernel in gemms)
    assert all(("f32.e4m3.e4m3" in kernel) == (name == "fp8") for kernel in gemms)
    # The narrow form, fp8's long kernel and 4-bit weights have no pairs.
    assert sum("multicast::cluster" in kernel for kernel in gemms) == {None: 2, "fp8": 1}.get(name, 0)
