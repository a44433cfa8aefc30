"""Core ML: on Apple's runtime on macOS, and elsewhere on the evaluator of saved packages."""

import shutil
import sys
import tempfile

import numpy as np
import pytest
import torch

import voxrt
import voxrt_exporters
from benchmarks.speech import recordings
from exports import load
from material import LIGHTS, SAMPLE_WORDS, assert_refused, run, shared, words
from voxrt.bundle import Bundle
from voxrt_exporters.layers import RMSNorm

ct = pytest.importorskip("coremltools")
evaluator = pytest.importorskip("voxrt_exporters.targets.coreml_evaluator")
off_macos = pytest.mark.skipif(sys.platform == "darwin", reason="here Core ML itself runs")


@pytest.fixture(scope="module")
def real(tiny):
    tiny.start("coreml-fp16", "executorch-int8")
    return load(tiny["coreml-fp16"])


def test_whisper_tiny_transcribes_through_the_saved_packages(real):
    assert words(real.transcribe(voxrt.SAMPLE).text) == SAMPLE_WORDS


def test_whisper_tiny_transcribes_real_speech(real):
    (recording,) = (
        r for r in recordings(shared("speech"), "en") if "3080-5032-0000" in r.path.name
    )
    assert words(real.transcribe(recording.path, language="en").text) == words(recording.text)


def test_the_decoder_keeps_its_caches_and_never_rewrites_the_memory(seeded):
    path = seeded["coreml-fp16"] / "decoder.mlpackage"
    spec = ct.models.MLModel(str(path), skip_model_load=True).get_spec()
    graph = Bundle.open(path.parent).manifest.graphs["decoder"]
    assert [item.name for item in spec.description.input] == list(graph.inputs)
    assert sorted(item.name for item in spec.description.state) == sorted(graph.uses)
    steps = evaluator.Package(path)._steps
    written = {op.state.name for op in steps if op.op_type == "coreml_update_state"}
    assert written == {name for name in graph.uses if name.startswith("cache")}


def test_int4_weights_stay_small(seeded):
    seeded.start("coreml-fp16", "coreml-int4")
    weights = "decoder.mlpackage/Data/com.apple.CoreML/weights/weight.bin"
    half, quarter = ((seeded[f"coreml-{p}"] / weights).stat().st_size for p in ("fp16", "int4"))
    assert quarter < 0.55 * half


@off_macos
def test_the_bundle_says_that_it_was_only_evaluated_and_does_not_load(seeded):
    shown = run("inspect", seeded["coreml-fp16"]).stdout
    assert "evaluated: " in shown and "not Apple's runtime" in shown
    done = run("transcribe", "--sample", "--model", seeded["coreml-fp16"])
    assert_refused(done, 1, "only on macOS 15 or later")


def test_a_cache_that_forgets_fails_the_gate(seeded_checkpoint, tmp_path, monkeypatch):
    from voxrt_exporters.targets.coreml_layers import CachedAttention

    right = CachedAttention.forward

    def forgetful(self, *inputs):  # right for a prefill, wrong for every cached step
        self.values.value.mul_(0)
        return right(self, *inputs)

    monkeypatch.setattr(CachedAttention, "forward", forgetful)
    with pytest.raises(voxrt.ExportError, match=r"parity failed.*fp16 model in torch"):
        voxrt_exporters.export(seeded_checkpoint, tmp_path / "out", target="coreml")


def test_rms_norm_holds_for_faint_rows_and_for_outliers(tmp_path):
    rows = torch.randn(1, 4, 64, generator=torch.Generator().manual_seed(0))
    rows *= torch.tensor([0, 0.003, 1, 30])[:, None]
    rows[0, 3, 0] = 3000
    norm = RMSNorm(torch.ones(64), 1e-5)
    out = voxrt_exporters.export(norm, tmp_path / "out", example_inputs=rows, target="coreml")
    np.testing.assert_allclose(load(out).run(x=rows.numpy())["output"], norm(rows), atol=0.01)


def test_a_file_inside_a_package_is_checked_and_kept(seeded, seeded_checkpoint, tmp_path):
    folder = shutil.copytree(seeded["coreml-fp16"], tmp_path / "copy")
    (folder / "encoder.mlpackage" / "notes.txt").write_text("mine")
    with pytest.raises(voxrt.ExportError, match=r"holds encoder\.mlpackage/notes\.txt"):
        voxrt_exporters.export(seeded_checkpoint, folder)
    (folder / "encoder.mlpackage" / "Manifest.json").write_text("{}")
    with pytest.raises(voxrt.BundleError, match=r"encoder\.mlpackage/Manifest\.json has 2 bytes"):
        voxrt.load(folder)


@off_macos
def test_compiled_models_are_kept_between_launches(seeded, tmp_path, monkeypatch):
    """With a stand-in for Apple's compiler, which copies the package for the evaluator."""
    compiled, opened = [], []

    def compile_model(path):
        compiled.append(path)
        return shutil.copytree(path, f"{tempfile.mkdtemp(dir=tmp_path)}/a.mlmodelc")

    def open_compiled(path, units):
        opened.append((path, units))
        return evaluator.Package(shutil.copytree(path, tmp_path / f"{len(opened)}.mlpackage"))

    bundle = seeded["coreml-fp16"]
    monkeypatch.setenv("VOXRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("platform.mac_ver", lambda: ("15.1", (), "arm64"))
    monkeypatch.setattr(ct.models.utils, "compile_model", compile_model)
    monkeypatch.setattr(ct.models, "CompiledMLModel", open_compiled)
    voxrt.load(bundle)
    recognizer = voxrt.load(bundle, provider="ane")._speech().recognizer
    assert np.isfinite(recognizer.encode(recognizer.front_end.log_mel(LIGHTS)).encoded).all()
    assert len(compiled) == 3 and len({path for path, _ in opened}) == 3
    assert (opened[0][1], opened[-1][1]) == (ct.ComputeUnit.ALL, ct.ComputeUnit.CPU_AND_NE)

    monkeypatch.setenv("VOXRT_CACHE", str(bundle / "manifest.json" / "unwritable"))
    voxrt.load(bundle)
    assert len(compiled) == 6
    with pytest.raises(voxrt.BackendError, match="only all, cpu, gpu, ane"):
        voxrt.load(bundle, provider="cuda")
    monkeypatch.setattr("platform.mac_ver", lambda: ("14.6", (), "arm64"))
    with pytest.raises(voxrt.BackendError, match=r"this is macOS 14\.6"):
        voxrt.load(bundle)
