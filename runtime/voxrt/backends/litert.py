"""The LiteRT backend, on XNNPACK. Each size of a graph is a signature of one .tflite file."""

import threading
from importlib import metadata
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from voxrt.arrays import Tensors
from voxrt.backends import EngineOptions, choose_provider, reporting
from voxrt.backends.fixed import FixedBackend, Row
from voxrt.bundle import Bundle
from voxrt.muting import muted


def signature_name(graph: str, size: str) -> str:
    """A decoder's two sizes are known as `prefill` and `decode`."""
    return size if graph == "decoder" else f"{graph}_{size}"


class _Signature:
    """LiteRT's own runner would copy every cache whole at each step. This writes into the
    interpreter's tensors, which ai-edge-litert 2.3 offers only through its inner object."""

    def __init__(self, interpreter: Any, name: str) -> None:
        runner = interpreter.get_signature_runner(name)
        self._engine, self._index = interpreter._interpreter, runner._subgraph_index
        self._inputs, self._outputs = runner._inputs, dict(runner._outputs)
        self._engine.AllocateTensors(self._index)
        self._cleared = False

    def run(self, inputs: Tensors) -> Tensors:
        for name, array in inputs.items():
            whole = self._engine.tensor(self._engine, self._inputs[name], self._index)
            if not self._cleared:  # slots not in use are masked, but must hold numbers
                whole[...] = 0
            whole[tuple(map(slice, array.shape))] = array
        self._cleared = True
        self._engine.Invoke(self._index)
        return {name: self._engine.GetTensor(i, self._index) for name, i in self._outputs.items()}


class LiteRTBackend(FixedBackend):
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        super().__init__(bundle.manifest)
        choose_provider("a litert bundle", options.provider, {"cpu": "cpu"})
        (file,) = {graph.file for graph in self.manifest.graphs.values()}
        with reporting(f"LiteRT could not load {file}"), muted():  # it announces its delegate
            self._interpreter = interpreter = Interpreter(
                str(bundle.path(file)),
                num_threads=options.threads,
                experimental_default_delegate_latest_features=True,
            )
            interpreter.allocate_tensors()
            self._signed = {x: _Signature(interpreter, x) for x in interpreter.get_signature_list()}
        self._turn = threading.Lock()  # streams share the interpreter's tensors
        self.description = f"ai-edge-litert {metadata.version('ai-edge-litert')}, XNNPACK"

    def run_size(self, graph: str, size: str, inputs: Tensors, state: Row) -> Tensors:
        with self._turn, reporting(f"LiteRT could not run {graph}"):
            return self._signed[signature_name(graph, size)].run(inputs | state.in_use)
