"""Cards other than Hopper: the choice of architecture, PTX builds, and what must fit the smallest of them."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends import unmet_markers

from moe_gate import PRESETS, Rule, cli, cuda, jit
from moe_gate.cuda import attention, permute, router
from moe_gate.cuda.router import Call, source, support
from moe_gate.cuda.router.clusters import H100
from moe_gate.cuda.router.schedule import bucket, choose
from moe_gate.jit import recipe, toolchain

CARD = torch.device("cuda", 0)
QWEN3 = Call.of_preset(PRESETS["qwen3"], torch.bfloat16, CARD)
SMALLEST_SHARED_BYTES = 99 * 1024  # of sm_86, sm_89 and sm_120


@pytest.fixture
def card(monkeypatch):
    """Pretends to have a card, and an nvcc that knows all before sm_130."""

    def card(number, setting=""):
        monkeypatch.setenv("MOE_GATE_ARCH", setting)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(number, 10))
        monkeypatch.setattr(toolchain, "nvcc_lacks", lambda _: number >= 130)
        monkeypatch.setattr(support, "measure_card", lambda _: H100)
        monkeypatch.setattr(jit, "obstacle", lambda _: None)
        cuda.device_arch.cache_clear()

    yield card
    cuda.device_arch.cache_clear()


@pytest.mark.parametrize(
    ("number", "setting", "arch"),
    [
        *[(number, "", f"sm_{number}") for number in (80, 86, 89, 100, 103, 120)],
        (130, "", "compute_80"),
        (90, "compute_80", "compute_80"),
        (90, "sm_90", "sm_90"),
        (89, "sm_80", "sm_80"),
        (120, "compute_90", "compute_90"),
    ],
)
def test_the_portable_path(card, number, setting, arch):
    card(number, setting)
    assert cuda.device_arch(CARD) == arch
    assert router.obstacle(QWEN3) is None
    assert permute.obstacle(torch.bfloat16, CARD, 128) is None
    assert "needs sm_90a" in attention.obstacle(torch.bfloat16, CARD, 64, 64)
    assert router.describe(QWEN3) == "a cuBLAS GEMM, then the select kernel"


@pytest.mark.parametrize(
    ("number", "setting", "arch"), [(90, "", "sm_90a"), (100, "sm_100a", "sm_100a"), (103, "sm_103a", "sm_103a")]
)
def test_the_fused_architectures(card, number, setting, arch):
    card(number, setting)
    assert cuda.device_arch(CARD) == arch
    assert router.describe(QWEN3).startswith("one fused")


@pytest.mark.parametrize(
    ("number", "setting", "cause"),
    [
        *[(90, setting, "must name a GPU architecture") for setting in ("ampere", "8.0", "sm80", "compute_90a")],
        (90, "compute_75", "too old"),
        (90, "sm_80", "cannot run on cuda:0, which is sm_90"),
        (90, "sm_100a", "cannot run"),
        (103, "sm_100a", "cannot run"),
        (120, "sm_100a", "cannot run"),
        (80, "sm_86", "cannot run"),
        (89, "compute_90", "cannot run"),
    ],
)
def test_a_bad_setting_is_named(card, capsys, number, setting, cause):
    card(number, setting)
    with pytest.raises(ValueError, match=f"MOE_GATE_ARCH='{setting}' .*{cause}"):
        router.obstacle(QWEN3)
    for command in "info", "check", "build", "bench":
        assert cli.main([command]) == 1
        assert cause in capsys.readouterr().err


def test_an_old_card_gets_the_definition(card):
    card(75)
    assert "the card is sm_75" in router.obstacle(QWEN3)


@pytest.mark.parametrize(
    ("number", "setting", "advice"),
    [(100, "", "MOE_GATE_ARCH=sm_100a moe-gate check"), (103, "sm_103a", "never run"), (90, "", ""), (120, "", "")],
)
def test_info_mentions_the_opt_in_on_blackwell(card, capsys, monkeypatch, number, setting, advice):
    card(number, setting)
    monkeypatch.setenv("COLUMNS", "400")
    assert cli.main(["info"]) == 0
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line[0] != " ")
    assert advice in facts["opt-in"] if advice else "opt-in" not in facts


def test_info_says_which_kernel_serves_which_token_counts(card, capsys, monkeypatch):
    card(90)
    monkeypatch.setenv("COLUMNS", "2000")
    assert cli.main(["info", "--preset", "mixtral"]) == 0
    lines = re.findall(r"(decode|split|persistent): (.*)", capsys.readouterr().out)
    numbers = [
        (kind, [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", span)])
        for kind, text in lines
        for span in text.split(", ")
    ]
    spans = sorted((span[0], span[-1], kind) for kind, span in numbers)
    assert [first for first, _, _ in spans] == [1] + [last + 1 for _, last, _ in spans[:-1]]
    call = Call.of_preset(PRESETS["mixtral"], torch.bfloat16, CARD)
    for first, last, kind in spans:
        assert {choose(call.problem(bucket(tokens)), H100).kind for tokens in (first, last)} == {kind}


def test_build_follows_the_setting_without_a_gpu(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(jit, "build", lambda builds, on_done: asked.extend(builds) or list(map(id, builds)))
    monkeypatch.setenv("MOE_GATE_ARCH", "compute_80")
    assert cli.main(["build", "--layer"]) == 0
    assert [build.arch for build in asked] == ["compute_80"] * 6


@pytest.mark.parametrize(
    ("number", "setting", "skipped"),
    [
        (90, "", set()),
        (90, "compute_80", {"hopper", "fused"}),
        (80, "", {"hopper", "fused"}),
        (100, "sm_100a", {"hopper"}),
        (75, "", {"gpu"}),
    ],
)
def test_the_suite_skips_what_a_card_lacks(card, number, setting, skipped):
    card(number, setting)
    assert unmet_markers().keys() == skipped


def device_code(library):
    """What a library's fat binaries hold: ("ptx" or "machine code", architecture) pairs."""
    data, found = Path(library).read_bytes(), set()
    header = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # the magic number, the version and the header's size
    at = data.find(header)
    while at >= 0:
        at, end = at + 16, at + 16 + struct.unpack_from("<Q", data, at + 8)[0]
        while at < end:
            kind, header_size, size, arch = struct.unpack_from("<H2xIQ12xI", data, at)
            found.add(({1: "ptx", 2: "machine code"}[kind], arch))
            at += header_size + size
        at = data.find(header, end)
    return found


@pytest.mark.compile
@pytest.mark.parametrize(("arch", "code"), [("compute_80", ("ptx", 80)), ("sm_89", ("machine code", 89))])
def test_a_virtual_architecture_builds_ptx_alone(arch, code):
    (library,) = jit.build([permute.combine.KERNEL.build(arch)])
    assert device_code(library) == {code}


@pytest.mark.compile
def test_nvcc_is_asked_which_cards_it_knows():
    assert [toolchain.nvcc_lacks(arch) for arch in ("sm_89", "sm_990")] == [False, True]


def test_machine_code_keeps_its_flags():
    """They are part of every cached library's key."""
    assert recipe.nvcc_flags(jit.Build("", "", "sm_90a"))[-1] == "-gencode=arch=compute_90a,code=sm_90a"


_SORT_FITS = f"""
constexpr bool sort_fits() {{
  moe_gate::SortArguments sort{{}};
  for (sort.experts = 1; sort.experts <= {permute.MAX_EXPERTS}; ++sort.experts) {{
    if (sort.warps() < 1 || 4 * sort.tables() * sort.buckets() > {SMALLEST_SHARED_BYTES}) return false;
  }}
  return true;
}}
static_assert(sort_fits());
"""


@pytest.mark.compile
def test_select_backward_and_the_sort_fit_the_smallest_shared_memory():
    # The largest size of each layout, and sizes that pad a row most.
    sizes = 32, 64, 128, 256, 512, 1024, 2047, 2048, 2049, 4095, support.MAX_EXPERTS
    rules = [Rule(experts, support.MAX_TOP_K) for experts in sizes]
    rules += [
        Rule(experts, 32, num_groups=groups, top_groups=groups - 1, group_top=32)
        for experts, groups in ((2048, 32), (2046, 3), (4096, 32), (4095, 3), (4064, 2))
    ]
    text = '#include "router/select.cuh"\n#include "router/backward.cuh"\n#include "permute/sort.cuh"\n'
    text += _SORT_FITS
    for number, rule in enumerate(rules):
        definition = source.rule_struct(rule, selection_bias=True)
        text += f"namespace rule{number} {{\n{definition}"
        for kernel in "SelectKernel", "BackwardKernel":
            text += f"static_assert(sizeof(moe_gate::{kernel}<Rule>::Shared) <= {SMALLEST_SHARED_BYTES});\n"
        text += "}\n"
    jit.build([jit.Build("the sizes of shared memory", text, "sm_89")])


# The command's kernels run in its child, so the cases run once more here, where the loaded libraries can be seen.
_CHECK_AND_LIST = """
import sys, torch
from moe_gate import PRESETS, check, cli
assert cli.main(["check", "--preset", "qwen3", "deepseek-v3"]) == 0
target = check.Target(torch.device("cuda", 0), torch.bfloat16)
for case in check.cases({"qwen3": PRESETS["qwen3"]}, target.dtype, "compute_80"):
    assert not check.case.judge(case, target).is_bad, case[:2]
with open("/proc/self/maps") as maps, open(sys.argv[1], "w") as listing:
    listing.writelines({line.split(maxsplit=5)[-1] for line in maps if "/nvcc-" in line})
"""


@pytest.mark.gpu
def test_the_portable_path_passes_from_ptx_alone(tmp_path):
    command = [sys.executable, "-c", _CHECK_AND_LIST, tmp_path / "loaded"]
    environment = os.environ | {"MOE_GATE_ARCH": "compute_80", "COLUMNS": "200"}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    # Three kernels of each gate and the wider one's tiled kernel, four GEMMs, and two kernels of attention.
    assert "0 differ, 0 fail, 13 not used" in result.stdout
    loaded = (tmp_path / "loaded").read_text().splitlines()
    libraries = 3 + 5  # select, backward and the invariant GEMM, and those around the router
    assert [device_code(library) for library in loaded] == [{("ptx", 80)}] * libraries
