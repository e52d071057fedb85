import threading

import pytest
from jit_support import StandIn, wait_until

from moe_gate.jit import driver, toolchain


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, and a user's cache folder that is not the real one."""
    monkeypatch.setenv("MOE_GATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where scratch folders go, in this process and in its children."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.fixture
def settle():
    """Waits for this process's builds to end."""
    return lambda: wait_until(lambda: not any(each.name.startswith("moe_gate") for each in threading.enumerate()))


@pytest.fixture
def nvcc(tmp_path, monkeypatch, settle):
    stand_in = StandIn(tmp_path / "toolkit")
    monkeypatch.setenv("CUDA_HOME", str(stand_in.home))
    monkeypatch.setattr(driver, "cuda_version", lambda: None)
    yield stand_in
    stand_in.release()
    settle()


@pytest.fixture
def remove_nvcc(monkeypatch):
    return lambda: monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: iter(()))


@pytest.fixture
def machine(monkeypatch):
    def pretend(cores, gigabytes=100):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
        monkeypatch.setattr("moe_gate.jit.jobs._free_memory", lambda: gigabytes * 10**9)

    return pretend


@pytest.fixture
def headers(tmp_path, monkeypatch):
    texts = {
        "router/top.cuh": '#include "near.cuh"\n#include "common/far.cuh"',
        "router/near.cuh": '#pragma once\n#include "router/top.cuh"',
        "common/far.cuh": "#define FAR 7",
        "router/other.cuh": "",
    }
    for name, text in texts.items():
        (tmp_path / "kernels" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kernels" / name).write_text(text)
    monkeypatch.setattr(toolchain, "kernels_folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"
