"""A plain install, outside the checkout and without torch."""

import os
import shutil
import subprocess
import sys

import pytest

import voxrt
from material import ROOT, SAMPLE_WORDS, words


def call(*command, **options):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, **options
    )


def test_a_wheel_built_from_the_sdist(model, seeded, tmp_path):
    if call(
        sys.executable, "-m", "pip", "download", "--no-deps", "-d", tmp_path, "msgspec"
    ).returncode:
        pytest.skip("needs a package index")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    call(sys.executable, "-m", "build", "--outdir", tmp_path, source, check=True)
    shutil.rmtree(source)
    call(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    scripts = tmp_path / "env" / "bin"
    call(scripts / "pip", "install", "--no-compile", *tmp_path.glob("voxrt*.whl"), check=True)

    assert "No module named 'torch'" in call(scripts / "python", "-c", "import torch").stderr
    done = call(scripts / "voxrt", "transcribe", "--sample", cwd=tmp_path)
    assert (words(done.stdout), done.stderr) == (SAMPLE_WORDS, "")
    assert call(scripts / "voxrt", "profile", "--runs", 1, "--html", tmp_path / "a").returncode == 0
    done = call(scripts / "voxrt", "transcribe", "--sample", "--model", "whisper-medium")
    assert done.returncode == 1 and "needs the export extra" in done.stderr
    assert len(list((tmp_path / "env").rglob("voxrt_exporters/speech/*.opus"))) == 13

    # An app, frozen with its bundle and run from elsewhere with no Python on the path.
    call(scripts / "pip", "install", "--no-compile", "pyinstaller", check=True)
    data = f"{model.bundle.folder}:model"
    call(
        scripts / "pyinstaller",
        ROOT / "examples" / "dictate.py",
        "--add-data",
        data,
        cwd=tmp_path,
        check=True,
    )
    app = shutil.move(tmp_path / "dist" / "dictate", tmp_path / "an äpp")
    hidden = (tmp_path / "env").rename(tmp_path / "hidden")
    done = subprocess.run(
        [app / "dictate", voxrt.SAMPLE], env={"PATH": ""}, cwd="/", capture_output=True, text=True
    )
    hidden.rename(tmp_path / "env")
    assert (words(done.stdout), done.stderr) == (SAMPLE_WORDS, "")

    # The ExecuTorch binding is in the wheel, and needs only the libraries of ExecuTorch's.
    command = [scripts / "voxrt", "transcribe", "--sample", "--model", seeded["executorch-int8"]]
    done = call(*command)
    assert done.returncode == 1 and "need the executorch extra" in done.stderr
    call(scripts / "pip", "install", "--no-compile", "--no-deps", "executorch==1.5.1", check=True)
    done = call(*command)
    assert (done.returncode, done.stderr) == (0, "")
