"""What a profile measured. This is also the schema of `--json`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np
from msgspec import Struct

from voxrt import VoxrtError
from voxrt.backends import OpTime
from voxrt.timing import Span

MAX_REPORT_BYTES = 256 * 2**20


class Stats(Struct, frozen=True):
    """In milliseconds."""

    count: int
    p50: float
    p90: float
    p95: float
    p99: float
    total: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        """Of at least one duration."""
        ms = np.array(seconds) * 1e3
        figures = [*np.percentile(ms, [50, 90, 95, 99]), ms.sum()]
        return cls(len(ms), *(round(float(figure), 4) for figure in figures))


class Machine(Struct, frozen=True):
    cpu: str
    cpus: int
    system: str
    versions: dict[str, str]


class Model(Struct, frozen=True):
    source: str
    target: str
    precision: str
    backend: str
    threads: int


class Startup(Struct, frozen=True):
    """In milliseconds. None where the caller had done that step already."""

    cold_start: float | None
    """A new process, from its launch to the text of the 5 s sample."""
    load: float | None
    warm_up: float
    """The first run, which the other figures leave out."""


class WordDelay(Struct, frozen=True):
    word: str
    end_s: float
    shown_s: float
    """From the word's end. Negative if it was guessed before it was finished."""
    committed_s: float


class Live(Struct, frozen=True):
    shown: Stats | None
    committed: Stats | None
    final: Stats | None
    """From the end of speech to the final text."""
    cores_speaking: float | None
    """CPU time over elapsed time: 1.0 is one core."""
    cores_silent: float | None
    dropped_s: float
    words: list[WordDelay]


class Report(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    input: str
    audio_s: float | None
    model: Model | None
    machine: Machine
    startup: Startup
    total: Stats
    """Whole runs."""
    runs_ms: list[float]
    stages: dict[str, Stats]
    real_time_factor: float | None
    """Time spent working over the length of the audio. Lower is faster."""
    tokens_per_s: float | None
    """Tokens through decoder steps, over the time in those steps."""
    peak_memory_mb: float | None
    """Of the whole process, since it started."""
    text: str | None = None
    wer: float | None = None
    """Percent, ignoring case and punctuation."""
    live: Live | None = None
    ops: list[OpTime] = []
    timeline: list[Span] = []
    """The last run's stages, timed from its start."""

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=1).decode() + "\n"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        file = Path(path)
        try:
            if file.stat().st_size > MAX_REPORT_BYTES:
                raise ValueError(f"over {MAX_REPORT_BYTES} bytes")
            return msgspec.json.decode(file.read_text("utf-8-sig"), type=cls)
        except (ValueError, RecursionError) as error:
            raise VoxrtError(
                f"{file} is not a run saved by `voxrt profile --json` ({error}); save it again"
            ) from error
