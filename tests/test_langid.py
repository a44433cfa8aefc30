"""Language identification, on whisper-base's real weights."""

import json
import signal
import subprocess

import numpy as np
import pytest
import soundfile

import voxrt
from benchmarks.speech import recordings
from material import COMMAND, LIBRARY, LIGHTS, RIVER, clip, join, music, noise, run, shared, silence
from voxrt.pipelines import identification

SPANISH, EITHER = clip("05-es.opus")[0], ["en", "es"]  # its voice is too robotic for a free choice


def test_candidates_have_codes_names_and_probabilities(model):
    result = model.identify_language(voxrt.SAMPLE, top=99)
    assert (result.language, result.name) == ("en", "English") and result.probability > 0.9
    shares = [guess.probability for guess in result.candidates]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1, abs=0.01)
    assert {("jv", "Javanese"), ("es", "Spanish")} <= {
        (x.language, x.name) for x in result.candidates
    }


def test_only_speech_is_judged(model):
    for audio in (silence(5), music(20), noise(5), silence(0)):
        result = model.identify_language(audio)
        assert (result.language, result.candidates) == ("unknown", ())
    result = model.identify_language(join(music(40), SPANISH, silence(10)), allowed=EITHER)
    assert result.language == "es" and 2 < result.speech_s < 6


def test_an_allowed_list(model):
    result = model.identify_language(LIGHTS, allowed=["German", "nl"])
    assert {guess.language for guess in result.candidates} == {"de", "nl"}
    assert sum(guess.probability for guess in result.candidates) == pytest.approx(1, abs=1e-3)
    with pytest.raises(voxrt.OptionError, match="no language 'xx'"):
        model.identify_language(LIGHTS, allowed="xx")


def test_a_long_recording_is_sampled_from_end_to_end(model, monkeypatch):
    scorer, heard = model._scorer(), []
    logits = scorer.logits
    monkeypatch.setattr(scorer, "logits", lambda samples: heard.append(1) or logits(samples))
    parts = [SPANISH, silence(2.5)] * 10 + [LIBRARY, silence(2.5)] * 30
    first, second = model.identify_language(join(*parts), allowed=EITHER).candidates[:2]
    assert (first.language, second.language) == ("en", "es") and second.probability > 0.1
    assert identification.MAX_WINDOWS // 2 <= len(heard) <= identification.MAX_WINDOWS


def test_a_timeline(model):
    audio = join(silence(30), RIVER, silence(3), SPANISH, silence(3), SPANISH)
    english, spanish = model.identify_language(audio, allowed=EITHER, timeline=True).timeline
    assert (english.language, spanish.language) == ("en", "es")
    times = [english.start, english.end, spanish.start, spanish.end]
    turn_s = 30 + len(RIVER) / 16000
    np.testing.assert_allclose(times, [30, turn_s, turn_s + 3, len(audio) / 16000], atol=0.8)


def test_real_speech_and_real_noise(model):
    spoken = recordings(shared("speech"), "multi")
    assert np.mean([model.identify_language(r.path).language == r.language for r in spoken]) > 0.85
    others = recordings(shared("speech"), "nonspeech")
    assert {model.identify_language(r.path).language for r in others} == {"unknown"}


def test_the_command_goes_on_past_a_bad_file(model, tmp_path):
    soundfile.write(quiet := tmp_path / "quiet.wav", silence(2), 16000)
    done = run("langid", tmp_path / "none.wav", voxrt.SAMPLE, quiet, "--format", "jsonl")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["language"] for line in lines] == ["en", "unknown"]
    assert done.returncode == 1 and "none.wav" in done.stderr
    assert run("langid", voxrt.SAMPLE, "--timeline").stdout.count("en (English) 9") == 2


def test_the_microphone(server, model):
    pipe = subprocess.PIPE
    process = subprocess.Popen([*COMMAND, "langid", "mic"], stdout=pipe, stderr=pipe, text=True)
    assert "Listening to" in process.stderr.readline()
    server.say(LIGHTS)
    assert "en (English)" in process.stdout.readline()  # before Ctrl-C
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (0, "") and out.startswith("mic: en (English)")
