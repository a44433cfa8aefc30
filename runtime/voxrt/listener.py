"""Listens to a microphone on a worker thread, and gives events."""

import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Self, TypeAlias, Unpack

import numpy as np

from voxrt._native import RingBuffer
from voxrt.arrays import Floats
from voxrt.audio.microphone import Capture, Microphone
from voxrt.catalog import DEFAULT_MODEL
from voxrt.errors import OptionError
from voxrt.loading import load
from voxrt.pipelines.speech import SpeechModel, StreamArguments
from voxrt.pipelines.stream import Stream
from voxrt.results import Update

BUFFER_S = 30.0  # audio waits here while the model loads or lags; past it, audio is lost
OVERLOAD_S = 5.0  # a lag worth reporting
LOST_AFTER_S = 3.0  # a device that is silent still delivers blocks; one that is gone does not
BUSY_SHARE = 0.42  # of the time, at most, goes on guesses: the rest is left to the app
_POLL_S = 0.032
_IDLE_POLL_S = 0.16  # while nobody speaks; still sooner than a first guess is due
_LEVEL_EVERY_S = 0.1
_TAIL_S = 0.15  # after `stop`, the sound system still holds this much
_RELEASE_S = 2.0  # closing a device never returns if its sound server has hung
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
class Overload:
    """Recognition is not keeping up, though it has stopped making guesses."""

    lag_s: float
    dropped_s: float
    """Audio lost since the last such event."""


@dataclass(frozen=True, slots=True)
class DeviceLost:
    """The microphone has gone. This is the last event: all the text has come before it."""

    message: str


Event: TypeAlias = Update | Ready | Level | Overload | DeviceLost
ModelSource: TypeAlias = SpeechModel | str | os.PathLike[str] | Callable[[], SpeechModel]


class Listener:
    """Iterate for the events. They end after `stop`, or a DeviceLost.

    model: a loaded model, its name or folder, or a function that loads one. Recording starts
        first, so nothing said during the load is missed.
    device: an index from `voxrt.devices()`, or part of a name. None is the system's default.
    options: as for `SpeechModel.stream`.
    """

    def __init__(
        self,
        model: ModelSource = DEFAULT_MODEL,
        *,
        device: int | str | Capture | None = None,
        **options: Unpack[StreamArguments],
    ) -> None:
        self._model = model
        self._options = options
        self._capture = Microphone(device) if isinstance(device, int | str | None) else device
        self._values_per_s = self._capture.sample_rate * self._capture.channels
        self._events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._ended = threading.Event()
        self._stream: Stream | None = None

    @property
    def device_name(self) -> str:
        return self._capture.name

    @property
    def language(self) -> str | None:
        return self._stream.language if self._stream else None

    def start(self) -> None:
        """Open the microphone. A listener that has ended can be started again."""
        if self._worker and not self._ended.is_set():
            raise OptionError("this listener is already running")
        self._ring = RingBuffer(int(BUFFER_S * self._values_per_s))
        self._stop_at = float("inf")
        self._ended = threading.Event()
        self._level_at = time.monotonic()
        self._peak = 0.0
        self._events = queue.SimpleQueue()
        self._capture.start(self._receive)
        # The context carries the timing hook to the worker.
        run = contextvars.copy_context().run
        self._worker = threading.Thread(target=run, args=[self._work], name="voxrt", daemon=True)
        self._worker.start()

    def stop(self) -> None:
        """Stop recording, and return at once. The last words still come as events.

        Safe to call from any thread, or from a signal handler.
        """
        if self._worker:
            self._stop_at = min(self._stop_at, time.monotonic() + _TAIL_S)

    def close(self) -> None:
        """Stop, and wait until the microphone is released and the last events are ready."""
        self.stop()
        if self._worker:
            self._ended.wait()
            self._worker.join(_RELEASE_S)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def __iter__(self) -> Iterator[Event]:
        if self._worker is None:
            raise OptionError("this listener has not started; use it in a `with` block")
        while (event := self._events.get()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
        self._worker.join(_RELEASE_S)
        self._events.put(None)  # for whoever iterates next

    def _receive(self, samples: Floats) -> None:
        """On the audio thread, which must never wait."""
        now = time.monotonic()
        if now > self._stop_at:
            return
        self._ring.write(samples)
        self._peak = max(self._peak, float(np.abs(samples).max(initial=0)))
        if now - self._level_at >= _LEVEL_EVERY_S:
            if self._events.qsize() < _MAX_UNREAD_LEVELS:
                self._events.put(Level(min(self._peak, 1.0)))
            self._level_at, self._peak = now, 0.0

    def _work(self) -> None:
        try:
            if isinstance(self._model, str | os.PathLike):
                self._model = load(self._model)
            elif not isinstance(self._model, SpeechModel):
                self._model = self._model()
            rate = self._capture.sample_rate
            with self._model.stream(sample_rate=rate, **self._options) as self._stream:
                self._events.put(Ready())
                lost = self._listen(self._stream)
                self._stop_at = 0.0
                self._drain(self._stream, guess=False)
                self._give(self._stream.finish())
            if lost:
                cause = f"{self._capture.name} stopped sending audio"
                self._events.put(DeviceLost(f"{cause}; reconnect it and start again"))
        except Exception as error:
            self._events.put(error)
        finally:
            self._stop_at = 0.0
            self._events.put(None)
            self._ended.set()
            self._capture.close()

    def _listen(self, stream: Stream) -> bool:
        """Until stopped, or (True) until the device is lost."""
        rest_until, starved_s, last_lag_s = 0.0, 0.0, BUFFER_S
        while (started := time.monotonic()) < self._stop_at:
            lag_s = len(self._ring) / self._values_per_s
            poll_s = _POLL_S if stream.speaking else _IDLE_POLL_S
            # Polls are counted, not the clock, so that a suspended process blames no device.
            starved_s = 0.0 if lag_s else starved_s + poll_s
            if starved_s > LOST_AFTER_S:
                return True
            if lag_s > OVERLOAD_S and lag_s >= last_lag_s:
                self._events.put(Overload(lag_s, 0.0))
            last_lag_s = lag_s
            self._drain(stream, guess=started >= rest_until and lag_s <= OVERLOAD_S)
            busy_s = time.monotonic() - started
            rest_until = max(rest_until, started) + busy_s / BUSY_SHARE
            rest_until = min(rest_until, started + OVERLOAD_S)
            time.sleep(max(poll_s - busy_s, 0))
        return False

    def _drain(self, stream: Stream, *, guess: bool) -> None:
        samples = self._ring.read(len(self._ring)).reshape(-1, self._capture.channels)
        dropped = self._ring.take_dropped() // self._capture.channels
        if dropped:
            rate = self._capture.sample_rate
            self._events.put(Overload(len(samples) / rate, dropped / rate))
        self._give(stream.feed(samples, guess=guess))
        if dropped:  # silence in its place keeps later times true
            self._give(stream.feed(np.broadcast_to(np.float32(0), dropped), guess=False))

    def _give(self, updates: list[Update]) -> None:
        for update in updates:
            self._events.put(update)
