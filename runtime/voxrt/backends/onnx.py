"""The ONNX Runtime backend. Caches are bound once and written in place."""

import json
import os
import tempfile
import threading
from collections import defaultdict
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path

import voxrt.cancelling as cancelling
from voxrt import _native
from voxrt.arrays import Tensors
from voxrt.backends import EngineOptions, OpTime, choose_provider, reporting
from voxrt.backends.host_state import HostState
from voxrt.bundle import Bundle
from voxrt.errors import BackendError

# Official builds upload usage events unless this is set before they initialise (Privacy.md in
# the wheel). The API call below comes too late to stop the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

ort.disable_telemetry_events()
__all__ = ["FATAL_ONLY", "OnnxBackend", "OnnxGraph", "ort", "updated_name"]

_CPU = "CPUExecutionProvider"
FATAL_ONLY = 4  # errors reach the caller as exceptions, so the engine need not print them


def updated_name(state: str) -> str:
    """The graph output that holds a state tensor's new value."""
    return f"{state}_out"


class OnnxGraph:
    """One .onnx file, ready to run."""

    def __init__(self, path: Path, options: EngineOptions) -> None:
        self._name = path.name
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = options.threads - options.callers + 1
        settings.log_severity_level = FATAL_ONLY
        # The exporter has done the fusing. Higher levels add SkipLayerNormalization, which is
        # several times slower on the CPU than the two operators it replaces.
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        # A memory plan is kept for every input shape ever seen, and ours keep changing.
        settings.enable_mem_pattern = False
        # Each graph has its own threads; left spinning, they take a core from the next graph.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        # Smaller shares of work, so that one slow core holds the others up less.
        settings.add_session_config_entry("session.dynamic_block_base", "4")
        if options.time_ops:
            self._profile_folder = tempfile.TemporaryDirectory(prefix="voxrt-")
            settings.enable_profiling = True
            settings.profile_file_prefix = str(Path(self._profile_folder.name) / path.stem)
        self.provider = _find_provider(options.provider)
        if self.provider == _CPU:
            settings.register_custom_ops_library(_native.__file__)
        elif self.provider == "CUDAExecutionProvider":
            # Finds NVIDIA's libraries where pip put them. It prints each one that it misses.
            with redirect_stdout(None):
                ort.preload_dlls()
        with self.reporting("load"):
            self.session = ort.InferenceSession(
                path, settings, providers=[self.provider], enable_fallback=False
            )
        if self.provider not in self.session.get_providers():
            raise BackendError(
                f"{self.provider} is installed but did not start; check its drivers and libraries"
            )
        self._outputs = [output.name for output in self.session.get_outputs()]

    def run(self, inputs: Tensors) -> Tensors:
        settings = ort.RunOptions()
        settings.log_severity_level = FATAL_ONLY
        with (
            cancelling.abortable(lambda: setattr(settings, "terminate", True)),
            self.reporting("run"),
        ):
            results = self.session.run(self._outputs, inputs, settings)
        return dict(zip(self._outputs, results, strict=True))

    def reporting(self, action: str) -> AbstractContextManager[None]:
        return reporting(f"ONNX Runtime could not {action} {self._name}")

    def op_times(self, graph: str) -> list[OpTime]:
        durations_us: defaultdict[str, list[int]] = defaultdict(list)
        if path := self.session.end_profiling():
            with self._profile_folder:
                for event in json.loads(Path(path).read_bytes()):
                    if event["cat"] == "Node":
                        durations_us[event["args"]["op_name"]].append(event["dur"])
        return [OpTime(graph, op, len(us), sum(us) / 1e3) for op, us in durations_us.items()]


class OnnxBackend:
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.manifest, self._bundle, self._options = bundle.manifest, bundle, options
        self._graphs: dict[str, OnnxGraph] = {}
        self._loading = threading.Lock()
        # Of several graphs with no state to join them, a caller may need only one.
        if self.manifest.state or len(self.manifest.graphs) == 1:
            for name in self.manifest.graphs:
                self.graph(name)
        self.description = f"onnxruntime {ort.__version__}, {_find_provider(options.provider)}"

    def graph(self, name: str) -> OnnxGraph:
        with self._loading:
            if name not in self._graphs:
                path = self._bundle.path(self.manifest.graphs[name].file)
                self._graphs[name] = OnnxGraph(path, self._options)
            return self._graphs[name]

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        return self.graph(graph).run(inputs)

    def new_state(self, rows: int) -> "OnnxState":
        return OnnxState(self, rows)

    def op_times(self) -> list[OpTime]:
        return [time for name, graph in self._graphs.items() for time in graph.op_times(name)]


class OnnxState(HostState):
    def __init__(self, backend: OnnxBackend, rows: int) -> None:
        super().__init__(backend.manifest.state, backend.manifest.graphs, rows)
        self._backend = backend
        self._bindings: dict[tuple[str, range], ort.IOBinding] = {}

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        info, engine = self._backend.manifest.graphs[graph], self._backend.graph(graph)
        fresh = [*info.outputs, *map(updated_name, info.fills)]
        with engine.reporting("run"):
            binding = self._bindings.get((graph, rows)) or self._bind(graph, rows, fresh)
            for name, array in inputs.items():
                binding.bind_cpu_input(name, array)
            for name in fresh:  # or the engine would reuse the last run's buffer and shape
                binding.bind_output(name)
            engine.session.run_with_iobinding(binding)
            values = binding.get_outputs_as_ortvaluevector()
            outputs = {name: values[index].numpy() for index, name in enumerate(fresh)}
        for name in info.fills:
            self.fill(name, rows, outputs.pop(updated_name(name)))
        for name in fresh:  # lets go of this run's buffers
            binding.bind_output(name)
        return outputs

    def _bind(self, graph: str, rows: range, fresh: list[str]) -> ort.IOBinding:
        binding = self._backend.graph(graph).session.io_binding()
        for name in fresh:  # first, since outputs come back in the order they were first bound
            binding.bind_output(name)
        for name in self._backend.manifest.graphs[graph].uses:
            view = self.arrays[name][rows.start : rows.stop]
            buffer = ("cpu", 0, view.dtype, view.shape, view.ctypes.data)
            binding.bind_input(name, *buffer)
            binding.bind_output(updated_name(name), *buffer)
        self._bindings[graph, rows] = binding
        return binding


def _find_provider(wanted: str | None) -> str:
    """`CUDAExecutionProvider` for `cuda`, if this build has it."""

    def short(name: str) -> str:
        return name.lower().removesuffix("executionprovider")

    # The Azure provider calls remote endpoints and runs nothing here.
    available = {short(name): name for name in ort.get_available_providers()}
    available.pop("azure", None)
    on_cpu_first = {"cpu": _CPU, **available}
    return str(
        choose_provider("this build of ONNX Runtime", wanted and short(wanted), on_cpu_first)
    )
