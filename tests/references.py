"""Runs scripts against the libraries that .ci/run keeps in a folder of their own, because merely
installing them breaks transformers beside a CPU-only torch."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.references import FOLDER

_PRELUDE = "from benchmarks.references import make_importable; make_importable()\n"


def run_reference(needs, script, *arguments, cwd=None):
    if not (FOLDER / needs).exists():
        pytest.skip(f"needs {needs} in a folder of its own, as .ci/run installs it")
    here = Path(__file__).parent
    paths = f"import sys; sys.path += {[str(here), str(here.parent / 'apps')]}\n"
    command = [sys.executable, "-c", paths + _PRELUDE + script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
