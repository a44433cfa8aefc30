"""Live streams through whisper-base, with its real weights."""

from itertools import pairwise

import numpy as np
import pytest
import soxr

import voxrt
from material import (
    LIGHTS,
    LIGHTS_WORDS,
    RATE,
    RIVER,
    RIVER_WORDS,
    SAMPLE,
    SAMPLE_WORDS,
    clip,
    join,
    music,
    noise,
    silence,
    words,
)
from voxrt import timing
from voxrt.pipelines import commit, live
from voxrt_apps.profiler.words import word_error_rate


def play(stream, audio, size):
    chunks = np.split(audio, range(size, len(audio), size))
    return [update for chunk in chunks for update in stream.feed(chunk)]


def text(updates):
    return "".join(update.committed for update in updates)


@pytest.mark.parametrize("size", [160, 4001, 10**6])
def test_any_chunking_gives_the_words(model, size):
    with model.stream() as stream:
        updates = play(stream, join(SAMPLE, silence(2), LIGHTS), size) + stream.finish()
    assert words(text(updates)) == SAMPLE_WORDS + LIGHTS_WORDS
    assert text(updates).startswith(" Hello") and " Please" in text(updates)
    assert (updates[-1].tentative, updates[-1].final, stream.language) == ("", True, "en")
    timed = [word for update in updates for word in update.words]
    assert "".join(word.text for word in timed) == text(updates)
    assert all(a.start <= a.end <= b.start for a, b in pairwise(timed))
    assert timed[len(SAMPLE_WORDS)].start == pytest.approx(len(SAMPLE) / RATE + 2.2, abs=0.3)


def test_words_are_guessed_then_committed_while_speech_goes_on(model):
    stream = model.stream(language="en")
    early = play(stream, RIVER[: 7 * RATE], 1600)
    assert words(text(early))[:12] == RIVER_WORDS[:12]
    assert sum(update.tentative.startswith(" ") for update in early) > 3
    late = play(stream, join(RIVER[7 * RATE :], silence(1.5)), 1600)
    assert word_error_rate(" ".join(RIVER_WORDS), text(early + late)) < 6
    assert late[-1].final and stream.finish() == []
    with pytest.raises(voxrt.OptionError, match="finished"):
        stream.feed(silence(1))


def test_stereo_int16_in_a_reused_buffer(model):
    audio = (soxr.resample(LIGHTS, RATE, 48000) * 30000).astype(np.int16)
    stream, buffer, updates = model.stream(sample_rate=48000), np.zeros((4800, 2), np.int16), []
    for start in range(0, len(audio) - 4800, 4800):
        buffer[:] = audio[start : start + 4800, None]
        updates += stream.feed(buffer)
    assert words(text(updates + stream.finish())) == LIGHTS_WORDS


def test_nothing_is_committed_without_speech(model):
    stream = model.stream()
    assert stream.feed([]) == []
    assert text(play(stream, join(silence(5), noise(10), music(10)), 1600) + stream.finish()) == ""
    assert stream.language is None


def test_silence_costs_no_inference(model):
    stream = model.stream(language="en")
    play(stream, join(LIGHTS, silence(1.5)), 8000)
    with timing.record() as spans:
        play(stream, silence(30), 1600)
    assert "encode" not in {span.stage for span in spans}


@pytest.mark.parametrize("guess", [True, False])
def test_speech_with_no_pause_stays_bounded(model, guess):
    phrases = [RIVER, SAMPLE, LIGHTS]
    loud = [np.convolve(np.abs(p) > 0.02, np.ones(2400), "same") > 0 for p in phrases]
    audio = join(*[phrase[keep] for phrase, keep in zip(phrases, loud, strict=True)] * 5)
    stream, updates = model.stream(language="en"), []
    for chunk in np.array_split(audio, len(audio) // RATE):
        updates += stream.feed(chunk, guess=guess)
        assert stream._held.duration_s <= live.LONGEST_S + 0.1
    expected = " ".join((RIVER_WORDS + SAMPLE_WORDS + LIGHTS_WORDS) * 5)
    assert len(audio) > 80 * RATE
    assert word_error_rate(expected, text(updates + stream.finish())) < 6


@pytest.mark.parametrize("name", ["07-zh.opus", "06-ru.opus"])
def test_no_character_is_split_even_when_everything_commits_at_once(model, monkeypatch, name):
    monkeypatch.setattr(commit, "RULES", [commit.Rule(0, 0, -9)])
    stream = model.stream(language=name[3:5])
    updates = play(stream, clip(name)[0], 3200) + stream.finish()
    assert not text(updates).isascii()
    assert "\ufffd" not in "".join(update.committed + update.tentative for update in updates)
    assert "".join(word.text for update in updates for word in update.words) == text(updates)
