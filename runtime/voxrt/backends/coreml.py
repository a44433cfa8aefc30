"""The Core ML backend, on coremltools. Each row of a stream has an MLState of its own."""

import contextlib
import hashlib
import platform
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from voxrt.arrays import Array, Ints, Tensors
from voxrt.backends import EngineOptions, OpTime, choose_provider, reporting
from voxrt.backends.apple import require_core_ml
from voxrt.backends.rows import row_by_row
from voxrt.bundle import Bundle
from voxrt.catalog import cache_folder
from voxrt.manifest import StateKind

COMPUTE_UNITS = {"all": "ALL", "cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "ane": "CPU_AND_NE"}


class ModelState(Protocol):
    def read_state(self, name: str) -> Array: ...

    def write_state(self, name: str, value: Array) -> None: ...


class Model(Protocol):
    """As much of coremltools' CompiledMLModel as is used here."""

    def make_state(self) -> ModelState: ...

    def predict(self, data: Tensors, state: Any = None) -> Tensors: ...


class PackagesBackend:
    """Runs a bundle's packages, however `open_package` opens them."""

    def __init__(
        self, bundle: Bundle, open_package: Callable[[str], Model], description: str
    ) -> None:
        self.manifest, self.description = bundle.manifest, description
        self.models = {}
        for name, graph in self.manifest.graphs.items():
            with reporting(f"Core ML could not load {graph.file}"):
                self.models[name] = open_package(graph.file)

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        info = self.manifest.graphs[graph]
        return row_by_row(info, inputs, lambda _, row: self.predict(graph, row, None))

    def predict(self, graph: str, inputs: Tensors, state: ModelState | None) -> Tensors:
        # Core ML has no int64, and coremltools refuses an array that is read-only.
        data = {
            name: np.require(array, np.int32 if array.dtype == np.int64 else None, "W")
            for name, array in inputs.items()
        }
        with reporting(f"Core ML could not run {graph}"):
            return self.models[graph].predict(data, state)

    def new_state(self, rows: int) -> "CoreMLState":
        return CoreMLState(self)

    def op_times(self) -> list[OpTime]:
        return []  # Core ML gives only estimates, and only to Xcode's profiler the real times


class CoreMLState:
    def __init__(self, backend: PackagesBackend) -> None:
        self._backend = backend
        graphs = backend.manifest.graphs
        self._owners = {state: name for name, graph in graphs.items() for state in graph.uses}
        self._states: dict[tuple[str, int], ModelState] = {}

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        info = self._backend.manifest.graphs[graph]

        def run_row(index: int, data: Tensors) -> Tensors:
            state = self._state(graph, rows[index]) if info.uses else None
            outputs = self._backend.predict(graph, data, state)
            # State belongs to one model, so another's results go in through the host, once.
            for name in info.fills:
                self._write(name, rows[index], outputs.pop(name))
            return outputs

        return row_by_row(info, inputs, run_row)

    def copy_row(self, source: int, target: int, slots: Mapping[StateKind, int]) -> None:
        for name, info in self._backend.manifest.state.items():
            if slots.get(info.kind):
                self._write(name, target, self._read(name, source))

    def move_slots(self, graph: str, row: int, sources: Ints, targets: Ints) -> None:
        for name in self._backend.manifest.graphs[graph].uses:
            value = self._read(name, row)
            value[:, :, targets] = value[:, :, sources]
            self._write(name, row, value)

    def _read(self, name: str, row: int) -> Array:
        with reporting(f"Core ML could not read {name}"):
            return self._state(self._owners[name], row).read_state(name)

    def _write(self, name: str, row: int, value: Array) -> None:
        """A state can only be written whole, and from float32."""
        info = self._backend.manifest.state[name]
        whole = np.zeros((1, info.heads, info.capacity, info.head_size), np.float32)
        whole[:, :, : value.shape[2]] = value
        with reporting(f"Core ML could not write {name}"):
            self._state(self._owners[name], row).write_state(name, whole)

    def _state(self, graph: str, row: int) -> ModelState:
        if (graph, row) not in self._states:
            with reporting(f"Core ML could not make the state of {graph}"):
                self._states[graph, row] = self._backend.models[graph].make_state()
        return self._states[graph, row]


class CoreMLBackend(PackagesBackend):
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        require_core_ml(bundle.manifest.target)
        units = choose_provider("Core ML", options.provider, COMPUTE_UNITS)
        import coremltools as ct

        def open_package(name: str) -> Model:
            path = self._compiled(bundle, name, ct.models.utils.compile_model)
            model: Model = ct.models.CompiledMLModel(str(path), ct.ComputeUnit[units])
            return model

        super().__init__(bundle, open_package, f"coremltools {ct.__version__}, {units}")

    def _compiled(self, bundle: Bundle, name: str, compile_model: Callable[[str], str]) -> Path:
        """The package, compiled. Core ML keeps its own, slower specialisation for the device only
        while the compiled model stays at one path, so that is in the cache, named for its content.
        """
        content = [
            info.sha256 for file, info in bundle.manifest.files.items() if file.startswith(name)
        ]
        key = hashlib.sha256(" ".join([platform.mac_ver()[0], *content]).encode()).hexdigest()
        kept = cache_folder() / ".coreml" / f"{key[:32]}.mlmodelc"
        if kept.is_dir():
            return kept
        fresh = Path(compile_model(str(bundle.path(name))))
        weakref.finalize(self, shutil.rmtree, fresh, ignore_errors=True)
        # It fails if the cache is read-only, or if another process has just done the same.
        with contextlib.suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=kept.parent) as work:
                Path(shutil.copytree(fresh, Path(work) / kept.name)).rename(kept)
        return kept if kept.is_dir() else fresh
