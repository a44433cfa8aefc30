"""Turns a finished search into words on the audio's clock."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from voxrt.audio.windows import Window
from voxrt.decoding.alignment import token_starts
from voxrt.decoding.rules import repeated_tail
from voxrt.decoding.search import Hypothesis, Search
from voxrt.pipelines.options import Task
from voxrt.pipelines.recognizer import Recognizer
from voxrt.results import Word
from voxrt.text.words import is_punctuation, spaced, split_words
from voxrt.timing import stage

MAX_UNREAD_S = 2.0  # no token takes longer than this to say
_PAUSE_S = 0.1  # the shortest pause that is kept out of a word's time
_QUIET_DB = 20.0  # this far below a word's peak, it has not begun
_NOTHING = Hypothesis()


@dataclass(frozen=True, slots=True)
class Reading:
    """One attempt at the words of a window."""

    search: Search
    tokens: tuple[int, ...]
    """The prefix that the search continued, then what it chose. No end token and no loop."""
    logprobs: tuple[float, ...]
    words: list[Word]
    spans: list[range]
    """Each word's indices in `tokens`, without its closing punctuation."""
    unread_s: float
    """The most speech that any one token had to account for."""

    @property
    def ended(self) -> bool:
        """Whether the model finished by itself, and was not stopped."""
        return self.search.best.ending == "end"

    def skipped(self, task: Task) -> bool:
        """Whether there is speech that it has no words for."""
        # A translation follows its own word order, so its alignment proves nothing.
        return task == "transcribe" and self.unread_s > MAX_UNREAD_S

    @property
    def merit(self) -> tuple[bool, float]:
        return self.ended, self.search.best.mean_logprob - self.unread_s


def read(
    recognizer: Recognizer, search: Search, window: Window, prefix: Hypothesis = _NOTHING
) -> Reading:
    """prefix: the text that the search's prompt ended with."""
    with stage("detokenize"):
        best = search.best
        count = len(best.tokens) - (best.ending == "end")
        if best.ending != "end" and (loop := repeated_tail(best.tokens, times=3, length=3)):
            count -= loop[1] - loop[0]
        tokens = prefix.tokens + best.tokens[:count]
        logprobs = prefix.logprobs + best.logprobs[:count]
        text = [index for index, token in enumerate(tokens) if token in recognizer.text_tokens]
        if not text:
            return Reading(search, tokens, logprobs, [], [], window.speech_s)

        # A token's attention is that of the step before it, and the next token marks its end.
        forced = search.prompt_attention[:, len(search.prompt) - len(prefix.tokens) - 1 : -1]
        attention = [*forced.transpose(1, 0, 2), *best.attention]
        rows = [attention[index] for index in (*text, min(text[-1] + 1, len(attention) - 1))]
        frames = token_starts(np.stack(rows)[:, :, : search.memory.audio_frames])
        starts_s = np.minimum(frames * recognizer.frame_s, window.duration_s)

        pieces = [recognizer.vocabulary.piece(tokens[index]) for index in text]
        trim = _Trimmer(window)
        words: list[Word] = []
        spans: list[range] = []
        for word, part in split_words(pieces):
            first, stop = part.start, part.stop
            while stop - 1 > first and is_punctuation(pieces[stop - 1]):
                stop -= 1  # it takes up the pause, which is not part of the word
            times_s = trim(starts_s[first], starts_s[stop])
            start, end = (round(window.start_s + time_s, 3) for time_s in times_s)
            confidence = math.exp(fmean(logprobs[index] for index in text[first:stop]))
            words.append(Word(word if words else spaced(word), start, end, round(confidence, 4)))
            spans.append(range(text[first], text[stop - 1] + 1))

        spoken_s = np.append(0, np.cumsum(window.frames.speech)) * window.frame_s
        at_starts = spoken_s[np.round(starts_s / window.frame_s).astype(int)]
        unread_s = float(np.diff(at_starts, append=spoken_s[-1]).max())
        return Reading(search, tokens, logprobs, words, spans, unread_s)


class _Trimmer:
    """The alignment gives every frame to some word. This takes the pauses back out."""

    def __init__(self, window: Window) -> None:
        self._frame_s = window.frame_s
        self._runs_s = window.speech_runs(_PAUSE_S) * window.frame_s
        self._levels_db = window.levels_db()

    def __call__(self, start_s: float, end_s: float) -> tuple[float, float]:
        overlaps = np.clip(self._runs_s, start_s, end_s)
        lengths = overlaps[:, 1] - overlaps[:, 0]
        if lengths.max(initial=0) > 0:
            start_s, end_s = overlaps[lengths.argmax()]
        # Pauses too short for the voice detector still show in the level.
        first = round(start_s / self._frame_s)
        levels = self._levels_db[first : round(end_s / self._frame_s)]
        if len(levels) > 2:
            loud = np.flatnonzero(levels > levels.max() - _QUIET_DB)
            # One loud frame at the very start is the tail of the previous word.
            onset = loud[1] if len(loud) > 1 and loud[0] == 0 and loud[1] > 2 else loud[0]
            start_s = max(start_s, (first + onset - 1) * self._frame_s)
        return float(start_s), float(end_s)
