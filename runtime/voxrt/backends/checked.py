"""Holds every input to the manifest before an engine sees it. Some engines abort the process on
a bad shape, and some read out of bounds on a bad index."""

from collections.abc import Mapping

import numpy as np

import voxrt.cancelling as cancelling
from voxrt.arrays import Ints, Tensors
from voxrt.backends import Backend, OpTime, State, reporting
from voxrt.errors import BackendError
from voxrt.manifest import BATCH_AXIS, GraphInfo, StateKind, axis_of


class Signature:
    def __init__(self, name: str, graph: GraphInfo) -> None:
        self._name, self._graph = name, graph
        self._types = {tensor: np.dtype(info.dtype) for tensor, info in graph.inputs.items()}

    def lengths(self, inputs: Tensors) -> dict[str, int]:
        """The length of each named axis, if the inputs fit the graph."""
        if inputs.keys() != self._types.keys():
            raise self.error(f"it takes {', '.join(self._types)}, not {', '.join(inputs)}")
        lengths: dict[str, int] = {}
        for name, info in self._graph.inputs.items():
            array = inputs[name]
            if array.dtype != self._types[name] or not self._fits(array.shape, info.shape, lengths):
                shape = f"{info.dtype} [{', '.join(map(str, info.shape))}]"
                for axis, most in self._graph.axes.items():
                    shape += f", {axis} " + (
                        f"= {lengths[axis]}" if axis in lengths else f"<= {most}"
                    )
                raise self.error(f"{name} is {array.dtype} {list(array.shape)}, not {shape}")
        for name, info in self._graph.inputs.items():
            if info.below is not None:
                stop = lengths.get(info.below, 0) if isinstance(info.below, str) else info.below
                if inputs[name].min() < 0 or inputs[name].max() >= stop:
                    raise self.error(f"{name} has a value outside 0 to {stop - 1}")
        return lengths

    def _fits(
        self, found: tuple[int, ...], shape: list[int | str], lengths: dict[str, int]
    ) -> bool:
        if len(found) != len(shape):
            return False
        for size, expected in zip(found, shape, strict=True):
            if isinstance(expected, str):
                axis, multiple = axis_of(expected)
                if not 1 <= size // multiple <= self._graph.axes.get(axis, 0):
                    return False
                expected = multiple * lengths.setdefault(axis, size // multiple)
            if size != expected:
                return False
        return True

    def error(self, cause: str) -> BackendError:
        return BackendError(f"cannot run the {self._name} graph: {cause}")


class CheckedBackend:
    def __init__(self, engine: Backend, graphs: Mapping[str, GraphInfo]) -> None:
        self._engine, self._graphs = engine, graphs
        self._signatures = {name: Signature(name, graph) for name, graph in graphs.items()}
        self.description = engine.description

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        return self._engine.run(graph, self.check(graph, inputs, None))

    def new_state(self, rows: int) -> State:
        return _CheckedState(self, self._engine.new_state(rows), rows)

    def op_times(self) -> list[OpTime]:
        return self._engine.op_times()

    def check(self, graph: str, inputs: Tensors, rows: int | None) -> Tensors:
        """The inputs, contiguous. rows: how many rows of state come with them."""
        cancelling.check()
        if (signature := self._signatures.get(graph)) is None:
            raise BackendError(f"the bundle has no graph {graph!r}, only {', '.join(self._graphs)}")
        batch = signature.lengths(inputs).get(BATCH_AXIS, 1)
        if (self._graphs[graph].uses or self._graphs[graph].fills) and batch != rows:
            raise signature.error(f"{batch} rows of input came with {rows or 'no'} rows of state")
        return {name: np.ascontiguousarray(array) for name, array in inputs.items()}


class _CheckedState:
    def __init__(self, backend: CheckedBackend, state: State, rows: int) -> None:
        self._backend, self._state, self._rows = backend, state, rows

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        self._check_rows(rows.start, rows.stop - 1)
        return self._state.run(graph, self._backend.check(graph, inputs, len(rows)), rows)

    def copy_row(self, source: int, target: int, slots: Mapping[StateKind, int]) -> None:
        self._check_rows(source, target)
        self._state.copy_row(source, target, slots)

    def move_slots(self, graph: str, row: int, sources: Ints, targets: Ints) -> None:
        self._check_rows(row)
        with reporting(f"cannot move the slots of {graph}"):
            self._state.move_slots(graph, row, sources, targets)

    def _check_rows(self, *rows: int) -> None:
        for row in rows:
            if not 0 <= row < self._rows:
                raise BackendError(f"there is no row {row} in a state of {self._rows}")
