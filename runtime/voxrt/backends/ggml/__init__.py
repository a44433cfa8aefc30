"""The ggml backend, on ggml-python: it builds each graph of a GGUF file for the shapes at hand."""

import threading
import time
import weakref
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import ggml

from voxrt.arrays import Tensors
from voxrt.backends import EngineOptions, OpTime, choose_provider, reporting
from voxrt.backends.checked import Signature
from voxrt.backends.ggml import plan as planning
from voxrt.backends.ggml.graph import Graph
from voxrt.backends.ggml.tensors import Tensor, require
from voxrt.backends.ggml.weights import read_model
from voxrt.backends.host_state import HostState
from voxrt.bundle import Bundle

# ggml prints notes as it works, and what goes wrong reaches the caller as an exception anyway.
_SILENCE = ggml.ggml_log_callback(lambda *_: None)
ggml.ggml_log_set(_SILENCE, None)


def _devices() -> dict[str, Any]:
    """The CPU, then whatever else this build of ggml has, as "cuda0" or "mtl0"."""
    found = (ggml.ggml_backend_dev_get(i) for i in range(ggml.ggml_backend_dev_count()))
    named = {ggml.ggml_backend_dev_name(device).decode().lower(): device for device in found}
    return {"cpu": named["cpu"], **named}


class _Runner:
    """Keeps the latest plan of one graph, which most decoder steps can use again."""

    def __init__(self, graph: Graph, weights: dict[str, Tensor], engines: list[Any]) -> None:
        self._graph, self._weights, self._sources = graph, weights, planning.sources(graph)
        listed = (ggml.ggml_backend_t_ctypes * len(engines))(*engines)
        self._scheduler = ggml.ggml_backend_sched_new(
            listed, None, len(engines), 2 * planning.graph_size(graph), False, True
        )
        self._plan: planning.Plan | None = None
        self._planned_for: object = None
        self.durations_s: defaultdict[str, list[float]] = defaultdict(list)

    def run(self, inputs: Tensors, lengths: dict[str, int], state: Tensors) -> Tensors:
        fed = [planning.feed(node, inputs) for node in self._sources]
        key = [a.shape for a in fed], [(a.ctypes.data, a.shape) for a in state.values()]
        if self._plan is None or key != self._planned_for:
            self._drop_plan()
            self._plan = planning.Plan(self._graph, lengths, fed, self._weights, state)
            allocated = ggml.ggml_backend_sched_alloc_graph(self._scheduler, self._plan.handle)
            require(allocated, "there is no memory for it")
            self._planned_for = key
        return self._plan.run(self._scheduler, fed)

    def time_ops(self) -> None:
        """ggml asks before each node whether to stop after it, and calls again when it has."""
        started = 0.0

        def observe(node: Any, asking: bool, _: object) -> bool:
            nonlocal started
            if not asking:
                self.durations_s[ggml.ggml_op_desc(node).decode()].append(
                    time.perf_counter() - started
                )
            started = time.perf_counter()
            return True

        self._observer = ggml.ggml_backend_sched_eval_callback(observe)
        ggml.ggml_backend_sched_set_eval_callback(self._scheduler, self._observer, None)

    def _drop_plan(self) -> None:
        ggml.ggml_backend_sched_reset(self._scheduler)
        if self._plan:
            self._plan.owned.close()
        self._plan = self._planned_for = None

    def close(self) -> None:
        self._drop_plan()
        ggml.ggml_backend_sched_free(self._scheduler)


class GgmlBackend:
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.manifest = bundle.manifest
        devices = _devices()
        device = choose_provider("this build of ggml", options.provider, devices)
        self._turn = threading.Lock()  # plans share the engine's threads and working memory
        owned = ExitStack()
        weakref.finalize(self, owned.close).atexit = False  # a daemon thread may still be in it
        (file,) = {graph.file for graph in self.manifest.graphs.values()}
        with reporting(f"ggml could not load {file}"):
            # The CPU comes last. It takes what another device lacks, and attention to the state.
            engines = []
            for own in dict.fromkeys([device, devices["cpu"]]):
                engines.append(ggml.ggml_backend_dev_init(own, None))
                require(engines[-1], "the device did not start")
                owned.callback(ggml.ggml_backend_free, engines[-1])
            ggml.ggml_backend_cpu_set_n_threads(engines[-1], options.threads)
            graphs, weights = read_model(bundle.path(file), device, owned)
            self._runners = {}
            for name in self.manifest.graphs:
                self._runners[name] = runner = _Runner(graphs[name], weights, engines)
                owned.callback(runner.close)
                if options.time_ops:
                    runner.time_ops()
        self._signatures = {name: Signature(name, g) for name, g in self.manifest.graphs.items()}
        name = ggml.ggml_backend_dev_name(device).decode()
        self.description = f"ggml {ggml.ggml_version().decode()}, {name}"

    def run(self, graph: str, inputs: Tensors, state: Tensors | None = None) -> Tensors:
        lengths = self._signatures[graph].lengths(inputs)
        with self._turn, reporting(f"ggml could not run {graph}"):
            return self._runners[graph].run(inputs, lengths, state or {})

    def new_state(self, rows: int) -> "GgmlState":
        return GgmlState(self, rows)

    def op_times(self) -> list[OpTime]:
        return [
            OpTime(graph, op, len(durations), sum(durations) * 1e3)
            for graph, runner in self._runners.items()
            for op, durations in runner.durations_s.items()
        ]


class GgmlState(HostState):
    def __init__(self, backend: GgmlBackend, rows: int) -> None:
        super().__init__(backend.manifest.state, backend.manifest.graphs, rows)
        self._backend = backend

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        return self._backend.run(graph, inputs, self.rows_of(graph, rows))
