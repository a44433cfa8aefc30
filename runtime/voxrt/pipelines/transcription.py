"""One recording on its way from blocks of samples to segments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol, TypeAlias

import voxrt.cancelling as cancelling
from voxrt.arrays import Floats
from voxrt.audio.sources import Recording
from voxrt.errors import AudioError
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.stream import Stream
from voxrt.results import Segment, Transcript

Progress: TypeAlias = Callable[[float, float | None], object]
"""Takes the seconds done, and the whole length if it is known."""


class Transcriber(Protocol):
    @property
    def language(self) -> str | None: ...

    def __iter__(self) -> Iterator[tuple[list[Segment], float]]:
        """Segments in order, with the time reached."""


class SpeechPipeline(ABC):
    languages: list[str]
    sample_rate: int

    @abstractmethod
    def check(self, options: SpeechOptions) -> object:
        """Refuse options that the model cannot follow."""

    @abstractmethod
    def transcribers(
        self, recordings: Iterable[Iterable[Floats]], options: SpeechOptions
    ) -> Iterator[Transcriber]:
        """One for each recording, which is blocks of samples. It may read ahead."""

    @abstractmethod
    def stream(self, rate: int, options: SpeechOptions) -> Stream: ...


class Transcription:
    """Iterate once to get the segments as they are finished.

    If the audio is damaged, everything that could be read is yielded before the AudioError.
    """

    def __init__(
        self,
        recording: Recording,
        transcriber: Transcriber,
        progress: Progress | None,
        cancel: cancelling.Cancel | None,
    ) -> None:
        self._recording, self._transcriber = recording, transcriber
        self._progress, self._cancel = progress, cancel
        self.done_s = 0.0
        """How far into the audio the segments have come."""
        self.cancelled = False

    @property
    def expected_s(self) -> float | None:
        """The length of the audio, if its header tells."""
        return self._recording.expected_s

    @property
    def language(self) -> str | None:
        """Known once the first segment has come."""
        return self._transcriber.language

    @property
    def duration(self) -> float:
        """How much audio has been read."""
        return round(self._recording.read_s, 3)

    def __iter__(self) -> Iterator[Segment]:
        with self._recording.closing():
            for segments, done_s in cancelling.until(self._cancel, iter(self._transcriber)):
                self._reach(min(done_s, self._recording.read_s))
                yield from map(self._inside_audio, segments)
        self.cancelled = bool(self._cancel and self._cancel.is_set())
        if self.cancelled:
            return
        self._reach(self._recording.read_s)
        if self._recording.damage:
            raise self._recording.damage

    def result(self) -> Transcript:
        """Run to the end."""
        segments: list[Segment] = []
        try:
            for segment in self:
                segments.append(segment)
        except AudioError as error:
            error.transcript = Transcript(tuple(segments), self.language, self.duration)
            raise
        return Transcript(tuple(segments), self.language, self.duration, self.cancelled)

    def _reach(self, done_s: float) -> None:
        self.done_s = done_s
        if self._progress:
            self._progress(done_s, self.expected_s)

    def _inside_audio(self, segment: Segment) -> Segment:
        """The last window was padded to a whole frame."""
        end = self.duration
        if segment.end <= end:
            return segment
        words = tuple(
            replace(w, start=min(w.start, end), end=min(w.end, end)) for w in segment.words
        )
        return Segment(segment.text, min(segment.start, end), end, words)
