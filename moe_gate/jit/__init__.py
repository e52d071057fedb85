"""Turns CUDA C++ text into a loaded shared library, compiling it only if no cache holds it."""

from moe_gate.jit.background import build_in_background
from moe_gate.jit.builder import build, load, obstacle
from moe_gate.jit.recipe import Build
from moe_gate.jit.toolchain import BuildError

__all__ = ["Build", "BuildError", "build", "build_in_background", "load", "obstacle"]
