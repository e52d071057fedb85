"""What a build's key depends on."""

import dataclasses

import pytest
from jit_support import answering

from moe_gate import jit
from moe_gate.jit import toolchain
from moe_gate.jit.recipe import content_key


@pytest.mark.parametrize("change", [{"source": ""}, {"arch": "sm_80"}, {"flags": ("-DX",)}, {"generator": "1"}])
def test_each_field_but_the_name_counts(change):
    assert content_key(dataclasses.replace(answering("0"), **change)) != content_key(answering("0"))


def test_the_version_of_cutlass_counts_and_paths_do_not(headers, monkeypatch):
    build = answering("0", '#include "router/top.cuh"')
    key, cutlass = content_key(build), toolchain.find_cutlass()
    moved = headers.rename(headers.with_name("moved"))
    monkeypatch.setattr(toolchain, "kernels_folder", lambda: moved)
    monkeypatch.setattr(toolchain, "find_cutlass", lambda: cutlass._replace(includes=()))
    assert content_key(build) == key
    monkeypatch.setattr(toolchain, "find_cutlass", lambda: cutlass._replace(version="5"))
    assert content_key(build) != key


@pytest.mark.parametrize("header", ["router/top.cuh", "router/near.cuh", "common/far.cuh", "router/other.cuh"])
@pytest.mark.parametrize(
    "build",
    [
        answering("0", '#include "router/top.cuh"'),
        answering("0", generator=r'print("#include \"router/top.cuh\"")'),
    ],
)
def test_only_included_headers_count(build, header, headers):
    key = content_key(build)
    (headers / header).write_text((headers / header).read_text() + "\n// edited")
    assert (content_key(build) == key) == (header == "router/other.cuh")


def test_a_header_that_is_installed_as_a_link_counts(headers, tmp_path):
    build, link = answering("0", '#include "router/top.cuh"'), headers / "common/far.cuh"
    key = content_key(build)
    link.symlink_to(link.rename(tmp_path / "stored"))
    assert content_key(build) == key
    link.write_text("// edited")
    assert content_key(build) != key


def test_a_bad_architecture_is_refused():
    with pytest.raises(ValueError, match="arch='hopper'"):
        jit.Build("bad", "", "hopper")
