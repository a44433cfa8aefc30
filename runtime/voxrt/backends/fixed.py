"""For engines whose graphs have fixed shapes. Each graph comes in a few sizes: inputs are padded
to the smallest that fits, and outputs cut back. State stays on the host, and a graph returns only
its new rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from voxrt.arrays import Array, Tensors
from voxrt.backends import OpTime
from voxrt.backends.checked import Signature
from voxrt.backends.host_state import HostState
from voxrt.backends.rows import row_by_row
from voxrt.manifest import STEP_AXIS, WANTED_AXIS, Manifest, TensorInfo, axis_of


def new_name(state: str) -> str:
    """The output that holds what a run adds to a state."""
    return f"{state}_new"


@dataclass(frozen=True)
class Row:
    """One row of the state that a graph uses."""

    whole: Tensors = field(default_factory=dict)
    reach: dict[str, int] = field(default_factory=dict)
    """How many of each state's slots have ever been written."""

    @property
    def in_use(self) -> Tensors:
        return {name: array[:, :, : self.reach.get(name, 0)] for name, array in self.whole.items()}


class FixedBackend(ABC):
    description: str

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._signatures = {name: Signature(name, g) for name, g in manifest.graphs.items()}

    @abstractmethod
    def run_size(self, graph: str, size: str, inputs: Tensors, state: Row) -> Tensors:
        """Run one size of a graph, on inputs that fit it exactly and one row of its state."""

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        info = self.manifest.graphs[graph]
        return row_by_row(info, inputs, lambda _, row: self.run_padded(graph, row, Row()))

    def new_state(self, rows: int) -> "FixedState":
        return FixedState(self, rows)

    def op_times(self) -> list[OpTime]:
        return []

    def run_padded(self, graph: str, inputs: Tensors, state: Row) -> Tensors:
        info, signature = self.manifest.graphs[graph], self._signatures[graph]
        lengths = signature.lengths(inputs)
        for name, size in info.sizes.items():
            if all(length <= size.get(axis, 1) for axis, length in lengths.items()):
                padded = {key: _padded(x, info.inputs[key], size) for key, x in inputs.items()}
                outputs = self.run_size(graph, name, padded, state)
                return outputs | {n: _cut(outputs[n], x, lengths) for n, x in info.outputs.items()}
        raise signature.error(f"none of its sizes holds {lengths}")


class FixedState(HostState):
    def __init__(self, backend: FixedBackend, rows: int) -> None:
        super().__init__(backend.manifest.state, backend.manifest.graphs, rows)
        self._backend = backend
        self._reach: dict[str, int] = dict.fromkeys(self.arrays, 0)

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        info = self._backend.manifest.graphs[graph]
        return row_by_row(info, inputs, lambda index, row: self._run_row(graph, row, rows[index]))

    def _run_row(self, graph: str, inputs: Tensors, row: int) -> Tensors:
        info = self._backend.manifest.graphs[graph]
        state = Row({name: self.arrays[name][row : row + 1] for name in info.uses}, self._reach)
        if STEP_AXIS not in info.axes:
            outputs = self._backend.run_padded(graph, inputs, state)
            for name in info.fills:
                self.fill(name, range(row, row + 1), new := outputs.pop(new_name(name)))
                self._reach[name] = max(self._reach[name], new.shape[2])
            return outputs
        return self._run_steps(graph, inputs, state)

    def _run_steps(self, graph: str, inputs: Tensors, state: Row) -> Tensors:
        """In as many runs as the largest size needs to take all the tokens, and give all the
        logits that are wanted."""
        info = self._backend.manifest.graphs[graph]
        largest, positions = [*info.sizes.values()][-1], inputs["positions"][0]
        wanted, order = np.unique(inputs["wanted"], return_inverse=True)
        parts: dict[str, list[Array]] = {name: [] for name in info.outputs}
        start = 0
        while start < len(positions):
            later = wanted[wanted >= start]
            stop = min(
                start + largest[STEP_AXIS], len(positions), *later[largest[WANTED_AXIS] :][:1]
            )
            own = later[later < stop] - start
            part = {
                n: _along(x, info.inputs[n], STEP_AXIS, slice(start, stop))
                for n, x in inputs.items()
            }
            part["wanted"] = own if len(own) else np.zeros(1, np.int64)
            outputs = self._backend.run_padded(graph, part, state)
            for name, array in state.whole.items():
                if (new := outputs.get(new_name(name))) is not None:
                    array[:, :, positions[start:stop]] = new[:, :, : stop - start]
                    self._reach[name] = max(self._reach[name], int(positions[stop - 1]) + 1)
            for name, found in parts.items():
                found.append(
                    _along(outputs[name], info.outputs[name], WANTED_AXIS, slice(len(own)))
                )
            start = stop
        joined = {}
        for name, output in info.outputs.items():
            axis = output.shape.index(WANTED_AXIS if WANTED_AXIS in output.shape else STEP_AXIS)
            joined[name] = _along(np.concatenate(parts[name], axis), output, WANTED_AXIS, order)
        return joined


def _along(array: Array, info: TensorInfo, axis: str, index: slice | Array) -> Array:
    return array[tuple(index if name == axis else slice(None) for name in info.shape)]


def _lengths(info: TensorInfo, shape: tuple[int, ...], lengths: Mapping[str, int]) -> list[int]:
    named = (axis_of(n) if isinstance(n, str) else ("", 0) for n in info.shape)
    return [
        times * lengths[axis] if axis in lengths else size
        for (axis, times), size in zip(named, shape, strict=True)
    ]


def _padded(array: Array, info: TensorInfo, size: Mapping[str, int]) -> Array:
    """In 32 bits, since these engines' accelerators have no more."""
    kind = np.int32 if array.dtype == np.int64 else array.dtype
    padded = np.full(_lengths(info, array.shape, size), info.padding, kind)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _cut(array: Array, info: TensorInfo, lengths: Mapping[str, int]) -> Array:
    return array[tuple(map(slice, _lengths(info, array.shape, lengths)))].astype(info.dtype)
