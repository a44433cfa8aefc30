"""The cursor and the rules for a decoder that continues text, with no encoder to attend to."""

from collections.abc import Callable, Sequence

import numpy as np

from voxrt.arrays import Array, Floats, Ints, Tensors, log_softmax
from voxrt.backends import State
from voxrt.decoding.cursor import Cursor, Memory, Step
from voxrt.decoding.ring import rotation

NO_MEMORY = Memory(np.zeros((1, 0, 0), np.float32), np.zeros(0, np.float32), 0)


class TextCursor(Cursor):
    """One row. A long prompt is fed in several runs."""

    def __init__(self, state: State, capacity: int, longest_step: int, frequencies: Array) -> None:
        super().__init__(state, 1, capacity)
        self._longest_step, self._frequencies = longest_step, frequencies

    def start(self, row: int, memory: Memory) -> None:
        self.positions[row] = 0

    def step(
        self, first_row: int, tokens: Sequence[Sequence[int]], wanted: Sequence[int] = (0,)
    ) -> Step:
        (row,), logits = tokens, []
        for start in range(0, len(row), self._longest_step):
            part = row[start : start + self._longest_step]
            own = [index - start for index in wanted if start <= index < start + len(part)]
            logits.append(super().step(0, [part], own or [0]).logits[:, : len(own)])
        whole = logits[0] if len(logits) == 1 else np.concatenate(logits, axis=1)
        return Step(whole, np.zeros((1, 0, len(row), 0), np.float32))

    def _more_inputs(self, rows: range, positions: Ints) -> Tensors:
        return {"rotation": rotation(positions, self._frequencies)}


class UncachedCursor(TextCursor):
    """For a module with no cache, which reads all its tokens again at each step."""

    def __init__(self, logits_of: Callable[[Ints], Floats], capacity: int) -> None:
        """logits_of: from tokens [Q] to logits [Q, V]."""
        self.rows, self.capacity, self.positions = 1, capacity, np.zeros(1, np.int64)
        self._logits_of, self._tokens = logits_of, np.zeros(capacity, np.int64)

    def step(
        self, first_row: int, tokens: Sequence[Sequence[int]], wanted: Sequence[int] = (0,)
    ) -> Step:
        (row,), start = tokens, int(self.positions[0])
        self._tokens[start : start + len(row)] = row
        self.positions += len(row)
        logits = self._logits_of(self._tokens[: start + len(row)])[start + np.array(wanted)]
        return Step(logits[None], np.zeros((1, 0, len(row), 0), np.float32))


class TextRules:
    """Leaves only the likeliest tokens to sample from, and lets any of several end the text."""

    def __init__(
        self, ends: Sequence[int], temperature: float, top_k: int | None, top_p: float | None
    ) -> None:
        self._ends, self._temperature, self._top_k, self._top_p = (
            list(ends),
            temperature,
            top_k,
            top_p,
        )

    def __call__(self, logits: Floats, tokens: Sequence[int]) -> None:
        if len(self._ends) > 1:
            ending = logits[self._ends].max()
            logits[self._ends] = -np.inf
            logits[self._ends[0]] = ending
        if not self._temperature:
            return
        if self._top_k and self._top_k < len(logits):
            logits[logits < np.partition(logits, -self._top_k)[-self._top_k]] = -np.inf
        if self._top_p is not None and self._top_p < 1:
            ranked = np.sort(logits)[::-1]
            shares = np.cumsum(np.exp(log_softmax(ranked / np.float32(self._temperature))))
            last = min(int(np.searchsorted(shares, self._top_p)), len(ranked) - 1)
            logits[logits < ranked[last]] = -np.inf
