"""Listens to a microphone on a worker thread, and gives events."""

import contextvars
import math
import os
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeAlias, Unpack

import numpy as np

from voxrt.arrays import Floats
from voxrt.audio.microphone import Capture, Microphone
from voxrt.catalog import DEFAULT_MODEL
from voxrt.errors import MicrophoneError, OptionError
from voxrt.events import DeviceBack, DeviceLost, Event, Events, Level, Ready
from voxrt.loading import load
from voxrt.model import Model
from voxrt.pipelines.options import StreamArguments
from voxrt.pipelines.stream import Stream
from voxrt.turn import POLL_S, Turn

LOST_AFTER_S = 3.0  # a device that is silent still delivers blocks; one that is gone does not
RETRY_S = 1.0
_LEVEL_EVERY_S = 0.1
_TAIL_S = 0.15  # after `stop` or `pause`, the sound system still holds this much
_RELEASE_S = 2.0  # closing a device never returns if its sound server has hung

ModelSource: TypeAlias = Model | str | os.PathLike[str] | Callable[[], Model]


class Listener:
    """Take its events by `for`, by `async for` or by callback. They end after `stop`.

    model: a loaded model, its name or folder, or a function that loads one. Recording starts
        first, so nothing said during the load is missed.
    device: an index from `voxrt.devices()`, or part of a name. None is the system's default.
    on_event: called with each event, on a thread of the listener's.
    on_error: called there if the listener fails. Without it, `close` raises the error.
    paused: start with the microphone open but ignored, for push-to-talk.
    reconnect: after a DeviceLost, wait for the microphone to come back. False ends the events.
    options: as for `Model.stream`.
    """

    def __init__(
        self,
        model: ModelSource = DEFAULT_MODEL,
        *,
        device: int | str | Capture | None = None,
        on_event: Callable[[Event], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
        paused: bool = False,
        reconnect: bool = True,
        **options: Unpack[StreamArguments],
    ) -> None:
        self._model, self._options, self._reconnect = model, options, reconnect
        self._capture = Microphone(device) if isinstance(device, int | str | None) else device
        self._on_event, self._on_error, self._paused = on_event, on_error, paused
        self._events, self._ended = Events(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._turns: deque[Turn] = deque()  # the first is being transcribed, and the last recorded
        self._recording: Turn | None = None
        self._changing = threading.Lock()
        self._stream: Stream | None = None
        self._stop_at = 0.0

    @property
    def device_name(self) -> str:
        return self._capture.name

    @property
    def language(self) -> str | None:
        return self._stream.language if self._stream else None

    @property
    def paused(self) -> bool:
        return self._paused

    def start(self) -> None:
        """Open the microphone. A listener that has ended can be started again."""
        if self._threads and not self._ended.is_set():
            raise OptionError("this listener is already running")
        self._join()
        self._events, self._ended, self._threads = Events(), threading.Event(), []
        self._started = self._level_at = time.monotonic()
        self._stop_at, self._peak, self._starved_s = math.inf, 0.0, 0.0
        self._turns, self._recording = deque(), None
        self._begin_turn(0.0)
        self._capture.start(self._receive)
        for job in (self._work, self._call_back) if self._on_event else (self._work,):
            # The context carries the timing hook to the worker.
            run = contextvars.copy_context().run
            self._threads.append(
                threading.Thread(target=run, args=[job], name="voxrt", daemon=True)
            )
            self._threads[-1].start()

    def pause(self) -> None:
        """Finish the words so far, and discard all audio until `resume`. Returns at once."""
        with self._changing:
            self._paused = True
            if turn := self._recording:
                turn.stop_at = min(turn.stop_at, time.monotonic() + _TAIL_S)

    def resume(self) -> None:
        self._paused = False
        if time.monotonic() < self._stop_at:
            self._begin_turn(time.monotonic() - self._started)

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Push-to-talk: listen for the length of the block."""
        self.resume()
        try:
            yield
        finally:
            self.pause()

    def stop(self) -> None:
        """Stop recording, and return at once. The last words still come as events.

        Safe to call from any thread, or from a signal handler.
        """
        self._stop_at = min(self._stop_at, time.monotonic() + _TAIL_S)

    def close(self) -> None:
        """Stop, and wait until the microphone is released and the last events are ready."""
        self.stop()
        if self._threads:
            self._ended.wait()
            self._join()
        error, self._events.unseen_error = self._events.unseen_error, None
        if error:
            raise error

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        import asyncio

        await asyncio.to_thread(self.start)
        return self

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)

    def __iter__(self) -> Iterator[Event]:
        yield from self._unclaimed_events()
        self._join()

    def __aiter__(self) -> AsyncIterator[Event]:
        return aiter(self._unclaimed_events())

    def _unclaimed_events(self) -> Events:
        if self._on_event:
            raise OptionError(
                "this listener gives its events to on_event; leave that out to iterate"
            )
        if not self._threads:
            raise OptionError("this listener has not started; use it in a `with` block")
        return self._events

    def _join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_RELEASE_S if thread is self._threads[0] else None)

    def _call_back(self) -> None:
        assert self._on_event
        try:
            for event in self._events:
                self._on_event(event)
        except Exception as error:
            self.stop()
            if self._on_error:
                self._on_error(error)
            else:
                self._events.unseen_error = error

    def _begin_turn(self, start_s: float) -> None:
        with self._changing:
            if self._paused:
                return
            if self._recording and self._recording.stop_at > time.monotonic():
                self._recording.stop_at = math.inf
            else:
                self._recording = Turn(self._capture, start_s, self._events.put)
                self._turns.append(self._recording)

    def _receive(self, samples: Floats) -> None:
        """On the audio thread, which must never wait."""
        now, turn, self._starved_s = time.monotonic(), self._recording, 0.0
        if turn and now <= min(turn.stop_at, self._stop_at):
            turn.ring.write(samples)
            self._peak = max(self._peak, float(np.abs(samples).max(initial=0)))
        if now - self._level_at >= _LEVEL_EVERY_S and now <= self._stop_at:
            self._events.put(Level(min(self._peak, 1.0)))
            self._level_at, self._peak = now, 0.0

    def _work(self) -> None:
        ended, events = self._ended, self._events
        try:
            self._listen(self._loaded())
        except Exception as error:
            events.put(error)
        finally:
            self._stop_at, self._recording = 0.0, None
            self._turns.clear()
            events.put(None)
            ended.set()
            self._capture.close()

    def _loaded(self) -> Model:
        if isinstance(self._model, str | os.PathLike):
            self._model = load(self._model)
        elif not isinstance(self._model, Model):
            self._model = self._model()
        return self._model

    def _listen(self, model: Model) -> None:
        rate = self._capture.sample_rate
        model.stream(sample_rate=rate, **self._options)  # refuses a bad option before any turn
        self._events.put(Ready())
        while self._turns or time.monotonic() < self._stop_at:
            if self._turns:
                with model.stream(sample_rate=rate, **self._options) as self._stream:
                    self._turns[0].transcribe(self._stream, self._turn_goes_on)
                self._turns.popleft()
            elif self._starved_s <= LOST_AFTER_S:
                self._starved_s += POLL_S
                time.sleep(POLL_S)
            else:
                lost = f"{self._capture.name} stopped sending audio; reconnect it"
                self._events.put(DeviceLost(lost if self._reconnect else f"{lost} and start again"))
                if not self._reconnect:
                    return
                self._recover()

    def _turn_goes_on(self, poll_s: float) -> bool:
        # Polls are counted, not the clock, so that a suspended process blames no device.
        self._starved_s += poll_s
        with self._changing:
            turn = self._turns[0]
            if (
                time.monotonic() >= min(turn.stop_at, self._stop_at)
                or self._starved_s > LOST_AFTER_S
            ):
                turn.stop_at = 0.0
            return turn.stop_at > 0

    def _recover(self) -> None:
        """Until audio comes again, or the listener stops. Each try has a thread of its own, since
        a sound server that has hung never answers."""

        def reopen() -> None:
            self._capture.close()
            with suppress(MicrophoneError):
                if time.monotonic() < self._stop_at:
                    self._capture.start(self._receive)

        attempt, tried_at = threading.Thread(), -math.inf
        while self._starved_s > LOST_AFTER_S and (now := time.monotonic()) < self._stop_at:
            if attempt.is_alive():
                tried_at = now
            elif now - tried_at >= RETRY_S:
                (attempt := threading.Thread(target=reopen, name="voxrt", daemon=True)).start()
                tried_at = now
            time.sleep(POLL_S)
        if attempt.is_alive():
            attempt.join(_RELEASE_S)
        if time.monotonic() < self._stop_at:
            with self._changing:  # a turn that began meanwhile has no audio, and too early a start
                self._turns, self._recording = deque(), None
            self._begin_turn(time.monotonic() - self._started)
            self._events.put(DeviceBack())
