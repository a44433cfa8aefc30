"""The one timing hook. Pipelines mark their stages; profilers listen.

With nobody listening, a stage costs one context-variable lookup.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """One run of a stage, on the clock of `time.perf_counter`."""

    stage: str
    start_s: float
    duration_s: float
    thread: int
    tokens: int = 0
    """How many tokens the stage fed to the decoder."""


_spans: ContextVar[list[Span] | None] = ContextVar("voxrt_spans", default=None)
_OFF = nullcontext()


def stage(name: str, *, tokens: int = 0) -> AbstractContextManager[None]:
    """Mark a block of work as one run of the stage `name`."""
    spans = _spans.get()
    return _OFF if spans is None else _timed(spans, name, tokens)


@contextmanager
def record() -> Iterator[list[Span]]:
    """Collect the stages that run in this block, and in threads that voxrt starts from it."""
    spans: list[Span] = []
    token = _spans.set(spans)
    try:
        yield spans
    finally:
        _spans.reset(token)


@contextmanager
def _timed(spans: list[Span], name: str, tokens: int) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        spans.append(Span(name, start, time.perf_counter() - start, threading.get_ident(), tokens))
