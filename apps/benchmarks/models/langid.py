"""Language identification beside faster-whisper's, on clips in many languages."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import voxrt
from benchmarks.models.jobs import THREADS, apart, elapsed_ms
from benchmarks.speech import Recording, recordings
from voxrt.arrays import Floats
from voxrt.bundle import Bundle

HEADER = ["engine", "ms a clip", "faster-whisper / this", "right %"]


def _timed(identify: Callable[[Floats], str], spoken: list[Recording]) -> tuple[float, float]:
    clips = [recording.samples() for recording in spoken]
    found = [identify(clips[0])]
    total_ms = elapsed_ms(lambda: found.extend(map(identify, clips)))
    right = np.equal(found[1:], [recording.language for recording in spoken])
    return total_ms / len(clips), 100 * float(right.mean())


def _faster_whisper(folder: Path, spoken: list[Recording]) -> tuple[float, float]:
    import faster_whisper

    model = faster_whisper.WhisperModel(
        str(folder), "cpu", compute_type="int8", cpu_threads=THREADS
    )
    return _timed(lambda samples: model.detect_language(samples)[0], spoken)


def _own(bundle: Path, spoken: list[Recording]) -> tuple[float, float]:
    model = voxrt.load(bundle, threads=THREADS)
    return _timed(lambda samples: model.identify_language(samples).language, spoken)


def run(converted: Path, bundles: Sequence[Path], speech: Path) -> Iterator[list[str]]:
    spoken = recordings(speech, "multi")
    theirs_ms, right = apart(_faster_whisper, converted, spoken)
    yield ["faster-whisper int8", f"{theirs_ms:.0f}", "", f"{right:.1f}"]
    for bundle in bundles:
        (ms, right), manifest = apart(_own, bundle, spoken), Bundle.open(bundle).manifest
        yield [
            f"{manifest.target} {manifest.precision}",
            f"{ms:.0f}",
            f"{theirs_ms / ms:.1f}",
            f"{right:.1f}",
        ]
