"""Where libraries are kept, and how processes, nodes and users share them."""

import dataclasses
import os
import re
import shutil
from pathlib import Path

import pytest
from jit_support import files_under, forbid_writing, named, start_loader, wait_until

from moe_gate import jit
from moe_gate.jit import cache
from moe_gate.jit.recipe import content_key

BUILD = named("a")
LOCKS = {
    "refused": "import errno, fcntl\ndef refuse(*_): raise OSError(errno.ENOLCK, '')\nfcntl.lockf = refuse",
    "local to a node": "import fcntl\nfcntl.lockf = lambda *_: None",
}


def test_a_miss_is_announced_and_a_hit_is_silent(nvcc, capsys):
    renamed = dataclasses.replace(BUILD, name="the same")
    done = []
    first, second = jit.build([BUILD, renamed], on_done=done.append)
    assert first == second
    assert done == [BUILD, renamed]
    assert re.fullmatch(r"moe_gate: building the .* sm_90a.*\n.* built the .* [\d.]+ s\n", capsys.readouterr().err)
    assert jit.load([BUILD])[0].answer() == 42
    assert capsys.readouterr().err == ""


def test_eight_processes_compile_once(nvcc):
    nvcc.hold("a")
    loaders = [start_loader(BUILD) for _ in range(8)]
    assert sorted(loader.stderr.readline().split()[1] for loader in loaders) == ["building", *["waiting"] * 7]
    nvcc.release()
    assert [loader.communicate()[0] for loader in loaders] == ["42\n"] * 8
    assert len(nvcc.starts()) == 1


def test_a_killed_builder_blocks_nobody(nvcc):
    nvcc.hold("a")
    with start_loader(BUILD) as victim:
        wait_until(nvcc.starts)
        successor = start_loader(BUILD)
        assert "waiting" in successor.stderr.readline()
        victim.kill()
    wait_until(lambda: len(nvcc.starts()) == 2)
    nvcc.release()
    assert successor.communicate()[0] == "42\n"


def test_a_stuck_builder_is_not_awaited_for_ever(nvcc):
    nvcc.hold("a")
    loaders = [start_loader(BUILD, "jit.cache._LOCK_PATIENCE_SECONDS = 1") for _ in range(2)]
    wait_until(lambda: len(nvcc.starts()) == 2)
    nvcc.release()
    assert [loader.communicate()[0] for loader in loaders] == ["42\n"] * 2


@pytest.mark.parametrize("lock", LOCKS)
def test_builders_need_no_lock(lock, nvcc, capsys):
    nvcc.hold("a")
    loaders = []
    for count in (1, 2, 3):
        loaders.append(start_loader(BUILD, LOCKS[lock]))
        wait_until(lambda count=count: len(nvcc.starts()) == count)
    nvcc.release()
    assert [loader.communicate()[0] for loader in loaders] == ["42\n"] * 3
    assert jit.load([BUILD])[0].answer() == 42
    assert capsys.readouterr().err == ""


def test_publishers_that_interleave_leave_a_whole_library(tmp_path, monkeypatch):
    library, replace = tmp_path / "nvcc-13.0.88.so", Path.replace
    for name in ("first", "second"):
        (tmp_path / name).write_text(name)

    def overtaken(source, target):
        monkeypatch.setattr(Path, "replace", replace)
        cache.publish(tmp_path / "second", library)
        assert cache.is_whole(library)
        replace(source, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    cache.publish(tmp_path / "first", library)
    assert library.read_bytes().startswith(b"first")
    assert cache.is_whole(library)


def test_another_users_unfinished_entry_is_left_alone(nvcc, folder, monkeypatch):
    theirs = folder / content_key(BUILD)
    forbid_writing(monkeypatch, theirs)
    assert jit.load([BUILD])[0].answer() == 42
    assert not list(theirs.iterdir())
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert jit.load([BUILD])[0].answer() == 42
    assert len(nvcc.starts()) == 1


def test_a_lock_that_cannot_be_opened_is_done_without(nvcc, folder):
    (folder / content_key(BUILD) / "nvcc-13.0.88.lock").mkdir(parents=True)
    assert jit.load([BUILD])[0].answer() == 42


@pytest.mark.parametrize("size", [0, 5000])
def test_a_truncated_entry_is_rebuilt(size, nvcc):
    os.truncate(*jit.build([BUILD]), size)
    assert jit.load([BUILD])[0].answer() == 42
    assert len(nvcc.starts()) == 2


def test_a_read_only_copy_loads_without_nvcc(nvcc, remove_nvcc, tmp_path, folder, monkeypatch):
    jit.build([BUILD])
    copy = shutil.move(folder, tmp_path / "copy")
    monkeypatch.setenv("MOE_GATE_CACHE", str(copy))
    remove_nvcc()
    forbid_writing(monkeypatch, copy)
    before = files_under(tmp_path)
    assert jit.obstacle([BUILD]) is None
    assert jit.load([BUILD])[0].answer() == 42
    assert files_under(tmp_path) == before
    assert "[cuda] extra" in jit.obstacle([BUILD, named("missing")])


def test_another_nvcc_misses(nvcc):
    (library,) = jit.build([BUILD])
    library.rename(library.with_name("nvcc-99.0.1.so"))
    assert jit.build([BUILD]) == [library]
    assert len(nvcc.starts()) == 2


def test_folders_are_tried_in_order(tmp_path, folder, temporary, monkeypatch):
    user, private = tmp_path / "user/moe_gate", temporary / f"moe_gate-{os.getuid()}"
    assert list(cache.folders()) == [folder]
    forbid_writing(monkeypatch, folder)
    assert cache.make_destination("key", "13.0.88").is_relative_to(user)
    forbid_writing(monkeypatch, user.parent)
    assert list(cache.folders()) == [folder, user, private]
    assert private.stat().st_mode & 0o777 == 0o700
    monkeypatch.delenv("MOE_GATE_CACHE")
    assert list(cache.folders()) == [user, private]


def test_a_temporary_cache_that_others_can_write_is_refused(tmp_path, folder, monkeypatch):
    forbid_writing(monkeypatch, folder, tmp_path / "user")
    *_, private = cache.folders()
    private.chmod(0o777)
    assert "not private" in jit.obstacle([BUILD])
