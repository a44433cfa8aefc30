"""Two hours of speech through one live stream, as fast as it will go, to show any drift."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.speech import SAMPLE_RATE, Recording
from voxrt import Model
from voxrt_apps.profiler.machine import peak_memory_mb

HEADER = ["minutes", "words", "word end to its times, p50 s", "CPU s per s", "peak MB"]
LENGTH_S = 7200
CHUNK_S = 0.5


def run(model: Model, spoken: list[Recording]) -> Iterator[list[str]]:
    """A row for each time through the same recordings."""
    lap = np.concatenate([recording.samples() for recording in spoken])
    size, fed = int(CHUNK_S * SAMPLE_RATE), 0
    with model.stream(language=spoken[0].language) as stream:
        while fed < LENGTH_S * SAMPLE_RATE:
            lags_s, started = [], time.process_time()
            for start in range(0, len(lap), size):
                chunk = lap[start : start + size]
                fed += len(chunk)
                for update in stream.feed(chunk):
                    lags_s += [fed / SAMPLE_RATE - word.end for word in update.words]
            yield [
                f"{fed / SAMPLE_RATE / 60:.0f}",
                str(len(lags_s)),
                f"{statistics.median(lags_s):.2f}",
                f"{(time.process_time() - started) / len(lap) * SAMPLE_RATE:.3f}",
                f"{peak_memory_mb():.0f}",
            ]
