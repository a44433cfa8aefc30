"""Follows the words of a live transcript, to tell how late each one came."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import jiwer

from voxrt import Word
from voxrt.text.words import is_unspaced
from voxrt_apps.profiler.report import WordDelay


@dataclass(frozen=True, slots=True)
class Unit:
    """A word without case or punctuation; in a script with no spaces, one character."""

    letters: str
    start: int
    stop: int


def units(text: str) -> list[Unit]:
    found: list[Unit] = []
    joinable = False
    for index, character in enumerate(text):
        if character in "'’":
            continue
        if unicodedata.category(character)[0] not in "LMN":
            joinable = False
        elif joinable and not is_unspaced(character):
            found[-1] = Unit(found[-1].letters + character.casefold(), found[-1].start, index + 1)
        else:
            found.append(Unit(character.casefold(), index, index + 1))
            joinable = not is_unspaced(character)
    return found


def word_error_rate(reference: str, text: str) -> float:
    """In percent."""
    expected, found = (
        " ".join(unit.letters for unit in units(unicodedata.normalize("NFKC", each)))
        for each in (reference, text)
    )
    return round(100 * float(jiwer.wer(expected, found)), 2)


class WordClock:
    def __init__(self) -> None:
        self.text = ""
        self._first_seen: dict[tuple[int, str], float] = {}
        self._committed_at: list[float] = []  # for each character
        self._closed = 0  # how many units can no longer change
        self._open_from = 0  # and where the text after them starts

    def note(self, now_s: float, committed: str, tentative: str) -> None:
        self.text += committed
        self._committed_at += [now_s] * len(committed)
        tail = self.text[self._open_from :]
        for index, unit in enumerate(units(tail + tentative), self._closed):
            self._first_seen.setdefault((index, unit.letters), now_s)
        if done := units(tail):
            self._closed += len(done) - 1
            self._open_from += done[-1].start

    def delays(self, spoken: Sequence[Word]) -> list[WordDelay]:
        """For each spoken word that the transcript has right."""
        expected = [(unit.letters, word.end) for word in spoken for unit in units(word.text)]
        found = units(self.text)
        if not expected or not found:
            return []
        aligned = jiwer.process_words(
            " ".join(letters for letters, _ in expected), " ".join(unit.letters for unit in found)
        )
        delays = []
        for chunk in aligned.alignments[0]:
            for offset in (
                range(chunk.ref_end_idx - chunk.ref_start_idx) if chunk.type == "equal" else ()
            ):
                (letters, end_s), index = (
                    expected[chunk.ref_start_idx + offset],
                    chunk.hyp_start_idx + offset,
                )
                shown_s = self._first_seen[index, letters]
                committed_s = self._committed_at[found[index].stop - 1]
                delays.append(
                    WordDelay(
                        letters, end_s, round(shown_s - end_s, 3), round(committed_s - end_s, 3)
                    )
                )
        return delays
