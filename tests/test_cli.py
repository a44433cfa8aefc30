"""`voxrt transcribe` on files and pipes, as a user runs it."""

import io
import json
import os
import resource
import signal
import subprocess
import time

import numpy as np
import pytest
import soundfile
import soxr

from material import (
    COMMAND,
    LIGHTS,
    LIGHTS_WORDS,
    RATE,
    RIVER,
    SAMPLE_WORDS,
    assert_refused,
    clip,
    join,
    run,
    silence,
    words,
)


@pytest.fixture(autouse=True)
def folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", LIGHTS, RATE)
    soundfile.write("é 语.flac", LIGHTS, RATE)
    return tmp_path


def test_only_the_result_is_printed_and_nothing_is_written(folder):
    (folder / "home").mkdir()
    before = set(folder.rglob("*"))
    done = run("transcribe", "--sample", env={"HOME": str(folder / "home")})
    assert (done.returncode, done.stderr, words(done.stdout)) == (0, "", SAMPLE_WORDS)
    assert set(folder.rglob("*")) == before  # where the engine's telemetry would keep its id


def test_one_bad_file_does_not_stop_the_others():
    done = run("transcribe", "a.wav", "gone\x1b[2J.wav", "é 语.flac", "-f", "json", "--word-times")
    records = json.loads(done.stdout)
    assert [record["file"] for record in records] == ["a.wav", "é 语.flac"]
    assert all(words(record["text"]) == LIGHTS_WORDS for record in records)
    assert set(records[0]["segments"][0]["words"][0]) == {"text", "start", "end", "confidence"}
    assert done.returncode == 1 and "no such file" in done.stderr and "\x1b" not in done.stderr


def test_a_folder_gets_a_file_for_each_input(folder):
    soundfile.write("a.flac", silence(1), RATE)
    done = run("transcribe", "a.wav", "a.flac", "gone.wav", "-f", "vtt", "-o", "out")
    assert (done.returncode, done.stdout) == (1, "")
    assert sorted(path.name for path in (folder / "out").iterdir()) == ["a.flac.vtt", "a.wav.vtt"]
    assert (folder / "out/a.flac.vtt").read_text() == "WEBVTT\n\n"
    assert "Please turn off" in (folder / "out/a.wav.vtt").read_text()


@pytest.mark.parametrize("live", [[], ["--live"]])
def test_standard_input(live):
    wav = io.BytesIO()
    soundfile.write(wav, LIGHTS, RATE, format="WAV")
    assert words(run("transcribe", "-", *live, stdin=wav.getvalue()).stdout) == LIGHTS_WORDS
    pcm = np.repeat(soxr.resample(LIGHTS, RATE, 44100) * 30000, 2).astype("<i2").tobytes()
    done = run("transcribe", "-", "--rate", 44100, "--channels", 2, *live, stdin=pcm)
    assert (done.returncode, words(done.stdout)) == (0, LIGHTS_WORDS)
    assert_refused(run("transcribe", "-", *live, stdin=bytes(99999)), 1, "--rate")
    assert_refused(run("transcribe", "-", *live), 1, "empty")


def test_the_subprocess_protocol(model):
    options = ["--live", "--rate", "48000", "--encoding", "f32le", "--format", "jsonl"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    pcm = soxr.resample(LIGHTS, RATE, 48000).tobytes()
    with subprocess.Popen([*COMMAND, "transcribe", "-", *options], bufsize=0, **pipes) as process:
        assert json.loads(process.stdout.readline()) == {"event": "ready"}  # before any audio
        for start in range(0, len(pcm), 4001):  # which splits samples
            process.stdin.write(pcm[start : start + 4001])
        out, err = process.communicate(timeout=60)
    events = [json.loads(line) for line in out.splitlines()]
    assert words("".join(event["committed"] for event in events)) == LIGHTS_WORDS
    assert events[-1]["final"] and (process.returncode, err) == (0, b"")


def test_live_text_comes_while_the_pipe_is_still_open():
    command = [*COMMAND, "transcribe", "-", "--rate", str(RATE), "--encoding", "f32le", "--live"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(join(LIGHTS, silence(2)).tobytes())
        process.stdin.flush()
        assert words(process.stdout.readline().decode()) == LIGHTS_WORDS
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "name an audio file"),
        (["a.wav", "--format", "doc"], 2, "invalid choice"),
        (["a.wav", "--language", "xx"], 2, "no language 'xx'"),
        (["a.wav", "--model", "nonsense"], 1, "unknown model"),
        (["a.wav", "--threads", "0"], 2, "threads"),
        (["a.wav", "--rate", "8000"], 2, "standard input"),
        (["a.wav", "-o", "a.wav"], 2, "is an input"),
        (["a.wav", "-o", "a.wav/out.txt"], 1, "check the path"),
        (["a.wav", "é 语.flac", "-f", "srt"], 2, "folder"),
        (["a.wav", "mic"], 2, "only input"),
        (["mic", "--beam-size", "5"], 2, "for recordings"),
        (["."], 1, "folder"),
    ],
)
def test_one_line_names_the_cause(arguments, status, cause):
    assert_refused(run("transcribe", *arguments), status, cause)


def test_a_damaged_input_does_not_replace_a_good_output(folder):
    soundfile.write("cut.wav", join(LIGHTS, silence(5)), RATE)
    os.truncate("cut.wav", 200_000)
    (folder / "out.txt").write_text("good")
    done = run("transcribe", "cut.wav", "-o", "out.txt")
    assert done.returncode == 1 and "damaged" in done.stderr and "out.partial.txt" in done.stderr
    assert (folder / "out.txt").read_text() == "good"
    assert words((folder / "out.partial.txt").read_text()) == LIGHTS_WORDS


def test_a_full_disk_does_not_replace_a_good_output(folder):
    (folder / "out.json").write_text("good")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))  # noqa: E731
    done = run("transcribe", "a.wav", "-o", "out.json", preexec_fn=limit)
    assert done.returncode == 1 and "free some space" in done.stderr
    assert (folder / "out.json").read_text() == "good"


def test_finished_text_survives_an_interrupt(folder):
    soundfile.write("long.wav", np.tile(join(RIVER, silence(3)), 200), RATE)
    partial = folder / "out.partial.jsonl"
    command = [*COMMAND, "transcribe", "long.wav", "-o", "out.jsonl"]
    # A test run that was started in the background passes on an order to ignore Ctrl-C.
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while not (partial.exists() and partial.stat().st_size) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and partial.name in process.stderr.read()
    records = [json.loads(line) for line in partial.read_text().splitlines()]
    assert "small river" in records[0]["text"] and not (folder / "out.jsonl").exists()


def test_a_closed_pipe_ends_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "transcribe", "a.wav"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_piped_text_is_utf8_whatever_the_console():
    soundfile.write("ru.wav", clip("06-ru.opus")[0], RATE)
    done = run("transcribe", "ru.wav", "-l", "ru", env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "\\u" not in done.stdout and not done.stdout.isascii()
