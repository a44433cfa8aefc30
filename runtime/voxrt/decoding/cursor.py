"""The host's view of a decoder's caches: it alone knows each row's position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxrt.arrays import Floats, Ints, Tensors
from voxrt.backends import State
from voxrt.errors import ContextFullError
from voxrt.timing import stage

MASKED = -1e4  # an attention bias that hides a frame, and is finite in half precision too
_NO_ATTENTION = np.zeros((1, 0, 0, 0), np.float32)


@dataclass(frozen=True, eq=False)
class Memory:
    """An encoder's output, for the decoder to attend to."""

    encoded: Floats
    """[1, T, W]"""
    bias: Floats
    """[T] the log of how many frames each one stands for."""
    audio_frames: int
    """The leading frames that hold audio. The rest are padding."""


@dataclass(frozen=True, slots=True)
class Step:
    logits: Floats
    """[B, Q', V] for the tokens asked for."""
    attention: Floats
    """[B, A, Q, T] of the alignment heads, for every token."""


class Cursor:
    def __init__(self, state: State, rows: int, capacity: int) -> None:
        self._state = state
        self.rows = rows
        self.capacity = capacity
        self.positions = np.zeros(rows, np.int64)
        self._memories: dict[int, Memory] = {}

    @property
    def rows_used(self) -> int:
        return len(self._memories)

    def start(self, row: int, memory: Memory) -> None:
        """Empty a row and have it attend to `memory`."""
        self.positions[row] = 0
        if self._memories.get(row) is not memory:
            with stage("cross_kv"):
                self._state.run("cross_kv", {"encoded": memory.encoded}, range(row, row + 1))
            self._memories[row] = memory

    def step(
        self, first_row: int, tokens: Sequence[Sequence[int]], wanted: Sequence[int] = (0,)
    ) -> Step:
        """Append `tokens` [B, Q] to neighbouring rows. Give logits for the `wanted` of the Q.

        Either B or Q must be 1.
        """
        ids = np.array(tokens, np.int64)
        rows = range(first_row, first_row + len(ids))
        positions = self.positions[first_row : rows.stop, None] + np.arange(ids.shape[1])
        if (needed := int(positions.max()) + 1) > self.capacity:
            raise ContextFullError(f"{needed} tokens do not fit a cache of {self.capacity}")
        inputs: Tensors = {
            "tokens": ids,
            "positions": positions,
            "wanted": np.array(wanted, np.int64),
            **self._more_inputs(rows, positions),
        }
        outputs = self._state.run("decoder", inputs, rows)
        self.positions[first_row : rows.stop] += ids.shape[1]
        return Step(outputs["logits"], outputs.get("attention", _NO_ATTENTION))

    def rewind(self, row: int, count: int) -> None:
        """Forget a row's last `count` tokens."""
        assert 0 <= count <= self.positions[row]
        self.positions[row] -= count

    def copy_row(self, source: int, target: int) -> None:
        memory = self._memories[source]
        frames = 0 if self._memories.get(target) is memory else len(memory.bias)
        tokens = int(self.positions[source])
        self._state.copy_row(source, target, {"cache": tokens, "memory": frames})
        self.positions[target] = tokens
        self._memories[target] = memory

    def _more_inputs(self, rows: range, positions: Ints) -> Tensors:
        n_tokens = positions.shape[1]
        biases = [self._memories[row].bias for row in rows]
        # Fused attention takes a memory no longer than the tokens for their own first prefill.
        lengths = np.array([max(len(bias), n_tokens + 1) for bias in biases], np.int64)
        padded = np.full((len(rows), lengths.max()), MASKED, np.float32)
        for line, bias in zip(padded, biases, strict=True):
            line[: len(bias)] = bias
        return {"memory_bias": padded, "memory_lengths": lengths}
