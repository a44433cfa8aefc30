"""What a listener tells its app, and the queue that carries it to a thread or to asyncio."""

import contextlib
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from voxrt.results import Update

_MAX_UNREAD_LEVELS = 100


@dataclass(frozen=True, slots=True)
class Ready:
    """The model has loaded. What was said meanwhile follows."""


@dataclass(frozen=True, slots=True)
class Level:
    """Ten times a second."""

    peak: float
    """0..1"""


@dataclass(frozen=True, slots=True)
class SpeechStart:
    """Somebody has begun to speak. It comes before their text."""

    time_s: float
    """When that was noticed, on the clock of the words."""


@dataclass(frozen=True, slots=True)
class SpeechEnd:
    """The speaker or the listener has paused. It comes after the text."""

    time_s: float


@dataclass(frozen=True, slots=True)
class Overload:
    """Recognition is not keeping up, though it has stopped making guesses."""

    lag_s: float
    dropped_s: float
    """Audio lost since the last such event."""


@dataclass(frozen=True, slots=True)
class DeviceLost:
    """The microphone has gone. All the text so far has come before this."""

    message: str


@dataclass(frozen=True, slots=True)
class DeviceBack:
    """The microphone that was lost is sending audio again."""


Event: TypeAlias = (
    Update | Ready | Level | SpeechStart | SpeechEnd | Overload | DeviceLost | DeviceBack
)


class Events:
    """From any thread to one reader. An exception is raised there, and None is the end."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
        self._wake: Callable[[], object] = lambda: None
        self.unseen_error: Exception | None = None
        """One that has been put, and that no reader has come to."""

    def put(self, item: Event | Exception | None) -> None:
        if isinstance(item, Exception):
            self.unseen_error = item
        if not isinstance(item, Level) or self._queue.qsize() < _MAX_UNREAD_LEVELS:
            self._queue.put(item)
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                self._wake()

    def __iter__(self) -> Iterator[Event]:
        while event := self._opened(self._queue.get()):
            yield event

    async def __aiter__(self) -> AsyncIterator[Event]:
        import asyncio

        arrived, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake = lambda: loop.call_soon_threadsafe(arrived.set)
        while True:
            arrived.clear()
            if self._queue.empty():
                await arrived.wait()
            elif event := self._opened(self._queue.get()):
                yield event
            else:
                return

    def _opened(self, item: Event | Exception | None) -> Event | None:
        if isinstance(item, Exception):
            self.unseen_error = None
            raise item
        if item is None:
            self._queue.put(None)  # for whoever reads next
        return item
