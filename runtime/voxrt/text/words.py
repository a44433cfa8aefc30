"""Groups tokens into words, and words into segments."""

import codecs
import unicodedata
from collections.abc import Sequence

from voxrt.results import Segment, Update, Word, join_text

SEGMENT_PAUSE_S = 1.0
# What fits a subtitle: two lines of 42 characters, for up to seven seconds.
SEGMENT_CHARACTERS, SEGMENT_S = 84, 7.0

_MAX_OPEN_WORDS = 200  # for a model that gives no punctuation
_SENTENCE_ENDS = tuple(".?!…。？！।؟")
_CLAUSE_ENDS = tuple(",;:，、；،")
_CLOSERS = "\"'”’»)]」』"
_TITLES = {"Mr.", "Mrs.", "Ms.", "Dr.", "St.", "Prof."}
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR", "KHMER", "TIBETAN")


def split_words(pieces: Sequence[bytes]) -> list[tuple[str, range]]:
    """Each word's text and the indices of its tokens. No character is split between words.

    In scripts written without spaces, a word is as little as a whole token allows.
    """
    words: list[tuple[str, range]] = []
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    text, first = "", 0
    for index, piece in enumerate(pieces):
        text += decoder.decode(piece)
        if decoder.getstate()[0] and index < len(pieces) - 1:
            continue  # in the middle of a character
        if text and words and not (starts_word(text) and words[-1][0].strip()):
            previous, tokens = words.pop()
            text, first = previous + text, tokens.start
        if text:
            words.append((text, range(first, index + 1)))
        text, first = "", index + 1
    return [word for word in words if word[0].strip()]


def starts_word(text: str) -> bool:
    return text[0].isspace() or (is_unspaced(text[0]) and unicodedata.category(text[0]) == "Lo")


def is_unspaced(character: str) -> bool:
    """Whether the character's script is written without spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def spaced(text: str) -> str:
    """Text that can follow other text: with a leading space, if its script uses them."""
    return text if not text or text[0].isspace() or is_unspaced(text[0]) else " " + text


def is_punctuation(piece: bytes) -> bool:
    return all(unicodedata.category(mark)[0] == "P" for mark in piece.decode(errors="replace"))


def is_spoken(text: str) -> bool:
    """Whether there is more to it than punctuation and symbols."""
    return any(character.isalnum() for character in text)


def ends_sentence(word: str) -> bool:
    text = word.strip().rstrip(_CLOSERS)
    is_initial = len(text) == 2 and text[0].isupper()
    return text.endswith(_SENTENCE_ENDS) and text not in _TITLES and not is_initial


def group_segments(words: Sequence[Word], *, keep_words: bool) -> list[Segment]:
    """One segment for each sentence; a long one is divided at its best breaks."""
    groups: list[Sequence[Word]] = []
    first = 0
    for index, word in enumerate(words, 1):
        is_last = index == len(words)
        if is_last or ends_sentence(word.text) or words[index].start - word.end >= SEGMENT_PAUSE_S:
            groups += _divide(words[first:index])
            first = index
    return [
        Segment(join_text(group), group[0].start, group[-1].end, tuple(group) if keep_words else ())
        for group in groups
    ]


class Sentences:
    """Gathers a stream's timed words, and gives them as segments once a sentence has ended."""

    def __init__(self, *, keep_words: bool) -> None:
        self._keep_words = keep_words
        self._words: list[Word] = []

    def add(self, update: Update) -> list[Segment]:
        words = self._words = [*self._words, *update.words]
        if words and (
            update.final or ends_sentence(words[-1].text) or len(words) >= _MAX_OPEN_WORDS
        ):
            self._words = []
            return group_segments(words, keep_words=self._keep_words)
        return []


def _divide(words: Sequence[Word]) -> list[Sequence[Word]]:
    fits = (
        len(join_text(words).strip()) <= SEGMENT_CHARACTERS
        and words[-1].end - words[0].start <= SEGMENT_S
    )
    if fits or len(words) == 1:
        return [words]

    def merit(cut: int) -> float:
        pause_s = words[cut].start - words[cut - 1].end
        off_centre = abs(cut / len(words) - 0.5)
        return pause_s + 0.5 * words[cut - 1].text.endswith(_CLAUSE_ENDS) - 4 * off_centre**2

    cut = max(range(1, len(words)), key=merit)
    return _divide(words[:cut]) + _divide(words[cut:])
