"""Plays a recording into the listener at the pace of speech, and times what comes out."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

from voxrt import Listener, Model, Overload, Update, Word
from voxrt.arrays import Floats
from voxrt.audio.files import AudioSource
from voxrt.audio.samples import Converter
from voxrt.pipelines.options import StreamArguments
from voxrt_apps.profiler.report import Live, Stats
from voxrt_apps.profiler.words import WordClock

_BLOCK_S = 0.02
_TRAILING_SILENCE_S = 3.0
_SPEAKING_MARGIN_S = 1.2  # work this near to a word is done for that word


class Replay:
    """Stands in for a microphone. Silence follows the recording, then `on_end` is called."""

    name = "the replay"
    channels = 1

    def __init__(self, source: AudioSource, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.on_end: Callable[[], None] = lambda: None
        self._source = source
        self._closed = threading.Event()

    def start(self, deliver: Callable[[Floats], None]) -> None:
        self.started = time.perf_counter()
        threading.Thread(target=self._play, args=[deliver], daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _play(self, deliver: Callable[[Floats], None]) -> None:
        rate, size, sent = self.sample_rate, int(_BLOCK_S * self.sample_rate), 0
        silence = np.zeros(int(_TRAILING_SILENCE_S * rate), np.float32)
        converters: dict[int, Converter] = {}
        try:
            for block, own_rate in itertools.chain(self._source.blocks, [(silence, rate)]):
                samples = converters.setdefault(own_rate, Converter(own_rate, rate)).push(block)
                for start in range(0, len(samples), size):
                    piece = samples[start : start + size]
                    sent += len(piece)
                    if self._closed.wait(self.started + sent / rate - time.perf_counter()):
                        return
                    deliver(piece)
        finally:
            self.on_end()


def replay(
    model: Model,
    source: AudioSource,
    spoken: Sequence[Word],
    progress: Callable[[float], None] = lambda _: None,
    **options: Unpack[StreamArguments],
) -> tuple[Live, str]:
    """The delays and the text. spoken: the recording's words, whose ends the delays start from."""
    capture = Replay(source, model.sample_rate)
    listener = Listener(model, device=capture, **options)
    capture.on_end = listener.stop
    clock, finals_s, dropped_s = WordClock(), [], 0.0
    usage: list[tuple[float, float]] = []  # (time, CPU time), twice a second
    with listener:
        for event in listener:
            now_s = time.perf_counter() - capture.started
            if not usage or now_s - usage[-1][0] >= 0.5:
                usage.append((now_s, time.process_time()))
                progress(now_s)
            if isinstance(event, Update):
                clock.note(now_s, event.committed, event.tentative)
                if event.final and event.words:
                    finals_s.append(now_s - event.words[-1].end)
            elif isinstance(event, Overload):
                dropped_s += event.dropped_s
    words = clock.delays(spoken)
    live = Live(
        Stats.of([word.shown_s for word in words]) if words else None,
        Stats.of([word.committed_s for word in words]) if words else None,
        Stats.of(finals_s) if finals_s else None,
        *_cores(np.array(usage), spoken),
        round(dropped_s, 3),
        words,
    )
    return live, clock.text.strip()


def _cores(usage: np.ndarray, spoken: Sequence[Word]) -> tuple[float | None, float | None]:
    """The cores in use during words, and well away from any."""
    starts, ends = np.sort([word.start for word in spoken]), np.sort([word.end for word in spoken])

    def near_a_word(margin_s: float) -> np.ndarray:
        begun = np.searchsorted(starts, usage[1:, 0] + margin_s)
        over = np.searchsorted(ends, usage[:-1, 0] - margin_s)
        return np.asarray(begun > over)

    def share(chosen: np.ndarray) -> float | None:
        elapsed_s, cpu_s = np.diff(usage, axis=0)[chosen].sum(axis=0)
        return round(float(cpu_s / elapsed_s), 4) if elapsed_s else None

    return share(near_a_word(0)), share(~near_a_word(_SPEAKING_MARGIN_S))
