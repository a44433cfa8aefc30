"""The search for one sequence of tokens: greedy, sampled or by beam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.decoding.cursor import Memory
from voxrt.errors import BackendError

Ending: TypeAlias = Literal["end", "cap", "guard"]
"""The model's end token, the limit on length, or the caller's guard."""


@dataclass(frozen=True, slots=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()
    """With the end token, if the model chose it."""
    logprobs: tuple[float, ...] = ()
    attention: tuple[Floats, ...] = ()
    """[A, T] for each token, from the step that predicted it."""
    ending: Ending | None = None

    @property
    def mean_logprob(self) -> float:
        return sum(self.logprobs) / max(len(self.logprobs), 1)


@dataclass(kw_only=True, eq=False)
class Search:
    """One job for the decode loop, which calls `advance` until `open` is empty."""

    memory: Memory
    prompt: Sequence[int]
    end: int
    max_tokens: int
    rules: Callable[[Floats, Sequence[int]], None]
    """Given the tokens so far, sets the logits of forbidden ones to -inf."""
    guard: Callable[[Hypothesis], bool] = lambda _: False
    """True stops a hypothesis."""
    beam_size: int = 1
    temperature: float = 0.0
    seed: int = 0
    draft: Sequence[int] = ()
    """A guess at the tokens, checked in one step. It changes the speed, never the result."""
    probe: int | None = None
    """A position in the prompt whose logits the caller wants."""

    probed: Floats = field(init=False)
    prompt_attention: Floats = field(init=False)
    """[A, len(prompt), T]"""
    open: list[Hypothesis] = field(init=False, default_factory=lambda: [Hypothesis()])
    _closed: list[Hypothesis] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed) if self.temperature else None

    @property
    def best(self) -> Hypothesis:
        return max(self._closed, key=lambda h: (h.ending == "end", h.mean_logprob))

    def advance(self, logits: Sequence[Floats], attention: Sequence[Floats]) -> list[int]:
        """Extend the open hypotheses, given [V] logits and [A, T] attention for each.

        Returns, for each one now open, the index of the one it grew from.
        """
        candidates = []
        for parent, hypothesis in enumerate(self.open):
            self.rules(logits[parent], hypothesis.tokens)
            logprobs = log_softmax(logits[parent])
            if np.isnan(logprobs[0]):
                raise BackendError("the model's scores are not numbers; export it again, in fp32")
            so_far = sum(hypothesis.logprobs)
            for token in self._choose(logprobs):
                logprob = float(logprobs[token])
                candidates.append((so_far + logprob, parent, token, logprob))
        candidates.sort(key=lambda candidate: -candidate[0])

        grown: list[Hypothesis] = []
        parents: list[int] = []
        for _, parent, token, logprob in candidates:
            child = self._extend(self.open[parent], token, logprob, attention[parent])
            if child.ending:
                self._closed.append(child)
            else:
                grown.append(child)
                parents.append(parent)
            if len(self._closed) >= self.beam_size:
                grown, parents = [], []
                break
            if len(grown) == self.beam_size:
                break
        self.open = grown
        return parents

    def _choose(self, logprobs: Floats) -> list[int]:
        if self._random is not None:
            shares = np.cumsum(np.exp((logprobs - logprobs.max()) / self.temperature), dtype=float)
            return [int(np.searchsorted(shares, self._random.random() * shares[-1], "right"))]
        if self.beam_size == 1:
            return [int(logprobs.argmax())]
        # One spare, since a token that ends its hypothesis leaves room in the beam.
        top = np.argpartition(logprobs, -self.beam_size - 1)[-self.beam_size - 1 :]
        return [int(token) for token in top if logprobs[token] > -np.inf]

    def _extend(
        self, parent: Hypothesis, token: int, logprob: float, attention: Floats
    ) -> Hypothesis:
        parts = (
            (*parent.tokens, token),
            (*parent.logprobs, logprob),
            (*parent.attention, attention[:, : len(self.memory.bias)].copy()),
        )
        child = Hypothesis(*parts)
        if token == self.end:
            return Hypothesis(*parts, "end")
        if self.guard(child):
            return Hypothesis(*parts, "guard")
        return Hypothesis(*parts, "cap") if len(child.tokens) >= self.max_tokens else child
