"""When a live guess is safe to commit.

A word is at risk while it is near the end of the audio, where the model may have heard only part
of it or of what explains it. The surer and steadier the model is, the less audio must follow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxrt.pipelines.reading import Reading


@dataclass(frozen=True, slots=True)
class Rule:
    probability: float
    """Of the word's least likely token."""
    agreements: int
    """How many earlier passes in a row had the same word in the same place."""
    age_s: float
    """How much audio has come since the word ended, by the alignment heads."""


RULES = (
    Rule(0.9, 1, 0.3),
    Rule(0.6, 1, 0.6),
    Rule(0.3, 2, 1.2),
    Rule(0.0, 2, 1.6),
    Rule(0, 0, 2.5),
)
"""A word that meets any one is safe."""
PAUSE_PROBABILITY = 0.7
"""When the speaker pauses, any word this likely is safe too."""


@dataclass(frozen=True, slots=True)
class Guess:
    letters: str
    agreements: int


def weigh_guesses(reading: Reading, first: int, earlier: Sequence[Guess]) -> list[Guess]:
    """The reading's words from index `first`, each compared with the previous pass's."""
    guesses = []
    for index, word in enumerate(reading.words[first:]):
        letters = "".join(filter(str.isalnum, word.text)).casefold()
        agrees = index < len(earlier) and earlier[index].letters == letters
        guesses.append(Guess(letters, earlier[index].agreements + 1 if agrees else 0))
    return guesses


def count_safe(
    reading: Reading, first: int, guesses: Sequence[Guess], now_s: float, *, paused: bool
) -> int:
    """How many of the guesses, from the first on, are safe."""
    for index, guess in enumerate(guesses):
        span = reading.spans[first + index]
        probability = math.exp(min(reading.logprobs[span.start : span.stop]))
        if paused and probability >= PAUSE_PROBABILITY:
            continue
        age_s = now_s - reading.words[first + index].end
        # The last word may be cut off, whatever the alignment says.
        if index == len(guesses) - 1 or not any(
            probability >= rule.probability
            and guess.agreements >= rule.agreements
            and age_s >= rule.age_s
            for rule in RULES
        ):
            return index
    return len(guesses)
