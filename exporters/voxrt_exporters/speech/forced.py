"""Runs a recognizer over the shipped clips with their known text forced.

Forced tokens make two models comparable at every position, even with random weights.
"""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from voxrt.arrays import Floats
from voxrt.audio.sources import Recording
from voxrt.pipelines.recognizer import Recognizer

FOLDER = Path(__file__).parent
SAMPLE_RATE = 16_000
LEADING_SILENCE_S = 0.2
CALIBRATION_S = 30
SINGLE_STEPS = 6
PARITY_METHOD = (
    "next-token distributions on synthetic speech of three lengths, with its text forced: "
    f"a prefill, {SINGLE_STEPS} cached steps in one batch, then several tokens at once"
)


@dataclass(frozen=True)
class Clip:
    samples: Floats
    tokens: list[int]
    """The prompt, then the text."""
    prompt_length: int


def read_clips(use: str) -> Iterator[tuple[dict[str, str], Floats]]:
    with (FOLDER / "clips.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            if row["use"] == use:
                yield row, soundfile.read(FOLDER / row["file"], dtype="float32")[0]


def calibration_audio(paths: Sequence[Path] | None) -> Iterator[Floats]:
    """The start of each of the user's recordings, or else the shipped clips."""
    if not paths:
        yield from (samples for _, samples in read_clips("calibration"))
    for path in paths or ():
        recording, blocks = Recording(path, None, SAMPLE_RATE), []
        with recording.closing():
            for block in recording:
                blocks.append(block)
                if recording.read_s >= CALIBRATION_S:
                    break
        if recording.damage:
            raise recording.damage
        yield np.concatenate(blocks)[: CALIBRATION_S * SAMPLE_RATE]


def openings(n_samples: int) -> list[Floats]:
    """The first moment of speech in three voices, at three levels."""
    first = int(LEADING_SILENCE_S * SAMPLE_RATE)
    return [
        np.float32(gain) * samples[first : first + n_samples]
        for gain, (_, samples) in zip((0.7, 0.15, 0.4), read_clips("calibration"), strict=False)
    ]


def clips(recognizer: Recognizer, use: str, tokenize: Callable[[str], list[int]]) -> list[Clip]:
    assert recognizer.info.front_end.sample_rate == SAMPLE_RATE
    found = []
    for row, samples in read_clips(use):
        known = recognizer.ids.languages
        language = next(code for code in (row["language"], "en", *known) if code in known)
        prompt = recognizer.prompt(language)
        tokens = [*prompt, *tokenize(row["text"])]
        samples = samples[: int(recognizer.window_s * SAMPLE_RATE)]
        found.append(Clip(samples, tokens[: recognizer.capacity], len(prompt)))
    return found


def calibrate(recognizer: Recognizer, chosen: list[Clip]) -> None:
    """Each clip in turn is clean, quiet or noisy, as microphones are."""
    cursor, random = recognizer.new_cursor(1), np.random.default_rng(0)
    for index, clip in enumerate(chosen):
        gain, noise = ((1.0, 0.0), (0.05, 0.0002), (0.7, 0.02))[index % 3]
        samples = gain * clip.samples + noise * random.standard_normal(
            len(clip.samples), np.float32
        )
        cursor.start(0, recognizer.encode(recognizer.front_end.log_mel(samples)))
        cursor.step(0, [clip.tokens], range(len(clip.tokens)))


def probe(recognizer: Recognizer, chosen: list[Clip]) -> Floats:
    """The logits after the prompt and after each token of text, clip after clip."""
    cursor = recognizer.new_cursor(len(chosen))
    logits: list[list[Floats]] = []
    for row, clip in enumerate(chosen):
        cursor.start(row, recognizer.encode(recognizer.front_end.log_mel(clip.samples)))
        step = cursor.step(row, [clip.tokens[: clip.prompt_length]], [clip.prompt_length - 1])
        logits.append([step.logits[0]])
    for index in range(SINGLE_STEPS):
        step = cursor.step(0, [[clip.tokens[clip.prompt_length + index]] for clip in chosen])
        for row, found in enumerate(logits):
            found.append(step.logits[row])
    for row, clip in enumerate(chosen):
        rest = clip.tokens[clip.prompt_length + SINGLE_STEPS :]
        logits[row].append(cursor.step(row, [rest], range(len(rest))).logits[0])
    return np.concatenate([part for found in logits for part in found])
