"""The usual way to make a Whisper engine live: LocalAgreement-2 (Macháček, Dabre and Bojar, 2023).

The buffer is transcribed again as it grows, and what two passes in a row agree on is committed.
"""

from difflib import SequenceMatcher

from benchmarks.engines import Worker
from benchmarks.speech import SAMPLE_RATE
from voxrt.arrays import Floats
from voxrt_apps.profiler.words import WordClock, units

EVERY_S = 0.5
TRIM_PAST_S = 10.0  # then the buffer is cut at the end of a committed segment
LONGEST_S = 28.0


def run(engine: Worker, samples: Floats, language: str) -> WordClock:
    """The clock advances by each pass's measured time, as it would with a microphone."""
    clock, duration_s = WordClock(), len(samples) / SAMPLE_RATE
    start_s = heard_s = now_s = 0.0
    committed: list[str] = []  # of the buffer
    previous: list[str] = []
    while heard_s < duration_s:
        now_s = max(now_s, min(heard_s + EVERY_S, duration_s))
        heard_s = min(now_s, duration_s)
        buffer = samples[int(start_s * SAMPLE_RATE) : int(heard_s * SAMPLE_RATE)]
        segments, elapsed_s = engine.transcribe(buffer, language, times=True)
        now_s += elapsed_s

        words = [word for _, text in segments for word in text.split()]
        known = _covered(committed, words)
        fresh = words[known:]
        agreed = 0
        while agreed < min(len(fresh), len(previous)) and _key(fresh[agreed]) == _key(
            previous[agreed]
        ):
            agreed += 1
        overflowing = heard_s - start_s > LONGEST_S
        if heard_s == duration_s or overflowing:
            agreed = len(fresh)
        committed, previous = words[: known + agreed], fresh[agreed:]
        clock.note(now_s, *("".join(f" {w}" for w in part) for part in (fresh[:agreed], previous)))

        if overflowing:
            start_s, committed = heard_s, []
        elif heard_s - start_s > TRIM_PAST_S:
            cut_s, cut_words, count = 0.0, 0, 0
            for end_s, text in segments[:-1]:
                count += len(text.split())
                if count <= len(committed):
                    cut_s, cut_words = end_s, count
            start_s, committed = start_s + cut_s, committed[cut_words:]
    return clock


def _key(word: str) -> str:
    return "".join(unit.letters for unit in units(word))


def _covered(committed: list[str], words: list[str]) -> int:
    """How many of the words say again what is committed, perhaps spelled another way."""
    near = words[: len(committed) + 4]
    matcher = SequenceMatcher(None, list(map(_key, committed)), list(map(_key, near)), False)
    blocks = matcher.get_matching_blocks()[:-1]
    shift = blocks[-1].b - blocks[-1].a if blocks else 0
    return max(len(committed) + shift, 0)
