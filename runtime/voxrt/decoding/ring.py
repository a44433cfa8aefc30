"""The host's view of a cache that keeps only the latest positions, for streams of any length.

Graphs know nothing of rings. They write new keys right after those held, and attend under a bias.
Once the ring is full, that place is a spare stretch past its end, from which the host moves each
key over the oldest. Keys are stored already rotated, so their order makes no difference.
"""

import numpy as np

from voxrt.arrays import Array, Floats, Ints, Tensors
from voxrt.backends import State
from voxrt.decoding.cursor import MASKED
from voxrt.manifest import RingInfo


def rotation(positions: Ints, frequencies: Array) -> Floats:
    """[..., D] each position's cosines, then its sines. Worked out in double precision, since
    float32 would be a whole radian out within days."""
    angles = positions[..., None] * frequencies
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)


def window_inputs(info: RingInfo, held: Ints, new: Ints) -> Tensors:
    """For new positions that attend to the `held` ones and to each other."""
    age = new[:, None] - np.concatenate([held, new])
    bias = np.where((age >= 0) & (age < info.window), np.float32(0), np.float32(MASKED))
    frequencies = info.theta ** (-np.arange(0, info.head_size, 2) / info.head_size)
    return {"rotation": rotation(new[None], frequencies), "bias": bias[None, None]}


class Ring:
    def __init__(self, state: State, graph: str, info: RingInfo) -> None:
        self._state, self._graph, self._info = state, graph, info
        self._size = info.window - 1  # the earlier positions that a new one sees
        self.position = 0

    def run(self, count: int, inputs: Tensors) -> Tensors:
        """Run the graph on the next `count` positions. Nothing is kept until `keep`."""
        slots = np.arange(min(self.position, self._size))
        held = slots + (self.position - 1 - slots) // self._size * self._size
        new = np.arange(count)
        own = window_inputs(self._info, held, self.position + new)
        return self._state.run(
            self._graph, inputs | own | {"slots": len(slots) + new[None]}, range(1)
        )

    def keep(self, count: int) -> None:
        """Move on by the first `count` positions of the last run."""
        offset = min(self.position, self._size) - self.position
        stop = self.position + count
        spare = np.arange(max(self.position, self._size, stop - self._size), stop)
        if len(spare):
            self._state.move_slots(self._graph, 0, spare + offset, spare % self._size)
        self.position = stop
