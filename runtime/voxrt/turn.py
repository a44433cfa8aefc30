"""One stretch of listening, from a start or a resume to a pause, and its way through a stream."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from voxrt._native import RingBuffer
from voxrt.audio.microphone import Capture
from voxrt.events import Event, Overload, SpeechEnd, SpeechStart
from voxrt.pipelines.stream import Stream
from voxrt.results import Update

BUFFER_S = 30.0  # audio waits here while the model loads or lags; past it, audio is lost
OVERLOAD_S = 5.0  # a lag worth reporting
BUSY_SHARE = 0.42  # of the time, at most, goes on guesses: the rest is left to the app
POLL_S = 0.032
_IDLE_POLL_S = 0.16  # while nobody speaks; still sooner than a first guess is due


class Turn:
    def __init__(self, capture: Capture, start_s: float, give: Callable[[Event], None]) -> None:
        self._rate, self._channels = capture.sample_rate, capture.channels
        self.ring = RingBuffer(int(BUFFER_S * self._rate * self._channels))
        self.stop_at = math.inf
        """On the monotonic clock."""
        self._start_s = self._heard_s = start_s
        self._give, self._speaking = give, False

    def transcribe(self, stream: Stream, goes_on: Callable[[float], bool]) -> None:
        """goes_on: asked before each poll, with the time until the next."""
        rest_until, last_lag_s = 0.0, BUFFER_S
        while goes_on(poll_s := POLL_S if stream.speaking else _IDLE_POLL_S):
            started, lag_s = time.monotonic(), len(self.ring) / self._rate / self._channels
            if lag_s > OVERLOAD_S and lag_s >= last_lag_s:
                self._give(Overload(lag_s, 0.0))
            last_lag_s = lag_s
            self._drain(stream, guess=started >= rest_until and lag_s <= OVERLOAD_S)
            busy_s = time.monotonic() - started
            rest_until = min(max(rest_until, started) + busy_s / BUSY_SHARE, started + OVERLOAD_S)
            time.sleep(max(poll_s - busy_s, 0))
        self._drain(stream, guess=False)
        self._report(stream.finish(), speaking=False)

    def _drain(self, stream: Stream, *, guess: bool) -> None:
        samples = self.ring.read(len(self.ring)).reshape(-1, self._channels)
        dropped = self.ring.take_dropped() // self._channels
        self._heard_s += (len(samples) + dropped) / self._rate
        if dropped:
            self._give(Overload(len(samples) / self._rate, dropped / self._rate))
        updates = stream.feed(samples, guess=guess)
        if dropped:  # silence in its place keeps later times true
            updates += stream.feed(np.broadcast_to(np.float32(0), dropped), guess=False)
        self._report(updates, speaking=stream.speaking)

    def _report(self, updates: list[Update], *, speaking: bool) -> None:
        for update in updates:
            self._note(self._speaking or bool(update.committed or update.tentative))
            words = tuple(
                replace(
                    w, start=round(w.start + self._start_s, 3), end=round(w.end + self._start_s, 3)
                )
                for w in update.words
            )
            self._give(replace(update, words=words))
            self._note(self._speaking and not update.final)
        self._note(speaking)

    def _note(self, speaking: bool) -> None:
        if speaking != self._speaking:
            self._speaking = speaking
            self._give((SpeechStart if speaking else SpeechEnd)(round(self._heard_s, 3)))
