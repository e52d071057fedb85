"""Builds real kernels, which needs no GPU, and reads what the compiler made of them."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from moe_gate import PRESETS, Rule, jit
from moe_gate.cuda.router import Call, source

pytestmark = pytest.mark.compile

TMA, WGMMA, WAIT = "cp.async.bulk.tensor", "wgmma.mma_async", "griddepcontrol.wait"
PORTABLE = "sm_80", "sm_89", "sm_100", "sm_120"

GATES = PRESETS | {"160 experts": replace(PRESETS["qwen3"], rule=Rule(160, 6))}  # not one of CuTe's common widths

# (model, kind, architecture): the instructions that it must have.
EXPECTED = {
    ("qwen3", "persistent", "sm_90a"): [TMA, WGMMA, WAIT, "setmaxnreg"],
    ("deepseek-v3", "persistent", "sm_90a"): [TMA, WGMMA, WAIT, "multicast::cluster"],
    ("qwen3-next", "persistent", "sm_90a"): [TMA, WGMMA, WAIT, "multicast::cluster", "st.async"],
    ("160 experts", "persistent", "sm_90a"): [TMA, f"{WGMMA}.sync.aligned.m64n160k16", WAIT],
    ("deepseek-v3", "split", "sm_90a"): [TMA, WGMMA, WAIT, "ld.shared::cluster"],
    ("nemotron-3", "tiled", "sm_90a"): [
        TMA,
        f"{WGMMA}.sync.aligned.m64n256k16",
        WAIT,
        "setmaxnreg",
        "discard.global.L2",
    ],
    ("deepseek-v3", "decode", "sm_90a"): ["cp.async.cg", "cp.async.bulk.prefetch.L2", "mma.sync", TMA, WGMMA, WAIT],
    ("deepseek-v3", "backward", "sm_90a"): [WAIT],
    **{("deepseek-v3", "select", arch): ["ex2.approx"] for arch in PORTABLE},
    **{("qwen3", "backward", arch): ["ex2.approx"] for arch in PORTABLE},
}
SPILLED_BYTES = {
    ("deepseek-v3", "persistent", "sm_90a"): 8,  # a thread holds 128 logits and 64 biased scores
    ("deepseek-v3", "select", "sm_120"): 16,
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each kernel's PTX and the assembler's report."""
    root = tmp_path_factory.mktemp("kernels")
    builds = []
    for number, (model, kind, arch) in enumerate(EXPECTED):
        build = source.builds_by_kind(Call.of_preset(GATES[model], torch.bfloat16, torch.device("cuda")), arch)[kind]
        (root / str(number)).mkdir()
        builds.append(replace(build, flags=(*build.flags, "--keep", f"--keep-dir={root / str(number)}")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_GATE_CACHE", str(root / "cache"))
        libraries = jit.build(builds)
    return {
        key: (next((root / str(number)).glob("*.ptx")).read_text(), library.with_suffix(".log").read_text())
        for number, (key, library) in enumerate(zip(EXPECTED, libraries, strict=True))
    }


@pytest.mark.parametrize("kernel", EXPECTED, ids="-".join)
def test_instructions_and_no_spills(compiled, kernel):
    ptx, report = compiled[kernel]
    assert [instruction for instruction in EXPECTED[kernel] if instruction not in ptx] == []
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= SPILLED_BYTES.get(kernel, 0)
    assert "serialized" not in report  # ptxas's warning that it gave up on overlapping wgmma
    assert (WAIT in ptx) == (kernel[2] not in ("sm_80", "sm_89"))


_HOST_SOURCE = """
#include "common/launch.cuh"
#include "common/scheduler.cuh"
using namespace moe_gate;

template <class Scheduler>
void visit(TileGrid grid, int resident, int* visits) {
  int ctas = Scheduler::ctas(grid, resident);
  for (int cta = 0; cta < ctas; ++cta) {
    for (Scheduler work(grid, cta, ctas); work.valid(); work.advance()) {
      Tile tile = work.tile();
      ++visits[(tile.row * grid.columns.value + tile.column) * grid.splits.value + tile.split];
    }
  }
}

MOE_EXPORT void count_visits(int persistent, int rows, int columns, int splits, int* visits) {
  (persistent ? visit<StaticPersistentScheduler> : visit<SingleTileScheduler>)({rows, columns, splits}, 132, visits);
}

MOE_EXPORT int divide(int n, int by) { return n / Divisor(by); }
"""


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_GATE_CACHE", str(tmp_path_factory.mktemp("host")))
        return jit.load([jit.Build("the schedulers", _HOST_SOURCE, "sm_80")])[0]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 1, 1), (37, 3, 7), (65_537, 1, 1), (199, 16, 1)])
def test_a_scheduler_visits_each_tile_once(on_host, persistent, grid):
    visits = np.zeros(grid, np.int32)
    on_host.count_visits(persistent, *grid, ctypes.c_void_p(visits.ctypes.data))
    assert (visits == 1).all()


@pytest.mark.parametrize("by", [1, 2, 3, 7, 192, 641, 65_537, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplication_is_exact(on_host, by):
    last = (2**31 - 1) // by * by
    numbers = [0, 1, by - 1, by, last - 1, last, 2**31 - 1]
    assert [on_host.divide(n, by) for n in numbers] == [n // by for n in numbers]
