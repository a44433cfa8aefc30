"""What the library promises the apps that embed it. docs/apps.md lists the same."""

import gc
import multiprocessing
import operator
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import voxrt
from material import (
    COMMAND,
    LIBRARY,
    LIGHTS,
    RIVER,
    RIVER_WORDS,
    SAMPLE,
    SAMPLE_WORDS,
    join,
    silence,
    words,
)
from voxrt.backends.onnx import OnnxGraph


def streamed(model, audio):
    with model.stream(language="en") as stream:
        return [
            u for chunk in np.array_split(audio, 6) for u in stream.feed(chunk)
        ] + stream.finish()


def test_streams_on_several_threads_give_what_they_would_one_by_one(model):
    clips = [SAMPLE, LIGHTS, LIBRARY, RIVER]
    alone = [streamed(model, clip) for clip in clips]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(streamed, [model] * 4, clips)) == alone


@pytest.mark.parametrize(
    "name", ["onnx-int8", "executorch-int8", "ggml-int8", "litert-int8", "qnn-int8"]
)
def test_other_threads_run_during_inference(seeded, name):
    recognizer, ticks, done = (
        voxrt.load(seeded[name], threads=1)._speech().recognizer,
        [],
        threading.Event(),
    )
    frames = {"features": np.ones((1, 3000, 80), np.float32), "lengths": np.array([3000])}
    inputs = frames | {"padding_bias": np.zeros(64, np.float32)}
    recognizer._backend.run("encoder", inputs)

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so a thread gives the GIL up only of its own accord
    try:
        (thread := threading.Thread(target=tick)).start()
        for _ in range(1 if name.startswith("qnn") else 5):  # its emulator takes seconds
            recognizer._backend.run("encoder", inputs)
        during = len(ticks)
    finally:
        sys.setswitchinterval(interval)
        done.set()
        thread.join()
    assert during > 25  # more than NumPy's own moments of release could explain


def test_progress_and_cancelling(model):
    audio, cancel, seen = join(*[RIVER, silence(3)] * 30), voxrt.Cancel(), []

    def progress(done_s, whole_s):
        seen.append((done_s, whole_s))
        if len(seen) == 3:
            cancel.set()

    result = model.transcribe(audio, language="en", progress=progress, cancel=cancel)
    count = len(words(result.text)) // len(RIVER_WORDS)
    assert result.cancelled and 3 <= count <= 10 and words(result.text) == RIVER_WORDS * count
    assert seen == sorted(seen) and seen[0][1] == pytest.approx(len(audio) / 16000)
    assert model.identify_language(audio, cancel=cancel).cancelled
    again = model.transcribe(SAMPLE, progress=progress)
    assert words(again.text) == SAMPLE_WORDS and not again.cancelled and seen[-1][0] == seen[-1][1]


def test_cancelling_interrupts_the_encoder(model, monkeypatch):
    cancel, encoder, finished = voxrt.Cancel(), model.backend._engine.graph("encoder"), []

    class Session:
        def run(self, *given, inner=encoder.session):
            cancel.set()  # as if from another thread, once the engine has the job
            finished.append(inner.run(*given))

    monkeypatch.setattr(encoder, "session", Session())
    assert model.transcribe(RIVER, language="en", cancel=cancel).cancelled and not finished


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_closing_frees_the_engines_and_their_threads(seeded_bundle):
    def threads():
        return len(list(Path("/proc/self/task").iterdir()))

    voxrt.load(seeded_bundle).transcribe(SAMPLE[:8000])
    gc.collect()
    gc.disable()
    try:
        before, others = threads(), {id(x) for x in gc.get_objects() if type(x) is OnnxGraph}
        with voxrt.load(seeded_bundle, threads=2) as model:
            model.transcribe(SAMPLE[:20000])
            streamed(model, SAMPLE[:20000])
            engines = [
                weakref.ref(x)
                for x in gc.get_objects()
                if type(x) is OnnxGraph and id(x) not in others
            ]
            assert threads() > before and len(engines) == 4
        assert threads() <= before and not any(engine() for engine in engines)
    finally:
        gc.enable()
    with pytest.raises(voxrt.OptionError, match="closed"):
        model.transcribe(SAMPLE)


def test_a_model_pickles_as_its_path(model):
    assert len(pickle.dumps(model)) < 500
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(operator.methodcaller("transcribe", voxrt.SAMPLE), model).result()
    assert result == model.transcribe(voxrt.SAMPLE)


HOST = """
import logging, os, random, signal, sys, warnings, numpy
def state():
    return (os.getcwd(), {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"},
            signal.getsignal(signal.SIGINT), logging.root.handlers[:], logging.root.level,
            random.getstate(), numpy.random.get_state()[1].tolist(), numpy.geterr(), sys.excepthook)
before = state()
sys.stdout = sys.stderr = None
import voxrt
text = voxrt.load(sys.argv[1]).transcribe(voxrt.SAMPLE, temperature=0.2).text
voxrt.devices()
os._exit(0 if state() == before and "torch" not in sys.modules and "Hello" in text else 3)
"""


def test_it_prints_nothing_changes_nothing_and_needs_no_console(model):
    done = subprocess.run([sys.executable, "-c", HOST, model.bundle.folder], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_transcription_opens_no_connection_and_writes_only_its_output(model, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = ["strace", "-f", "-qq", "-o", tmp_path / "calls", "-e", "trace=%network,%file"]
    command = [*COMMAND, "transcribe", "--sample", "-o", tmp_path / "out.txt"]
    subprocess.run(
        [*trace, *command], check=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    )
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) > 100 and not [
        call for call in calls if re.search(r"\b(socket|connect|sendto)\(", call)
    ]
    writing = [
        call
        for call in calls
        if re.search(r"O_WRONLY|O_RDWR|O_CREAT|\b(mkdir|rename|unlink|link)\w*\(", call)
    ]
    assert writing and not [
        call for call in writing if str(tmp_path) not in call and "/dev/null" not in call
    ]
