"""Recordings through whisper-base, with its real weights."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr

import voxrt
from material import (
    LIBRARY,
    LIBRARY_WORDS,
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
from voxrt.audio.files import AudioSource
from voxrt.pipelines import recognizer


def said(model, audio, **options):
    return words(model.transcribe(audio, **options).text)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": "English"},
        {"language": "en-GB", "beam_size": 5},
        {"temperature": 0.2},
        {"timestamp_tokens": True, "word_times": True},
        {"full_window": True, "vad": False},
        {"prompt": "A greeting."},
    ],
)
def test_the_sample(model, options):
    result = model.transcribe(voxrt.SAMPLE, **options)
    assert (words(result.text), result.language) == (SAMPLE_WORDS, "en")
    assert result.duration == pytest.approx(len(SAMPLE) / RATE, abs=1e-3)
    assert result.segments[0].start < 0.5 and 4 < result.segments[-1].end <= result.duration


def test_a_prompt_sets_the_style(model):
    assert model.transcribe(LIGHTS, prompt="hello there how are you i am fine").text.islower()


@pytest.mark.parametrize("gain", [0.01, 0.002, 32767])
def test_very_quiet_or_unscaled(model, gain):
    assert said(model, LIGHTS * np.float32(gain / np.abs(LIGHTS).max())) == LIGHTS_WORDS


def test_another_rate_with_opposed_channels(model):
    audio = soxr.resample(LIGHTS, RATE, 44100)
    assert said(model, np.stack([audio, -audio], 1), sample_rate=44100) == LIGHTS_WORDS


@pytest.mark.parametrize(
    "audio", [silence(0), np.ones(1, np.float32), silence(40), noise(20), noise(9, 0.3), music(20)]
)
def test_nothing_is_invented(model, audio):
    result = model.transcribe(audio)
    assert (result.text, result.segments, result.language) == ("", (), None)


def test_speech_then_faint_noise(model):
    assert said(model, join(LIGHTS, noise(40, 0.002))) == LIGHTS_WORDS


def test_one_short_word(model):
    yes = clip("04-en.opus")[0]
    word = model.transcribe(yes, language="en", word_times=True).segments[0].words[0]
    audio = yes[int(0.2 * RATE) :][: int(max(word.end - 0.2, 0.3) * RATE)]
    assert len(audio) < 0.6 * RATE
    assert said(model, audio, language="en") == ["yes"]
    assert said(model, join(audio, noise(40)), language="en") == ["yes"]


def test_true_repeats_and_what_follows_them_are_kept(model):
    audio = join(*[LIGHTS] * 10, music(8), LIBRARY)
    assert said(model, audio) == LIGHTS_WORDS * 10 + said(model, LIBRARY)


def test_no_word_is_lost_or_doubled_at_a_cut(model):
    body = join(RIVER, SAMPLE, LIGHTS, LIBRARY)
    expected = RIVER_WORDS + SAMPLE_WORDS + LIGHTS_WORDS + LIBRARY_WORDS
    for lead_s in np.arange(2.0, 2.4, 0.05):
        found = said(model, join(silence(0.5), LIGHTS[: int(lead_s * RATE)], body), language="en")
        assert [w.replace("9", "nine") for w in found[-len(expected) :]] == expected


def test_text_past_the_token_cap_is_not_cut_off(model, monkeypatch):
    monkeypatch.setattr(recognizer, "MAX_TOKENS_PER_S", 1)
    assert said(model, RIVER, language="en") == RIVER_WORDS


def test_a_loop_is_retried_at_the_full_window_and_then_by_sampling(model, monkeypatch):
    real, tried = recognizer.Recognizer.search, []

    def looping_when_greedy(self, memory, language, options, **more):
        search = real(self, memory, language, options, **more)
        tried.append((len(memory.bias) == 1500, options.temperature))
        if not options.temperature:
            search.rules = lambda logits, _: logits.put(264, 1e3)
        return search

    monkeypatch.setattr(recognizer.Recognizer, "search", looping_when_greedy)
    assert said(model, LIGHTS, language="en") == LIGHTS_WORDS
    assert tried == [(False, 0), (True, 0), (True, 0.2)]


def test_times_are_on_the_original_clock(model):
    audio = join(silence(30), LIGHTS, silence(20), LIGHTS)
    first, second = model.transcribe(audio, word_times=True).segments
    spoken = np.flatnonzero(np.abs(LIGHTS) > 0.02)[[0, -1]] / RATE
    for segment, offset in ((first, 30), (second, 50 + len(LIGHTS) / RATE)):
        assert [segment.start, segment.end] == pytest.approx(offset + spoken, abs=0.25)
        assert "".join(word.text for word in segment.words) == segment.text
        assert all(a.start < a.end <= b.start for a, b in pairwise(segment.words))
        assert all(0.3 < word.confidence <= 1 for word in segment.words)


def test_the_language_is_judged_on_speech(model):
    spanish = clip("05-es.opus")[0]
    assert model.transcribe(join(music(20), silence(20), spanish)).language == "es"
    assert model.transcribe(LIGHTS[:RATE], language=["de", "en"]).language == "en"
    assert model.transcribe(LIGHTS, language=["de", "nl"]).language in ("de", "nl")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"language": "klingon"}, "no language 'klingon'"),
        ({"language": "germna"}, "did you mean 'german'"),
        ({"language": []}, "empty"),
        ({"task": "summarise"}, "cannot summarise"),
        ({"beam_size": 0}, "beam size"),
        ({"beam_size": 2, "temperature": 1}, "only one"),
        ({"prompt": "word " * 500}, "shorten"),
        ({"sample_rate": 8000}, "for arrays"),
    ],
)
def test_bad_options(model, options, cause):
    with pytest.raises(voxrt.OptionError, match=cause):
        model.transcribe(voxrt.SAMPLE, **options)


def test_a_truncated_file_keeps_its_text(model, tmp_path):
    path = tmp_path / "cut.wav"
    soundfile.write(path, join(LIGHTS, silence(5)), RATE)
    path.write_bytes(path.read_bytes()[:-99999])
    with pytest.raises(voxrt.AudioError, match=r"cut\.wav: the audio is damaged") as caught:
        model.transcribe(path)
    assert words(caught.value.transcript.text) == LIGHTS_WORDS


# With two lanes, more windows are under way, and the peak depends on how they overlap.
@pytest.mark.parametrize(("threads", "minutes", "most"), [(1, 10, 1.15), (2, 25, 1.4)])
def test_memory_does_not_grow_with_length(model, threads, minutes, most):
    model = voxrt.load(model.bundle.folder, threads=threads)

    def peak(minutes):
        minute = [LIGHTS, *[noise(9.5, 0.001)] * 6]
        source = AudioSource((block, RATE) for _ in range(minutes) for block in minute)
        tracemalloc.start()
        assert sum(1 for _ in model.segments(source, language="en")) == minutes
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(3 * minutes) < most * peak(minutes)


def test_threads_share_a_model(model):
    clips = [LIGHTS, LIBRARY, SAMPLE, RIVER]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.transcribe, clips)) == [model.transcribe(c) for c in clips]


def test_silence_never_reaches_the_model(model):
    with timing.record() as spans:
        model.transcribe(silence(60))
    assert {span.stage for span in spans} == {"read", "resample", "vad"}
