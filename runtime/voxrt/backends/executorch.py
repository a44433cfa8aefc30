"""The ExecuTorch backend, through voxrt's own binding to the wheel's C++ libraries.

The caches are buffers of the program that have no memory planned for them. Each stream lends its
own for the length of a run, so all streams share one set of weights.
"""

import ctypes
import functools
import importlib.util
import sys
from importlib import metadata

from voxrt.arrays import Array, Tensors
from voxrt.backends import EngineOptions, OpTime, choose_provider, reporting
from voxrt.backends.apple import require_core_ml
from voxrt.backends.host_state import HostState
from voxrt.bundle import Bundle
from voxrt.errors import BackendError, PlatformError

VERSION = "1.5.1"
"""The release that the binding is built against. Its C++ interface changes between releases."""
CORE_ML, XNNPACK = "CoreMLBackend", "XnnpackBackend"
_DELEGATE_LIBRARIES = {XNNPACK: "_backend_xnnpack", CORE_ML: "_backend_coreml"}


@functools.cache
def _load_library(suffix: str) -> None:
    """Loading a library registers its kernels or its delegate."""
    try:
        wheel = metadata.distribution("executorch")
    except metadata.PackageNotFoundError as error:
        raise ModuleNotFoundError(name="executorch") from error
    if wheel.version.partition("+")[0] != VERSION:
        raise BackendError(f"voxrt needs executorch {VERSION}, not {wheel.version}; install that")
    extension = "dylib" if sys.platform == "darwin" else "so"
    path = wheel.locate_file(f"executorch/lib/libexecutorch{suffix}.{extension}")
    with reporting("ExecuTorch could not start"):
        ctypes.CDLL(str(path))


class ExecuTorchBackend:
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.manifest = manifest = bundle.manifest
        delegates = [
            delegate
            for delegate in _DELEGATE_LIBRARIES
            if any(delegate in graph.delegates for graph in manifest.graphs.values())
        ]
        if CORE_ML in delegates:
            require_core_ml(manifest.target)
        if importlib.util.find_spec("voxrt._executorch") is None:
            raise PlatformError(
                "ExecuTorch has no C++ libraries for this system or Python; use an onnx bundle here"
            )
        device = "coreml" if CORE_ML in delegates else "cpu"
        choose_provider(f"an {manifest.target} bundle", options.provider, {device: device})
        libraries = ["", "_threadpool", "_kernels_optimized"]
        for suffix in (*libraries, *map(_DELEGATE_LIBRARIES.__getitem__, delegates)):
            _load_library(suffix)
        from voxrt._executorch import Method

        self._methods: dict[str, Method] = {}
        data = [str(bundle.path(name)) for name in manifest.files if name.endswith(".ptd")]
        for name, graph in manifest.graphs.items():
            path, state = str(bundle.path(graph.file)), [*graph.uses, *graph.fills]
            with reporting(f"ExecuTorch could not load {name} from {graph.file}"):
                self._methods[name] = Method(
                    path, data, name, state, options.threads, options.time_ops
                )
        self.description = f"executorch {VERSION}, {' and '.join(delegates) or 'no delegate'}"

    def run(self, graph: str, inputs: Tensors, state: list[Array] | None = None) -> Tensors:
        info = self.manifest.graphs[graph]
        with reporting(f"ExecuTorch could not run {graph}"):
            outputs = self._methods[graph].run([inputs[name] for name in info.inputs], state or [])
        # A method that only fills state returns a placeholder.
        return dict(zip(info.outputs, outputs, strict=False))

    def new_state(self, rows: int) -> "ExecuTorchState":
        return ExecuTorchState(self, rows)

    def op_times(self) -> list[OpTime]:
        return [
            OpTime(graph, op, *totals)
            for graph, method in self._methods.items()
            for op, totals in method.op_times().items()
        ]


class ExecuTorchState(HostState):
    def __init__(self, backend: ExecuTorchBackend, rows: int) -> None:
        super().__init__(backend.manifest.state, backend.manifest.graphs, rows)
        self._backend = backend

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        return self._backend.run(graph, inputs, list(self.rows_of(graph, rows).values()))
