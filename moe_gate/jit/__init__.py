"""Turns CUDA C++ text into a loaded shared library, compiling it only if no cache holds it."""

from .builder import build, load, obstacle
from .recipe import Build
from .toolchain import BuildError

__all__ = ["Build", "BuildError", "build", "load", "obstacle"]
