"""Writes transcripts as text, JSON and subtitles, a segment at a time."""

import html
import json
import re
import textwrap
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from voxrt.errors import OptionError
from voxrt.results import Segment, Transcript, Word, join_text
from voxrt.text.words import SEGMENT_CHARACTERS, ends_sentence

_MAX_LINE_CHARACTERS = 400  # a model that gives no punctuation still gets line breaks
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_JOINER = "\u2060"  # invisible


def printable(text: str) -> str:
    """Without the characters that would steer a terminal, or start a new line."""
    return _CONTROLS.sub(lambda found: " " if found[0].isspace() else "\ufffd", text)


def to_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class Writer:
    """Writes one recording. `write` only ever gets whole lines.

    name: the recording's, for formats that have a place for it.
    """

    extension: str

    def __init__(self, write: Callable[[str], object], name: str | None = None) -> None:
        self._write = write
        self._name = name

    def add(self, segment: Segment, language: str | None) -> None:
        raise NotImplementedError

    def end(self, language: str | None, duration: float) -> None:
        """Write whatever was held back."""


class TextWriter(Writer):
    """A sentence to a line; with word times, a word to a line."""

    extension = ".txt"
    _held = ""

    def add(self, segment: Segment, language: str | None) -> None:
        for word in segment.words:
            self._line(f"{word.start:.2f}\t{word.end:.2f}\t{word.confidence:.2f}\t{_plain(word)}")
        if not segment.words:
            self._held += segment.text
            if (
                ends_sentence(self._held.rpartition(" ")[2])
                or len(self._held) > _MAX_LINE_CHARACTERS
            ):
                self.end(language, segment.end)

    def end(self, language: str | None, duration: float) -> None:
        if self._held:
            self._line(printable(self._held).strip())
        self._held = ""

    def _line(self, text: str) -> None:
        self._write(f"{printable(self._name)}: {text}\n" if self._name else f"{text}\n")


class JsonLinesWriter(Writer):
    extension = ".jsonl"

    def add(self, segment: Segment, language: str | None) -> None:
        self._write(to_json({"file": self._name, "language": language, **_fields(segment)}) + "\n")


class JsonWriter(Writer):
    extension = ".json"

    def __init__(self, write: Callable[[str], object], name: str | None = None) -> None:
        super().__init__(write, name)
        self._segments: list[Segment] = []

    def add(self, segment: Segment, language: str | None) -> None:
        self._segments.append(segment)

    def end(self, language: str | None, duration: float) -> None:
        record = {
            "file": self._name,
            "language": language,
            "duration": duration,
            "text": join_text(self._segments).strip(),
            "segments": [_fields(segment) for segment in self._segments],
        }
        self._write(to_json(record) + "\n")


class SrtWriter(Writer):
    """With word times, a cue for each word."""

    extension = ".srt"
    _cues = 0

    def add(self, segment: Segment, language: str | None) -> None:
        for cue in segment.words or (segment,):
            self._cues += 1
            # SRT has no escapes. A joiner keeps players from seeing tags, styles or an arrow.
            text = re.sub(r"[<{\\]|--(?=>)", lambda found: found[0] + _JOINER, _two_lines(cue))
            self._write(f"{self._cues}\n{_cue_times(cue, ',')}\n{text}\n\n")


class VttWriter(Writer):
    """With word times, a time tag before each word."""

    extension = ".vtt"

    def __init__(self, write: Callable[[str], object], name: str | None = None) -> None:
        super().__init__(write, name)
        write("WEBVTT\n\n")

    def add(self, segment: Segment, language: str | None) -> None:
        text = "" if segment.words else html.escape(_two_lines(segment), quote=False)
        tagged_s = segment.start
        for word in segment.words:
            if tagged_s < word.start < segment.end:  # tags must rise, strictly inside the cue
                tagged_s = word.start
                text += f"<{_clock(word.start, '.')}>"
            text += html.escape(printable(word.text), quote=False)
        self._write(f"{_cue_times(segment, '.')}\n{text.strip()}\n\n")


WRITERS: dict[str, type[Writer]] = {
    "text": TextWriter,
    "json": JsonWriter,
    "jsonl": JsonLinesWriter,
    "srt": SrtWriter,
    "vtt": VttWriter,
}


def format_transcript(transcript: Transcript, format: str) -> str:
    """The transcript as "text", "json", "jsonl", "srt" or "vtt"."""
    if format not in WRITERS:
        raise OptionError(f"unknown format {format!r}; choose from {', '.join(WRITERS)}")
    parts: list[str] = []
    writer = WRITERS[format](parts.append)
    for segment in transcript.segments:
        writer.add(segment, transcript.language)
    writer.end(transcript.language, transcript.duration)
    return "".join(parts)


def _fields(segment: Segment) -> dict[str, Any]:
    fields: dict[str, Any] = {"start": segment.start, "end": segment.end, "text": segment.text}
    if segment.words:
        fields["words"] = [asdict(word) for word in segment.words]
    return fields


def _plain(piece: Word | Segment) -> str:
    return printable(piece.text).strip()


def _two_lines(cue: Word | Segment) -> str:
    """As even as the words allow, if one line would be too long."""
    text = _plain(cue)
    width = len(text) if len(text) <= SEGMENT_CHARACTERS // 2 else len(text) // 2
    while len(lines := textwrap.wrap(text, max(width, 1), break_long_words=False)) > 2:
        width += 1
    return "\n".join(lines)


def _cue_times(cue: Word | Segment, point: str) -> str:
    return f"{_clock(cue.start, point)} --> {_clock(max(cue.end, cue.start + 0.001), point)}"


def _clock(seconds: float, point: str) -> str:
    whole, ms = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"
