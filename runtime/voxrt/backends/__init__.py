"""Backends run a bundle's graphs on NumPy arrays. They know no task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from voxrt.arrays import Ints, Tensors
from voxrt.errors import BackendError, one_line
from voxrt.manifest import StateKind

Choice = TypeVar("Choice")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    threads: int
    provider: str | None = None
    """The device or delegate, in the engine's own terms. None is the engine's default."""
    time_ops: bool = False
    """Collect the engine's per-operator times, which slows it down."""
    callers: int = 1
    """How many threads will run its graphs at once. They count among `threads`."""


@dataclass(frozen=True, slots=True)
class OpTime:
    graph: str
    op: str
    calls: int
    total_ms: float


class State(Protocol):
    """The caches of one stream: a batch of rows over the backend's shared weights."""

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        """Run a graph whose batch is these neighbouring rows."""

    def copy_row(self, source: int, target: int, slots: Mapping[StateKind, int]) -> None:
        """Copy the first `slots[kind]` slots of each kind of state named."""

    def move_slots(self, graph: str, row: int, sources: Ints, targets: Ints) -> None:
        """Copy slots within a row, in all the state that a graph uses."""


class Backend(Protocol):
    """Safe to share between threads, as long as each has its own State."""

    @property
    def description(self) -> str:
        """The engine, its version and its device."""

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        """Run a graph that has no state."""

    def new_state(self, rows: int) -> State: ...

    def op_times(self) -> list[OpTime]:
        """End the collection that `EngineOptions.time_ops` began, and return it."""


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Engines' exceptions share no base class. failure: what could not be done."""
    try:
        yield
    except (BackendError, MemoryError):
        raise
    except Exception as error:
        raise BackendError(f"{failure}: {one_line(error)}") from error


def choose_provider(engine: str, wanted: str | None, choices: Mapping[str, Choice]) -> Choice:
    """The first choice is the default."""
    name = next(iter(choices)) if wanted is None else wanted.lower()
    if name not in choices:
        raise BackendError(f"{engine} has no {wanted!r} provider here, only {', '.join(choices)}")
    return choices[name]
