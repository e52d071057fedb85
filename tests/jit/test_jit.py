"""The JIT's guarantees, on tiny sources and the real nvcc."""

import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from moe_gate import jit
from moe_gate.jit import builder, cache, toolchain
from moe_gate.jit.recipe import content_key

ROOT = Path(__file__).parents[2]
EXPORT = 'extern "C" __attribute__((visibility("default")))'


def answering(expression, preamble="", **fields):
    source = f"{preamble}\n{EXPORT} int answer() {{ return {expression}; }}\n"
    return jit.Build("the answer", source, "sm_90a", **fields)


# A static inside a template is what the dynamic linker would share between libraries, given the chance.
COUNTER = answering(
    "++count<int>()",
    """
    #include <iostream>
    #include <cutlass/version.h>
    template <class T> T& count() { static T value; return value; }
    __global__ void kernel(int* out) { *out = CUTLASS_MAJOR; }
    """,
)

# Starts in a fraction of a second, by giving moe_gate.jit an empty parent that does not import torch.
LOADER = """
import sys, types
sys.modules["moe_gate"] = package = types.ModuleType("moe_gate")
package.__path__ = [{package!r}]
from moe_gate.jit import Build, load
print(load([{build!r}])[0].answer(), *sorted({{"cutlass_cppgen", "cutlass_library", "scipy"}} & set(sys.modules)))
"""


def start_loader(build, **options):
    script = LOADER.format(package=str(ROOT / "moe_gate"), build=build)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-B", "-c", script], **pipes, **options)


def files_under(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def fake_nvcc(folder, version):
    folder.mkdir(parents=True)
    (folder / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n")
    (folder / "nvcc").chmod(0o755)
    return folder / "nvcc"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, and a user's cache folder that is not the real one."""
    monkeypatch.setenv("MOE_GATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MOE_GATE_CACHE", str(tmp_path_factory.mktemp("original")))
        return jit.build([COUNTER])[0]


@pytest.fixture
def prebuilt(original, folder):
    """The library of COUNTER, in a cache copied from another path."""
    return shutil.copytree(original.parent, folder / original.parent.name) / original.name


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: iter(()))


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


def forbid_writing(monkeypatch, *folders):
    """chmod would not stop root, which is who runs tests in a container."""
    access = os.access

    def restricted(path, mode, **options):
        forbidden = mode & os.W_OK and any(Path(path).is_relative_to(folder) for folder in folders)
        return not forbidden and access(path, mode, **options)

    for folder in folders:
        folder.mkdir(exist_ok=True)
    monkeypatch.setattr(os, "access", restricted)


@pytest.mark.compile
class TestBuilding:
    def test_a_miss_is_announced_and_a_hit_is_silent(self, headers, capsys):
        build = answering("FAR * FACTOR", '#include "common/far.cuh"', flags=("-DFACTOR=6",))
        renamed = dataclasses.replace(build, name="the same")
        done = []
        first, second = jit.build([build, renamed], on_done=done.append)
        assert first == second
        assert done == [build, renamed]
        assert re.fullmatch(r"moe_gate: building the .* sm_90a.*\n.* built the .* [\d.]+ s\n", capsys.readouterr().err)
        assert jit.load([build])[0].answer() == 42
        assert capsys.readouterr().err == ""

    def test_the_log_holds_the_report_of_ptxas(self, original):
        log = original.with_suffix(".log").read_text()
        assert "for 'sm_90a'" in log
        assert "0 bytes spill stores" in log

    def test_an_entry_is_small_and_needs_only_the_system_libraries(self, original):
        assert sum(path.stat().st_size for path in original.parent.iterdir()) < 2_000_000
        dynamic = subprocess.check_output(["readelf", "--dynamic", original], text=True)
        needed = set(re.findall(r"NEEDED.*\[(lib[^.]+)", dynamic))
        assert {"libc"} <= needed <= {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
        assert "PATH" not in dynamic

    def test_libraries_share_no_symbols(self, prebuilt):
        first, second = jit.load([COUNTER, dataclasses.replace(COUNTER, arch="sm_80")])
        assert [first.answer(), first.answer(), second.answer()] == [1, 2, 1]
        exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", prebuilt], text=True)
        assert exported.split()[2::3] == ["answer"]

    def test_a_generator_runs_once_in_a_child_and_leaves_nothing_behind(self, tmp_path, folder):
        cwd, temporary, site = places = [tmp_path / name for name in ("cwd", "tmp", "site")]
        for place in places:
            place.mkdir()
        (site / "oracle.py").write_text("ANSWER = 42")
        before = [files_under(place) for place in places]
        generator = "import cutlass_cppgen, oracle; print(f'#define ANSWER {oracle.ANSWER}')"
        build = answering("ANSWER", '#include "generated.cuh"', generator=generator)
        environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": "../site"}

        # The answer alone: the loader would also print the heavy modules that it had imported.
        assert start_loader(build, cwd=cwd, env=environment).communicate()[0] == "42\n"
        assert [files_under(place) for place in places] == before
        assert not [*folder.glob("*/*scratch*"), *folder.rglob("*.db")]
        (site / "oracle.py").unlink()
        assert start_loader(build, cwd=cwd, env=environment).communicate() == ("42\n", "")

    def test_flags_from_the_environment_cannot_change_a_library(self, monkeypatch):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DANSWER=0")
        assert jit.load([answering("ANSWER", "#ifndef ANSWER\n#define ANSWER 42\n#endif")])[0].answer() == 42

    def test_eight_processes_compile_once(self):
        loaders = [start_loader(answering("42")) for _ in range(8)]
        answers, messages = zip(*(loader.communicate() for loader in loaders), strict=True)
        assert answers == ("42\n",) * 8
        assert "".join(messages).count("building") == 1

    def test_a_killed_builder_blocks_nobody(self, tmp_path, folder):
        started = tmp_path / "started"
        hang_once = f"import os, time\nif not os.path.exists('{started}'): os.mkdir('{started}'); time.sleep(600)"
        build = answering("42", generator=hang_once)
        with start_loader(build, start_new_session=True) as victim:
            try:
                while not started.exists():
                    assert victim.poll() is None
                    time.sleep(0.02)
                victim.kill()  # Its child lives on, as an orphaned nvcc would.
                assert jit.load([build])[0].answer() == 42
            finally:
                os.killpg(victim.pid, signal.SIGKILL)
        assert not list(folder.glob("*/*scratch*"))

    def test_a_truncated_entry_is_rebuilt(self, prebuilt, capsys):
        os.truncate(prebuilt, 5000)
        assert jit.load([COUNTER])[0].answer() == 1
        assert "building" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("build", "cause"),
        [
            (answering("missing"), '"missing" is undefined'),
            (answering("42", generator="1 / 0"), "ZeroDivisionError"),
        ],
    )
    def test_a_failure_shows_its_cause_and_its_log(self, build, cause, folder):
        with pytest.raises(jit.BuildError, match=cause) as failure:
            jit.build([build])
        assert cause in Path(str(failure.value).rpartition("Full log: ")[2]).read_text()
        assert not list(folder.rglob("*.so"))

    def test_a_read_only_copy_loads_without_nvcc(self, prebuilt, folder, no_nvcc, monkeypatch):
        forbid_writing(monkeypatch, folder)
        before = files_under(folder.parent)
        assert jit.obstacle([COUNTER]) is None
        assert jit.load([COUNTER])[0].answer() == 1
        assert files_under(folder.parent) == before

    def test_one_missing_build_needs_nvcc(self, prebuilt, no_nvcc):
        assert "[cuda] extra" in jit.obstacle([COUNTER, answering("42")])

    def test_another_nvcc_misses(self, prebuilt):
        key = content_key(COUNTER)
        assert cache.find(key, toolchain.find_nvcc().version) == prebuilt
        assert cache.find(key, "99.0.1") is None

    @pytest.mark.parametrize(("cores", "gigabytes", "together"), [(8, 8, 2), (2, 100, 2), (8, 1, 1)])
    def test_misses_compile_side_by_side_within_cores_and_memory(self, cores, gigabytes, together, monkeypatch):
        barrier, threads = threading.Barrier(together, timeout=60), set()

        def compile_once(*_):
            threads.add(threading.get_ident())
            barrier.wait()

        monkeypatch.setattr(builder, "compile_once", compile_once)
        monkeypatch.setattr(builder, "_free_memory", lambda: gigabytes * 10**9)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        jit.build([answering(number) for number in range(6)])
        assert len(threads) == together


class TestKey:
    @pytest.mark.parametrize("change", [{"source": ""}, {"arch": "sm_80"}, {"flags": ("-DX",)}, {"generator": "1"}])
    def test_each_field_but_the_name_counts(self, change):
        assert content_key(dataclasses.replace(COUNTER, **change)) != content_key(COUNTER)

    def test_the_version_of_cutlass_counts_and_paths_do_not(self, headers, monkeypatch):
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
    def test_only_included_headers_count(self, build, header, headers):
        key = content_key(build)
        (headers / header).write_text((headers / header).read_text() + "\n// edited")
        assert (content_key(build) == key) == (header == "router/other.cuh")

    def test_a_bad_architecture_is_refused(self):
        with pytest.raises(ValueError, match="arch='hopper'"):
            jit.Build("bad", "", "hopper")


class TestPlaces:
    def test_cache_folders_are_tried_in_order(self, tmp_path, folder, monkeypatch):
        user, temporary = tmp_path / "user/moe_gate", tmp_path / f"moe_gate-{os.getuid()}"
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        assert list(cache.folders()) == [folder]
        forbid_writing(monkeypatch, folder)
        assert cache.destination("key", "13.0.88").is_relative_to(user)
        forbid_writing(monkeypatch, user.parent)
        assert list(cache.folders()) == [folder, user, temporary]
        assert temporary.stat().st_mode & 0o777 == 0o700
        monkeypatch.delenv("MOE_GATE_CACHE")
        assert list(cache.folders()) == [user, temporary]

    def test_a_temporary_cache_that_others_can_write_is_refused(self, tmp_path, folder, monkeypatch):
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        forbid_writing(monkeypatch, folder, tmp_path / "user")
        *_, temporary = cache.folders()
        temporary.chmod(0o777)
        assert "not private" in jit.obstacle([COUNTER])

    def test_nvcc_is_sought_in_order_and_an_old_one_is_passed_over(self, tmp_path, monkeypatch):
        places = ("home/bin", "path", "site/nvidia/cu13/bin")
        candidates = [fake_nvcc(tmp_path / place, "13.0.88") for place in places]
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.setenv("NVCC_CCBIN", "/bin/sh")
        monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
        for candidate in candidates:
            assert toolchain.find_nvcc().path == candidate
            candidate.unlink()
        monkeypatch.setenv("PATH", str(fake_nvcc(tmp_path / "old", "11.8.89").parent))
        with pytest.raises(jit.BuildError, match=r"is version 11\.8\.89.*\[cuda\] extra"):
            toolchain.find_nvcc()

    def test_a_missing_host_compiler_is_named(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PATH", str(fake_nvcc(tmp_path / "bin", "13.0.88").parent))
        monkeypatch.delenv("NVCC_CCBIN", raising=False)
        assert "install g++" in jit.obstacle([COUNTER])

    def test_without_nvcc_a_build_says_what_to_install(self, no_nvcc):
        with pytest.raises(jit.BuildError, match=r"\[cuda\] extra"):
            jit.build([COUNTER])
