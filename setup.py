"""Builds the C++ extensions. Everything else is declared in pyproject.toml."""

import sys
from importlib import metadata
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

HEADERS = [path.as_posix() for path in sorted(Path("csrc").rglob("*.h"))]
# No -march flag: one wheel must run on every CPU of its architecture.
GCC_OPTIONS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-trapping-math"]
OPTIMIZE = ["/O2"] if sys.platform == "win32" else GCC_OPTIONS


def executorch_binding() -> list[Pybind11Extension]:
    """Only where the build requirement's marker lets ExecuTorch's wheel in."""
    try:
        wheel = metadata.distribution("executorch")
    except metadata.PackageNotFoundError:
        return []
    folder = Path(str(wheel.locate_file("executorch")))
    headers = [folder / "include", folder / "include/executorch/runtime/core/portable_type/c10"]
    binding = Pybind11Extension(
        "voxrt._executorch",
        ["csrc/executorch/module.cpp", "csrc/executorch/kernels.cpp"],
        depends=HEADERS,
        cxx_std=17,
        define_macros=[
            ("C10_USING_CUSTOM_GENERATED_MACROS", None),
            ("ET_EVENT_TRACER_ENABLED", None),
        ],
        extra_compile_args=[
            *OPTIMIZE,
            *(f"-isystem{path}" for path in headers),
        ],
        # No run path: backends/executorch.py loads the libraries from wherever they are installed.
        library_dirs=[str(folder / "lib")],
        libraries=["executorch", "executorch_threadpool"],
    )
    return [binding]


native = Pybind11Extension(
    "voxrt._native",
    ["csrc/module.cpp", "csrc/onnx_operators.cpp"],
    depends=HEADERS,
    cxx_std=17,
    extra_compile_args=OPTIMIZE,
)
with ParallelCompile():
    setup(ext_modules=[native, *executorch_binding()])
