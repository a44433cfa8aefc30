"""What transcription returns. Times are seconds from the start of the audio."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    """The word with its punctuation, and its leading space if it has one."""
    start: float
    end: float
    confidence: float
    """The geometric mean of its tokens' probabilities, 0..1."""


@dataclass(frozen=True, slots=True)
class Segment:
    """A sentence, or a part of one that is short enough for a subtitle."""

    text: str
    """With its leading space, so that segments join into the transcript."""
    start: float
    end: float
    words: tuple[Word, ...] = ()
    """Empty unless word times were asked for."""


@dataclass(frozen=True, slots=True)
class Transcript:
    segments: tuple[Segment, ...]
    language: str | None
    """The code given or detected; None if it was not given and nobody spoke."""
    duration: float

    @property
    def text(self) -> str:
        return join_text(self.segments).strip()


@dataclass(frozen=True, slots=True)
class Update:
    """A change to the text of a live stream."""

    committed: str
    """New text that will never be revised. The pieces joined are the transcript."""
    tentative: str
    """The guess at what follows. It replaces the previous guess."""
    words: tuple[Word, ...] = ()
    """Committed words with their times. Each comes once its punctuation is settled too, which
    can be an update later than its letters."""
    final: bool = False
    """Whether the speaker has paused, so that everything said so far is committed."""


def join_text(pieces: Iterable[Word | Segment]) -> str:
    return "".join(piece.text for piece in pieces)
