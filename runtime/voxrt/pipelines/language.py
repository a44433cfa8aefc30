"""Which language is being spoken."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.errors import OptionError

_FULL_WEIGHT_S = 4.0  # a shorter stretch of speech counts for less, in proportion
_SURE = 0.9
_ENOUGH_S = 30.0
_FADED_NATS = 7.5  # still sure among a hundred languages

_CURRENT_CODES = {"jw": "jv", "iw": "he"}  # models still use these withdrawn ones


def iso_code(code: str) -> str:
    return _CURRENT_CODES.get(code, code)


def allowed_languages(
    every: Collection[str], names: Mapping[str, str], language: str | Sequence[str] | None
) -> list[str]:
    """The codes for a code, an English name, a tag such as pt-BR, a list of those, or None.

    every: the model's codes. names: the code for each name, in lower case.
    """
    if language is None or language == "auto":
        return list(every)
    known = {key: code for code in every for key in (iso_code(code), code)} | dict(names)
    codes = []
    for given in [language] if isinstance(language, str) else language:
        key = given.strip().lower()
        if (code := known.get(key) or known.get(key.replace("_", "-").split("-")[0])) is None:
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            hint = f"did you mean {close[0]!r}? It" if close else "it"
            raise OptionError(
                f"this model has no language {given!r}; {hint} has {', '.join(every)}"
            )
        codes.append(code)
    if not codes:
        raise OptionError("the list of languages is empty; give at least one, or None for any")
    return list(dict.fromkeys(codes))


class LanguageEvidence:
    """The model's opinions of several stretches of speech, pooled. Immutable."""

    def __init__(self, codes: list[str], scores: Floats | None = None, speech_s: float = 0) -> None:
        self.codes = codes
        self.speech_s = speech_s
        self._scores = np.zeros(len(codes), np.float32) if scores is None else scores

    def plus(self, logits: Floats, speech_s: float) -> "LanguageEvidence":
        """logits: one for each of `codes`."""
        weight = np.float32(min(speech_s / _FULL_WEIGHT_S, 1.0))
        scores = self._scores + weight * log_softmax(logits)
        return LanguageEvidence(self.codes, scores, self.speech_s + speech_s)

    def faded(self) -> "LanguageEvidence":
        """The same leaning, but weak enough for one clear utterance to overturn."""
        scores = np.maximum(self._scores - self._scores.max(), -_FADED_NATS)
        return LanguageEvidence(self.codes, scores, min(self.speech_s, _FULL_WEIGHT_S))

    @property
    def best(self) -> str:
        return self.codes[int(self._scores.argmax())]

    @property
    def settled(self) -> bool:
        """Whether more speech is unlikely to change `best`."""
        return math.exp(log_softmax(self._scores).max()) >= _SURE or self.speech_s >= _ENOUGH_S

    @property
    def result(self) -> str | None:
        return self.best if self.speech_s or len(self.codes) == 1 else None
