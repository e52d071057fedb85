"""What a user gets from the wheel."""

import configparser
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A wheel, built by way of a source distribution and unpacked far from the checkout."""
    folder = tmp_path_factory.mktemp("packaging")
    for name in ("moe_gate", "kernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    python("-m", "build", "--no-isolation", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    site = tmp_path_factory.mktemp("site")
    with ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def python(*arguments, cwd, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(
        [sys.executable, "-B", *arguments], cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def names(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file()}


def test_the_wheel_holds_every_module_and_header(site):
    assert names(site / "moe_gate", "*.py") == names(ROOT / "moe_gate", "*.py")
    assert names(site / "moe_gate/kernels", "*") == names(ROOT / "kernels", "*")
    # A top-level package named kernels would shadow Hugging Face's.
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["moe_gate"]


def test_no_requirement_can_displace_an_installed_torch(site):
    (wheel,) = importlib.metadata.distributions(path=[str(site)])
    requirements = [Requirement(line) for line in wheel.requires]
    # torch pins NVIDIA's packages, so a bound of ours on one of them would rule out some builds of torch.
    bounded = {each.name for each in requirements if each.specifier and each.name.startswith(("cuda", "nvidia"))}
    assert bounded == {"nvidia-cutlass"}
    (torch,) = (each.specifier for each in requirements if each.name == "torch")
    assert all(version in torch for version in ("2.11.0+cu128", "2.16.0", "3.0"))
    assert "<" in {clause.operator for clause in torch}, "pip settles torch before cuda-python only if it is bounded"


def test_the_command_runs_outside_the_checkout(site, tmp_path):
    entry_points = configparser.ConfigParser()
    entry_points.read(site.glob("*.dist-info/entry_points.txt"))
    module, function = entry_points["console_scripts"]["moe-gate"].split(":")
    script = f"import {module} as cli; assert cli.__file__.startswith('{site}'); raise SystemExit(cli.{function}())"
    assert "backend" in python("-c", script, "info", cwd=tmp_path, PYTHONPATH=site)


def test_the_quickstart_runs_outside_the_checkout(site, tmp_path):
    output = python(ROOT / "examples/quickstart.py", cwd=tmp_path, PYTHONPATH=site, CUDA_VISIBLE_DEVICES="")
    losses = [float(line.split()[4].rstrip(",")) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
    assert not list(tmp_path.iterdir())


def test_the_wheel_and_the_checkout_share_a_cache(site, tmp_path):
    script = """
import torch
from moe_gate import PRESETS, cuda, jit
print(jit.toolchain.kernels_folder())
call = cuda.router.Call.of_preset(PRESETS["qwen3"], torch.bfloat16, None)
print(*map(jit.recipe.content_key, cuda.router.builds(call)))
"""
    headers, keys = python("-c", script, cwd=tmp_path, PYTHONPATH=site).splitlines()
    assert headers == str(site / "moe_gate/kernels")
    assert keys == python("-c", script, cwd=ROOT).splitlines()[1]


def test_importing_touches_neither_cuda_nor_cutlass_nor_the_disk(tmp_path):
    script = """
import os, sys, torch

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    reads_header = event == "open" and str(arguments[0]).endswith(".cuh")
    if writes or reads_header or event in ("os.mkdir", "subprocess.Popen", "ctypes.dlopen"):
        print(event, arguments[0])

sys.addaudithook(watch)
import moe_gate
print(torch.cuda.is_initialized(), {"cutlass_cppgen", "cutlass_library", "scipy", "matplotlib"} & set(sys.modules))
"""
    assert python("-c", script, cwd=tmp_path, PYTHONPATH=ROOT) == "False set()\n"
