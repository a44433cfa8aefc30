"""Audio for tests, and ways to compare text and to run the command."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import voxrt
from voxrt_apps.profiler.words import units

ROOT = Path(__file__).parent.parent
RATE = 16_000
_CLIPS = ROOT / "exporters" / "voxrt_exporters" / "speech"
with (_CLIPS / "clips.tsv").open(encoding="utf-8", newline="") as _file:
    _TEXTS = {r["file"]: r["text"] for r in csv.DictReader(_file, delimiter="\t")}


def words(text):
    return [unit.letters for unit in units(text)]


def clip(name):
    return soundfile.read(_CLIPS / name, dtype="float32")[0], words(_TEXTS[name])


SAMPLE = soundfile.read(voxrt.SAMPLE, dtype="float32")[0]
SAMPLE_WORDS = words("Hello, and welcome. This speech was turned into text on your own computer.")
LIGHTS, LIGHTS_WORDS = clip("10-en.opus")
LIBRARY, LIBRARY_WORDS = clip("11-en.opus")
RIVER, RIVER_WORDS = clip("12-en.opus")


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level=0.02):
    return level * np.random.default_rng(0).standard_normal(round(seconds * RATE), np.float32)


def music(seconds):
    """Plucked chords."""
    time = np.arange(RATE // 2) / RATE
    roots = np.random.default_rng(0).choice([196, 220, 262, 294, 330], round(seconds * 2))
    notes = [sum(np.sin(2 * np.pi * f * k * time) for k in (1, 1.25, 1.5, 2, 3)) for f in roots]
    return (0.08 * np.array(notes) * np.exp(-4 * time)).astype(np.float32).ravel()


def join(*parts):
    return np.concatenate(parts)


def shared(path):
    """Real recordings, which are not part of the repository."""
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        pytest.skip(f"needs the recordings in ../shared/data/{path}")
    return found


COMMAND = [sys.executable, "-m", "voxrt_apps"]


def run(*arguments, stdin=b"", env=None, **more):
    """The command, as a user runs it. No run may end in a traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env={**os.environ, **(env or {})},
        timeout=600,
        **more,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
    assert "Traceback" not in done.stderr, done.stderr
    return done


def assert_refused(done, status, cause):
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
