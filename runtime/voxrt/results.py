"""What models return. Times are seconds from the start of the audio."""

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
    cancelled: bool = False
    """Whether it was cancelled, so that there may be more speech than this."""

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


@dataclass(frozen=True, slots=True)
class LanguageGuess:
    language: str
    """Its ISO 639 code."""
    name: str
    """In English."""
    probability: float


@dataclass(frozen=True, slots=True)
class LanguageSpan:
    start: float
    end: float
    language: str
    name: str
    probability: float


@dataclass(frozen=True, slots=True)
class SpokenLanguage:
    candidates: tuple[LanguageGuess, ...]
    """The likeliest first. Empty if nobody spoke."""
    timeline: tuple[LanguageSpan, ...]
    """Empty unless it was asked for."""
    speech_s: float
    cancelled: bool = False

    @property
    def best(self) -> LanguageGuess:
        return self.candidates[0] if self.candidates else LanguageGuess("unknown", "Unknown", 0.0)

    @property
    def language(self) -> str:
        """The likeliest code, or "unknown"."""
        return self.best.language

    @property
    def name(self) -> str:
        return self.best.name

    @property
    def probability(self) -> float:
        return self.best.probability


@dataclass(frozen=True, slots=True)
class Label:
    label: str
    probability: float
    """Among the labels given."""
    similarity: float
    """The cosine of the image's and the caption's embeddings."""


def join_text(pieces: Iterable[Word | Segment]) -> str:
    return "".join(piece.text for piece in pieces)
