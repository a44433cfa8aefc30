import json
import shutil

import numpy as np
import pytest

import voxrt
from material import ROOT, assert_refused, run
from voxrt.backends.engines import ENGINES
from voxrt.pipelines.generation import Generator


def edit(change):
    def damage(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return damage


def flip_a_bit(folder):
    data = bytearray((folder / "model.weights").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "model.weights").write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_a_bit, "model.weights does not match its checksum"),
        (lambda f: (f / "model.weights").write_bytes(b"abc"), "model.weights has 3 bytes"),
        (lambda f: (f / "vad.onnx").unlink(), "vad.onnx is missing"),
        (lambda f: (f / "manifest.json").unlink(), "not a bundle"),
        (lambda f: (f / "manifest.json").write_text('{"format_ver'), "manifest.json is invalid"),
        (edit(lambda m: m.pop("graphs")), "graphs"),
        (edit(lambda m: m.update(format_version=99, graphs=0)), "format 99.*upgrade voxrt"),
        (edit(lambda m: m.update(target="quantum")), "cannot run 'quantum'"),
        (edit(lambda m: m["graphs"]["encoder"].update(file="../x")), "not one of its files"),
        (edit(lambda m: m["files"].update({"../x": m["files"]["vad.onnx"]})), "not one of its"),
    ],
)
def test_a_bad_bundle_is_named(seeded_bundle, tmp_path, damage, cause):
    damage(folder := shutil.copytree(seeded_bundle, tmp_path / "bundle"))
    with pytest.raises(voxrt.VoxrtError, match=cause):
        voxrt.load(folder)


def test_load_never_downloads():
    with pytest.raises(voxrt.BundleError, match="voxrt export whisper-medium"):
        voxrt.load("whisper-medium")
    with pytest.raises(voxrt.BundleError, match="unknown model 'whisper-huge'"):
        voxrt.load("whisper-huge")


def test_an_absent_provider_is_an_error_and_not_a_fallback(seeded_bundle):
    assert "CPUExecutionProvider" in voxrt.load(seeded_bundle, provider="cpu").backend.description
    with pytest.raises(voxrt.BackendError, match="no 'rocm' provider here, only"):
        voxrt.load(seeded_bundle, provider="rocm")


def test_inspect_and_models(seeded_bundle, tmp_path):
    shutil.copytree(seeded_bundle, tmp_path / "mine")
    env = {"VOXRT_CACHE": str(tmp_path)}
    shown = run("inspect", "mine", env=env).stdout
    assert "onnx, int8, format 1" in shown and "ran: next-token" in shown and "de en hi" in shown
    assert json.loads(run("inspect", "mine", "--json", env=env).stdout)["precision"] == "int8"
    listed = {line.split()[0]: line for line in run("models", env=env).stdout.splitlines()}
    assert "onnx int8" in listed["mine"] and listed["whisper-small"].endswith("no")
    flip_a_bit(tmp_path / "mine")
    assert_refused(run("inspect", "mine", env=env), 1, "checksum")


@pytest.mark.parametrize("target", ["onnx", "ggml"])
def test_bundles_of_every_released_format_still_open(target):
    """A seeded language model, and its source's logits. Never export these again."""
    pytest.importorskip(ENGINES[target].package)
    kept = ROOT / "tests" / "bundles"
    generator = voxrt.load(kept / f"format-1-{target}")._pipeline(Generator)
    tokens = generator.encode("Hello, world")
    logits = generator.new_cursor().step(0, [tokens], [len(tokens) - 1]).logits[0, 0]
    np.testing.assert_allclose(logits - logits.mean(), np.load(kept / "logits.npy"), atol=0.4)
