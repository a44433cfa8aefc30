"""The defaults on real recordings. The bounds come from fp32 at the full window, which scores
8.6 on the English clips and 19.5 on the other languages."""

from difflib import SequenceMatcher

import numpy as np
import pytest

from benchmarks.speech import error_rate, recordings
from material import shared, words


@pytest.mark.parametrize(
    ("group", "bound"), [("en", 8.6 + 0.5), ("long", 6.2), ("multi", 19.5 + 1)]
)
def test_error_rate(model, group, bound):
    spoken = recordings(shared("speech"), group)
    texts = [model.transcribe(r.path, language=r.language).text for r in spoken]
    assert error_rate(spoken, texts) <= bound


@pytest.mark.parametrize("gain", [1.0, 0.03])
def test_no_text_for_noise_or_music(model, gain):
    for recording in recordings(shared("speech"), "nonspeech"):
        audio = recording.samples() * np.float32(gain)
        for offset in (0, 20000):
            assert model.transcribe(audio[offset:]).text == ""
            assert model.transcribe(audio[offset:], language="en").text == ""
        stream = model.stream(language="en")
        updates = [u for chunk in np.array_split(audio, 100) for u in stream.feed(chunk)]
        assert "".join(update.committed for update in updates + stream.finish()) == ""


def test_languages_are_detected(model):
    spoken = recordings(shared("speech"), "multi")[::4]
    assert np.mean([model.transcribe(r.path).language == r.language for r in spoken]) >= 0.8


def test_translation(model):
    path = shared("speech/multi/es/fleurs-es-002.flac")
    assert "the" in words(model.transcribe(path, task="translate").text)
    assert "the" not in words(model.transcribe(path).text)


def test_every_format_gives_the_same_words(model):
    paths = sorted(shared("formats").glob("speech*"))
    expected = words("I really liked that account of himself better than anything else he said")
    assert len(paths) == 10
    for path in paths:
        # Before "that", the two forms sound the same, and the model is torn between them.
        found = words(model.transcribe(path).text.replace("like that", "liked that"))
        if "8k" in path.name:  # telephone bandwidth costs whisper-base a word
            assert found[3:7] + found[-4:] == expected[3:7] + expected[-4:], path.name
        else:
            assert found == expected, path.name


def test_word_times_agree_with_forced_alignment(model):
    recording = next(r for r in recordings(shared("speech"), "long") if "3080" in r.path.name)
    expected = recording.words()
    found = [w for s in model.transcribe(recording.path, word_times=True).segments for w in s.words]
    keys = [["".join(words(word.text)) for word in side] for side in (expected, found)]
    errors = [
        (found[b + i].start - expected[a + i].start, found[b + i].end - expected[a + i].end)
        for a, b, size in SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks()
        for i in range(size)
    ]
    assert len(errors) > 0.85 * len(expected)
    assert np.all(np.median(np.abs(errors), axis=0) < 0.12)
