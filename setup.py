"""Builds the C++ extension. Everything else is declared in pyproject.toml."""

import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

setup(
    ext_modules=[
        Pybind11Extension(
            "voxrt._native",
            ["csrc/module.cpp"],
            depends=[path.as_posix() for path in sorted(Path("csrc").glob("*.h"))],
            cxx_std=17,
            # No -march flag: one wheel must run on every CPU of its architecture.
            extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3"],
        )
    ]
)
