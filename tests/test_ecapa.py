"""ECAPA against SpeechBrain's own modules, on seeded weights in the real files' layout."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

import voxrt
import voxrt_exporters
from exports import Exports, load
from material import LIBRARY, RIVER, ROOT, SAMPLE, join, run, silence
from references import run_reference

SCRIPT = """
import make_ecapa, numpy, pathlib, torch
for name, channels in (("full", 1024), ("small", 128)):
    score = make_ecapa.save(pathlib.Path(name), channels)
    results = [score(torch.from_numpy(clip[None])) for clip in numpy.load("clips.npz").values()]
    numpy.savez(name, *(torch.cat(part) for part in zip(*results)))
"""


@pytest.fixture(scope="module")
def clips():
    """Of 0.5, 3 and 30 s, and one that ends inside a frame. Real speech, if there is any."""
    path = next((ROOT.parent / "shared/data/speech/long").glob("*.flac"), None)
    speech = soundfile.read(path, dtype="float32")[0] if path else np.tile(join(RIVER, LIBRARY), 2)
    return [speech[32000:][:count] for count in (8000, 48000, 480000, 12345)]


@pytest.fixture(scope="module")
def made(clips, tmp_path_factory):
    """By size: the bundles, and SpeechBrain's scores and embeddings."""
    folder = tmp_path_factory.mktemp("ecapa")
    np.savez(folder / "clips.npz", *clips)
    run_reference("speechbrain", SCRIPT, cwd=folder)
    found = {
        size: (
            Exports(folder / size, folder / f"{size}-out"),
            *np.load(folder / f"{size}.npz").values(),
        )
        for size in ("full", "small")
    }
    found["small"][0].start("executorch-fp32", "coreml-fp16")
    found["full"][0].start("onnx-fp32")
    return found


def batch(clips):
    """Padded with noise, which must count for nothing."""
    audio = np.random.default_rng(0).standard_normal((len(clips), 480160), np.float32)
    for row, clip in zip(audio, clips, strict=True):
        row[: len(clip)] = clip
    return {"audio": audio, "lengths": np.array([len(clip) for clip in clips])}


def test_the_onnx_file_alone_matches_speechbrain_at_full_size(made, clips, tmp_path):
    bundles, scores, embeddings = made["full"]
    session = onnxruntime.InferenceSession(
        shutil.copy(bundles["onnx-fp32"] / "classifier.onnx", tmp_path)
    )
    assert np.abs(scores[1] - scores[2]).max() > 0.3  # so it depends on the audio
    for found, expected in zip(session.run(None, batch(clips)), (scores, embeddings), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)
    for clip, expected in zip(clips, scores, strict=True):
        alone = {"audio": clip[None], "lengths": np.array([len(clip)])}
        np.testing.assert_allclose(session.run(None, alone)[0][0], expected, atol=2e-3)


@pytest.mark.parametrize(("name", "tolerance"), [("executorch-fp32", 2e-3), ("coreml-fp16", 0.08)])
def test_other_targets(made, clips, name, tolerance):
    bundles, scores, _ = made["small"]
    found = load(bundles[name]).backend.run("classifier", batch(clips))["log_probabilities"]
    np.testing.assert_allclose(found, scores, atol=tolerance)


def test_languages_and_the_pipeline(made):
    folder = made["full"][0]["onnx-fp32"]
    listed = json.loads((folder / "lang_map.json").read_text())
    assert len(listed) == 107 and listed["20"] == {"code": "en", "name": "English"}
    assert listed["43"]["code"] == "he"
    identifier = voxrt.load(folder)
    assert identifier.identify_language(silence(3)).language == "unknown"
    assert identifier.identify_language(SAMPLE, allowed=["Hindi", "jv"]).language in ("hi", "jv")
    with pytest.raises(voxrt.OptionError, match="cannot transcribe; it can identify languages"):
        identifier.transcribe(SAMPLE)
    assert "language" in run("profile", "--model", folder, "--runs", 1).stdout


def test_transcription_takes_its_language_from_another_bundle(made, model, monkeypatch):
    folder = made["full"][0]["onnx-fp32"]
    judge = voxrt.load(folder)
    monkeypatch.setattr(judge._scorer(), "logits", lambda _: 30 * np.eye(107, dtype="f")[18])
    assert model.transcribe(SAMPLE, language_model=judge).language == "de"
    with model.stream(language_model=judge) as stream:
        stream.feed(SAMPLE)
        assert stream.language == "de"
    done = run("transcribe", "--sample", "--language-model", folder, "-l", "hi,ta", "-f", "json")
    assert json.loads(done.stdout)["language"] == "hi"  # the only one of them that it knows


def test_nothing_in_the_checkpoint_is_run(made, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    folder = shutil.copytree(made["small"][0].source, tmp_path / "in")
    with (folder / "hyperparams.yaml").open("a") as file:
        file.write(f"trap: !apply:os.mkdir ['{tmp_path}/sprung']\n")
    torch.save({"out.w.weight": Trap()}, folder / "classifier.ckpt")
    with pytest.raises(voxrt.ExportError, match="cannot read in"):
        voxrt_exporters.export(folder, tmp_path / "out")
    assert not (tmp_path / "sprung").exists()


def test_other_settings_are_refused(made, tmp_path):
    folder = shutil.copytree(made["small"][0].source, tmp_path / "in")
    settings = folder / "hyperparams.yaml"
    settings.write_text(settings.read_text().replace("std_norm: False", "std_norm: True"))
    with pytest.raises(voxrt.ExportError, match="std_norm: True is not supported"):
        voxrt_exporters.export(folder, tmp_path / "out")
