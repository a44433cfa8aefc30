"""One recording on its way from blocks of samples to segments."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Protocol

from voxrt.arrays import Floats
from voxrt.audio.files import AudioSource
from voxrt.audio.samples import Converter
from voxrt.errors import AudioError
from voxrt.results import Segment, Transcript
from voxrt.timing import stage


class Transcriber(Protocol):
    @property
    def language(self) -> str | None: ...

    def __iter__(self) -> Iterator[tuple[list[Segment], float]]:
        """Segments in order, with the time reached."""


class Transcription:
    """Iterate once to get the segments as they are finished.

    If the audio is damaged, everything that could be read is yielded before the AudioError.
    """

    def __init__(
        self,
        source: AudioSource,
        rate: int,
        start: Callable[[Iterator[Floats]], Transcriber],
        name: str = "",
    ) -> None:
        """start: takes mono samples at `rate`."""
        self._source = source
        self._name = name
        self._rate = rate
        self._transcriber = start(self._samples())
        self._damage: AudioError | None = None
        self._read_s = 0.0
        self.expected_s = source.duration_s
        """The length of the audio, if its header tells."""
        self.done_s = 0.0
        """How far into the audio the segments have come."""

    @property
    def language(self) -> str | None:
        """Known once the first segment has come."""
        return self._transcriber.language

    @property
    def duration(self) -> float:
        """How much audio has been read."""
        return round(self._read_s, 3)

    def __iter__(self) -> Iterator[Segment]:
        with closing(self._source.blocks):
            for segments, done_s in self._transcriber:
                self.done_s = done_s
                yield from map(self._inside_audio, segments)
        self.done_s = self._read_s
        if self._damage:
            raise named(self._damage, self._name)

    def result(self) -> Transcript:
        """Run to the end."""
        segments: list[Segment] = []
        try:
            for segment in self:
                segments.append(segment)
        except AudioError as error:
            error.transcript = Transcript(tuple(segments), self.language, self.duration)
            raise
        return Transcript(tuple(segments), self.language, self.duration)

    def _samples(self) -> Iterator[Floats]:
        converter, current_rate = Converter(self._rate, self._rate), self._rate
        try:
            while True:
                with stage("read"):
                    if (item := next(self._source.blocks, None)) is None:
                        break
                block, rate = item
                if rate != current_rate:  # joined files can change rate midway
                    yield converter.finish()
                    converter, current_rate = Converter(rate, self._rate), rate
                samples = converter.push(block)
                self._read_s += len(block) / rate
                yield samples
        except AudioError as error:
            self._damage = error
        yield converter.finish()

    def _inside_audio(self, segment: Segment) -> Segment:
        """The last window was padded to a whole frame."""
        end = self.duration
        if segment.end <= end:
            return segment
        words = tuple(
            replace(w, start=min(w.start, end), end=min(w.end, end)) for w in segment.words
        )
        return Segment(segment.text, min(segment.start, end), end, words)


def named(error: AudioError, name: str) -> AudioError:
    """The same error, starting with the name of the file."""
    if name:
        error.args = (f"{name}: {error}",)
    return error
