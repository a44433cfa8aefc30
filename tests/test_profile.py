import itertools
import json
import os
import shutil
import subprocess

import msgspec
import pytest
import soundfile

import voxrt
from material import LIGHTS, LIGHTS_WORDS, RATE, assert_refused, run, words
from voxrt import Word, timing
from voxrt_apps import profiler
from voxrt_apps.profiler import Report, Stats
from voxrt_apps.profiler.words import WordClock, word_error_rate


def test_percentiles():
    assert Stats.of([ms / 1e3 for ms in range(101)]) == Stats(101, 50, 90, 95, 99, 5050)


def test_word_delays():
    clock = WordClock()
    clock.note(1.0, "", " The cap")
    clock.note(1.5, " The", " cat.")
    clock.note(2.0, " cat", ", um, sat")
    clock.note(3.0, ", um, sat down.", "")
    spoken = [
        Word(text, 0, end, 1) for text, end in (("the", 0.5), ("cat", 1), ("sat", 2.25), ("up", 3))
    ]
    found = [(word.word, word.shown_s, word.committed_s) for word in clock.delays(spoken)]
    assert found == [("the", 0.5, 1.0), ("cat", 0.5, 1.0), ("sat", -0.25, 0.75)]


def test_word_error_rate_ignores_form():
    assert word_error_rate("IT'S a\r\nwell-known CAFÉ", " It’s a well known cafe\u0301!") == 0
    assert word_error_rate("one two three four", "one too three") == 50
    assert word_error_rate("今日は晴れ", "今日は雨れ。") == 20


def test_any_function_can_be_profiled_and_the_hook_is_otherwise_off():
    def work():
        for _ in range(3):
            with timing.stage("mine"):
                pass

    report = profiler.profile_call(work, runs=4)
    assert (report.total.count, report.stages["mine"].count, len(report.timeline)) == (4, 12, 3)
    assert timing.stage("a") is timing.stage("b")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    name = "<img src=x onerror=document.body.remove()>.wav"
    soundfile.write(folder / name, LIGHTS, RATE)
    (folder / "text.txt").write_text(
        "please turn off the lights when you leave the house", "utf-8-sig"
    )
    outputs = ["--json", "run.json", "--trace", "trace.json", "--html", "page.html"]
    done = run(
        "profile", name, "--runs", 3, "--ops", "--reference", "text.txt", *outputs, cwd=folder
    )
    assert (done.returncode, done.stderr) == (0, "")
    return folder, done.stdout


def test_the_table_and_the_json(saved):
    folder, table = saved
    report = json.loads((folder / "run.json").read_text())
    for stage in ("read", "resample", "vad", "mel", "encode", "prefill", "step", "detokenize"):
        stats = report["stages"][stage]
        assert stats["count"] % 3 == 0 and 0 < stats["p50"] <= stats["p90"] <= stats["p99"]
        assert f"  {stage} " in table
    assert sum(stats["total"] for stats in report["stages"].values()) <= report["total"]["total"]
    assert report["real_time_factor"] == pytest.approx(
        report["total"]["p50"] / 1e3 / (len(LIGHTS) / RATE), rel=0.01
    )
    assert all(report["startup"][part] > 0 for part in ("cold_start", "load", "warm_up"))
    assert report["wer"] == 10 and report["peak_memory_mb"] > 50 and report["tokens_per_s"] > 0
    assert {op["graph"] for op in report["ops"]} == {"encoder", "cross_kv", "decoder"}


def test_the_trace_has_complete_events_that_do_not_overlap(saved):
    events = json.loads((saved[0] / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"X"} and len(events) > 15
    for before, after in itertools.pairwise(events):
        assert before["ts"] + before["dur"] <= after["ts"] + 1


def test_the_page_in_a_browser(saved, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (saved[0] / "page.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert page.count("<svg") == 3 and "<title>encode: " in page
    assert "<h1>voxrt profile: &lt;img" in page
    assert "<img" not in page and "<script" not in page and "http:" not in page


def test_a_threshold_fails_a_slower_run(saved, tmp_path):
    base = Report.load(saved[0] / "run.json")
    slower = msgspec.structs.replace(base, total=Stats.of([base.total.p50 * 1.2 / 1e3]))
    (tmp_path / "slower.json").write_text(slower.to_json())
    command = ["profile", tmp_path / "slower.json", "--baseline", saved[0] / "run.json"]
    assert run(*command, "--threshold", 25).returncode == 0
    done = run(*command, "--threshold", 15)
    assert done.returncode == 1 and "+20.0%" in done.stdout and "rose 20.0%" in done.stderr
    with pytest.raises(voxrt.OptionError, match="different audio"):
        profiler.compare(base, msgspec.structs.replace(base, audio_s=99))


def test_two_bundles(cache, model):
    done = run("profile", "--baseline", cache("whisper-base", "fp32"), "--runs", 1)
    line = next(line for line in done.stdout.splitlines() if "peak memory, MB" in line)
    fp32_mb, int8_mb = map(float, line.split()[3:5])
    assert int8_mb < 0.8 * fp32_mb


def test_live(model):
    report = profiler.profile(
        model, LIGHTS, live=True, language="en", reference=" ".join(LIGHTS_WORDS)
    )
    live = report.live
    assert (words(report.text), report.wer, live.dropped_s) == (LIGHTS_WORDS, 0, 0)
    assert [word.word for word in live.words] == LIGHTS_WORDS
    assert all(word.shown_s <= word.committed_s for word in live.words)
    assert (live.committed.count, live.final.count) == (len(LIGHTS_WORDS), 1)
    assert report.total.p50 >= len(LIGHTS) / RATE * 1e3  # it kept to the pace of speech
    assert "encode" in report.stages  # the hook reached the listener's thread
    assert "Delay after each word" in profiler.to_html(report)
    assert "word end to committed" in profiler.to_text(report)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--threshold", 5], 2, "needs a --baseline"),
        (["--runs", 0], 2, "runs"),
        (["gone.wav"], 1, "no such file"),
        (["--baseline", "odd.json"], 1, "not a run saved"),
        (["--reference", "odd.json"], 1, "not UTF-8"),
        (["--baseline", "odd.json", "--json", "odd.json"], 2, "named twice"),
    ],
)
def test_bad_input(model, tmp_path, arguments, status, cause):
    (tmp_path / "odd.json").write_text("{}", "utf-16")
    assert_refused(run("profile", *arguments, cwd=tmp_path), status, cause)
