"""Builds the Blackwell router, which needs no GPU, and reads what the compiler made of them."""

import re
import shutil
import subprocess
import sysconfig
from dataclasses import replace

import pytest
import torch

from moe_gate import PRESETS, jit
from moe_gate.cuda.router import Call, source

pytestmark = pytest.mark.compile

# (model, architecture): the load that it must have, and how many. A thread of the last two holds 128 logits.
LOADS = {
    ("deepseek-v3", "sm_100a"): ("tcgen05.ld.sync.aligned.16x256b.x2", 16),
    ("qwen3", "sm_100a"): ("tcgen05.ld.sync.aligned.32x32b.x8", 16),
    ("qwen3", "sm_103a"): ("tcgen05.ld.red.sync.aligned.32x32b.x4.max.NaN.f32", 32),
}
COMMON = ["tcgen05.alloc", "tcgen05.mma", "cp.async.bulk.tensor", "clusterlaunchcontrol", "griddepcontrol.wait"]
every_build = pytest.mark.parametrize("key", LOADS, ids="-".join)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each build's PTX, the assembler's report and the path of its machine code."""
    root, builds = tmp_path_factory.mktemp("blackwell"), []
    for model, arch in LOADS:
        build = source.blackwell(Call.of_preset(PRESETS[model], torch.bfloat16, torch.device("cuda")), arch)
        (folder := root / f"{model}-{arch}").mkdir()
        builds.append(replace(build, flags=(*build.flags, "--keep", f"--keep-dir={folder}")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_GATE_CACHE", str(root / "cache"))
        libraries = jit.build(builds)
    found = {}
    for key, library in zip(LOADS, libraries, strict=True):
        ptx, cubin = (next((root / "-".join(key)).glob(pattern)) for pattern in ("*.ptx", "source*.cubin"))
        found[key] = ptx.read_text(), library.with_suffix(".log").read_text(), cubin
    return found


@every_build
def test_the_router_loads_from_tensor_memory_and_stores_no_matrix(compiled, key):
    (ptx, *_), (load, count) = compiled[key], LOADS[key]
    assert [instruction for instruction in COMMON if instruction not in ptx] == []
    assert ptx.count(load) == ptx.count("tcgen05.ld.") == count
    assert ("multicast::cluster" in ptx.replace("multicast::cluster::all", "")) == (key[0] == "deepseek-v3")
    assert not re.search(r"cp\.async\.bulk\.tensor\.\dd\.global", ptx)
    assert "brkpt" not in ptx  # what CUTLASS leaves in place of an instruction that the target lacks


@every_build
def test_no_spills(compiled, key):
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled[key][1])) == {"0"}


@every_build
def test_every_load_is_in_the_machine_code(compiled, key):
    tool = shutil.which("nvdisasm", path=f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin") or shutil.which("nvdisasm")
    if tool is None:
        pytest.skip("needs nvdisasm, from the `dev` extra")
    code = subprocess.run([tool, compiled[key][2]], capture_output=True, text=True, check=True).stdout
    loads = re.findall(r"LDTM\S*", code)
    assert len(loads) == LOADS[key][1]
    assert all(("STAT" in load) == (key[1] == "sm_103a") for load in loads)


def test_known_maxima_are_not_searched_for(compiled):
    """The softmax would take 127 comparisons for the row, and the selection 96 for its 32 chunks."""
    with_load, without = (compiled["qwen3", arch][0].count("max.NaN.f32 %") for arch in ("sm_103a", "sm_100a"))
    assert without - with_load >= 2 * 96
