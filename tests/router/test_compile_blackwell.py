"""Builds the Blackwell router and SM103's load, which needs no GPU, and reads what the compiler made of them."""

import re
from dataclasses import replace

import pytest
import torch

from moe_gate import PRESETS, jit
from moe_gate.cuda.router import Call, source
from moe_gate.jit.toolchain import kernels_folder

pytestmark = pytest.mark.compile

# What each model's kernel must have beyond what both do: one holds whole rows, and one spreads them over lanes.
ROUTERS = {
    "deepseek-v3": ["tcgen05.ld.sync.aligned.16x256b", "global.mbarrier::complete_tx::bytes.multicast::cluster"],
    "qwen3": ["tcgen05.ld.sync.aligned.32x32b"],
}
COMMON = ["tcgen05.alloc", "tcgen05.mma", "cp.async.bulk.tensor", "clusterlaunchcontrol", "griddepcontrol.wait"]

READS = 4
_INCLUDE = '#include "common/tensor_memory.cuh"\n'
_LOOP = f"""
__global__ void read_again(uint32_t address, float* out) {{
  moe_gate::OnlineSoftmax softmax;
  MOE_UNROLL
  for (int read = 0; read < {READS}; ++read) {{
    moe_gate::TileWithMax(address).add_to(softmax, [](int, float) {{}});
    __syncthreads();
  }}
  out[threadIdx.x] = softmax.log_sum_exp();
}}
"""


def _builds():
    for model in ROUTERS:
        yield model, source.blackwell(Call.of_preset(PRESETS[model], torch.bfloat16, torch.device("cuda")), "sm_100a")
    yield "load", jit.Build("SM103's load", _INCLUDE + _LOOP, "sm_103a")
    careless = (kernels_folder() / "common/tensor_memory.cuh").read_text().replace("asm volatile", "asm")
    yield "careless", jit.Build("SM103's load without side effects", careless + _LOOP, "sm_103a")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each build's PTX and the assembler's report."""
    root = tmp_path_factory.mktemp("blackwell")
    builds = {}
    for name, build in _builds():
        (root / name).mkdir()
        builds[name] = replace(build, flags=(*build.flags, "--keep", f"--keep-dir={root / name}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_GATE_CACHE", str(root / "cache"))
        libraries = jit.build(list(builds.values()))
    return {
        name: (next((root / name).glob("*.ptx")).read_text(), library.with_suffix(".log").read_text())
        for name, library in zip(builds, libraries, strict=True)
    }


@pytest.mark.parametrize("model", ROUTERS)
def test_the_router_uses_tensor_memory(compiled, model):
    ptx, _ = compiled[model]
    assert [instruction for instruction in COMMON + ROUTERS[model] if instruction not in ptx] == []
    assert "brkpt" not in ptx  # what CUTLASS leaves in place of an instruction that the target lacks


@pytest.mark.parametrize("name", [*ROUTERS, "load"])
def test_no_spills(compiled, name):
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled[name][1])) == {"0"}


def test_every_read_of_one_address_is_a_load(compiled):
    load = "tcgen05.ld.red.sync.aligned.32x32b.x32.max.NaN.f32"
    assert compiled["load"][0].count(load) == READS
    assert compiled["careless"][0].count(load) == 1


def test_a_known_maximum_is_not_searched_for(compiled):
    assert len(re.findall(r"\smax\.NaN\.f32", compiled["load"][0])) == READS  # one each, against the running maximum
