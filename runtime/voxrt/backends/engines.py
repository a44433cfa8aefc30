"""Which backend runs each target's bundles. An engine is imported only when a bundle needs it."""

import importlib
from dataclasses import dataclass

from voxrt.backends import Backend, EngineOptions
from voxrt.backends.checked import CheckedBackend
from voxrt.bundle import Bundle
from voxrt.errors import BackendError


@dataclass(frozen=True)
class Engine:
    module: str
    """In voxrt.backends. It is also the name of the extra that installs `package`."""
    backend: str
    package: str
    export_extra: str | None = None
    """If its converter needs torch, and so cannot be in that extra."""
    concurrent: bool = False
    """Whether several threads can be running its graphs at once."""


_EXECUTORCH = Engine("executorch", "ExecuTorchBackend", "executorch")
ENGINES = {
    "onnx": Engine("onnx", "OnnxBackend", "onnxruntime", concurrent=True),
    "executorch": _EXECUTORCH,
    "executorch-coreml": _EXECUTORCH,
    "coreml": Engine("coreml", "CoreMLBackend", "coremltools"),
    "ggml": Engine("ggml", "GgmlBackend", "ggml"),
    "litert": Engine("litert", "LiteRTBackend", "ai_edge_litert", "litert-export"),
    "qnn": Engine("qnn", "QnnBackend", "onnxruntime_qnn"),
}
"""By target. The first is the default."""
DEFAULT_TARGET = next(iter(ENGINES))


def install_advice(*extras: str) -> str:
    return f'run pip install ".[{",".join(extras)}]" in the voxrt source folder'


def open_backend(bundle: Bundle, options: EngineOptions) -> Backend:
    target = bundle.manifest.target
    if (engine := ENGINES.get(target)) is None:
        raise BackendError(f"this voxrt cannot run {target!r} bundles; upgrade it")
    try:
        module = importlib.import_module(f"voxrt.backends.{engine.module}")
        backend = getattr(module, engine.backend)(bundle, options)
    except ModuleNotFoundError as error:
        if error.name != engine.package:
            raise
        raise BackendError(
            f"{target} bundles need the {engine.module} extra; {install_advice(engine.module)}"
        ) from error
    return CheckedBackend(backend, bundle.manifest.graphs)
