"""State kept in NumPy arrays, for engines that take their caches as inputs."""

import mmap
from collections.abc import Mapping

import numpy as np

from voxrt.arrays import Array, Ints, Tensors
from voxrt.manifest import GraphInfo, StateInfo, StateKind


class HostState:
    def __init__(
        self, layout: Mapping[str, StateInfo], graphs: Mapping[str, GraphInfo], rows: int
    ) -> None:
        self._layout, self._graphs = layout, graphs
        self.arrays = {name: _untouched_zeros(info, rows) for name, info in layout.items()}

    def rows_of(self, graph: str, rows: range) -> Tensors:
        """Views of the state that a graph uses, then of that which it fills."""
        info = self._graphs[graph]
        return {
            name: self.arrays[name][rows.start : rows.stop] for name in (*info.uses, *info.fills)
        }

    def fill(self, name: str, rows: range, values: Array) -> None:
        """Write `values` [B, H, T, D] from slot 0."""
        self.arrays[name][rows.start : rows.stop, :, : values.shape[2]] = values

    def copy_row(self, source: int, target: int, slots: Mapping[StateKind, int]) -> None:
        for name, array in self.arrays.items():
            if used := slots.get(self._layout[name].kind):
                array[target, :, :used] = array[source, :, :used]

    def move_slots(self, graph: str, row: int, sources: Ints, targets: Ints) -> None:
        for name in self._graphs[graph].uses:
            heads = self.arrays[name][row]
            heads[:, targets] = heads[:, sources]


def _untouched_zeros(info: StateInfo, rows: int) -> Array:
    # Most slots are never used. Unlike np.zeros, which asks for huge pages or clears reused
    # memory, a fresh mapping costs neither time nor memory until a slot is written.
    shape = (rows, info.heads, info.capacity, info.head_size)
    size = int(np.prod(shape)) * np.dtype(info.dtype).itemsize
    return np.ndarray(shape, info.dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
