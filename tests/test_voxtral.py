"""Voxtral Realtime on seeded weights. Its windows are 1 s (encoder) and 3.8 s (decoder) here."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import voxrt
import voxrt_exporters
from exports import Exports, load
from material import LIBRARY, LIGHTS, ROOT, assert_refused, run
from seeded_speech import save_voxtral
from voxrt.backends import EngineOptions
from voxrt.backends.engines import open_backend
from voxrt.decoding.ring import rotation
from voxrt.pipelines.synchronous import Caches, FrameModel, Tokens
from voxrt.pipelines.synchronous_speech import SynchronousStream
from voxrt_exporters import weights
from voxrt_exporters.families.voxtral import encode_offline

EXACT = ("onnx-fp32", "executorch-fp32", "ggml-fp32")
ROUNDED = ("onnx-int4", "executorch-int4", "ggml-int8", "ggml-int4")
PAD, WORD = 32, 33


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voxtral")
    return folder, save_voxtral(folder)


@pytest.fixture(scope="module")
def bundles(checkpoint, tmp_path_factory):
    exports = Exports(checkpoint[0], tmp_path_factory.mktemp("bundles"))
    exports.start(*EXACT, *ROUNDED)
    return exports


@pytest.fixture(scope="module")
def speech():
    """Real speech where there is some. Either is about twice the longer window."""
    import soundfile

    path = ROOT.parent / "shared/data/speech/en/fleurs-en-001.flac"
    return soundfile.read(path, dtype="float32")[0] if path.exists() else LIBRARY


def source_tokens(model, speech, delay=6):
    right = -len(speech) % 1280 + (delay + 11) * 1280
    padded = np.pad(speech, (32 * 1280, right))
    extractor = transformers.VoxtralRealtimeFeatureExtractor()
    features = extractor(padded, sampling_rate=16000, return_tensors="pt").input_features
    prompt = torch.tensor([[1] + [PAD] * (32 + delay)])
    found = model.generate(prompt, input_features=features, num_delay_tokens=delay, do_sample=False)
    return found[0, prompt.shape[1] :].tolist()


@pytest.fixture(scope="module")
def expected(checkpoint, speech):
    return source_tokens(checkpoint[1], speech)


def streamed(model, chunks, delay=6):
    tokens = Tokens(model._speech().model, delay)
    return [token for chunk in chunks for token, _ in tokens.push(chunk)] + [
        token for token, _ in tokens.finish()
    ]


def test_the_tokens_depend_on_the_audio_and_the_delay(checkpoint, speech, expected):
    assert len(expected) > 2 * 48 and len(set(expected)) > 10
    assert any(expected[i : i + 3] == [PAD] * 3 for i in range(len(expected)))  # drafts are tried
    for other in (
        source_tokens(checkpoint[1], speech[::-1].copy()),
        source_tokens(checkpoint[1], speech, 2),
    ):
        assert np.mean([a != b for a, b in zip(expected, other, strict=False)]) > 0.2


@pytest.mark.parametrize("name", EXACT)
def test_streaming_equals_offline_equals_transformers(bundles, name, speech, expected):
    model = load(bundles[name])
    for size in (1280, 333, 9000, len(speech)):
        assert streamed(model, np.split(speech, range(size, len(speech), size))) == expected

    bundle = model.bundle
    whole = FrameModel(
        bundle.manifest.pipeline, open_backend(bundle, EngineOptions(threads=1)), bundle.path
    )
    padded = np.concatenate([whole.lead(), speech, whole.flush(len(speech), 6)])
    features = whole.front_end.features(whole.front_end.log_mel(padded), len(padded) // 160)
    caches, tokens = Caches(whole, 6), whole.prompt(6)
    for position, audio in enumerate(encode_offline(whole, features)[:-1]):
        best = int(caches.decode([tokens[position]], audio, [0]).argmax())
        caches.decoder.keep(1)
        tokens += [best] * (position == len(tokens) - 1)
    assert tokens[39:] == expected


@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, 150_000), max_size=40))
def test_any_chunking_gives_the_same_tokens(bundles, speech, expected, cuts):
    assert streamed(load(bundles["ggml-fp32"]), np.split(speech, sorted(cuts))) == expected


@pytest.mark.parametrize("delay", [1, 30])
def test_other_delays(checkpoint, bundles, delay):
    found = streamed(load(bundles["onnx-fp32"]), [LIGHTS], delay)
    assert found == source_tokens(checkpoint[1], LIGHTS, delay)


@pytest.mark.parametrize("name", EXACT + ROUNDED)
def test_positions_stay_exact_after_a_month(bundles, name):
    """Attention depends on distances alone, so a late start must change nothing."""
    model = load(bundles[name])._speech().model
    audio = np.random.default_rng(0).standard_normal((200, 96), np.float32)

    def last_logits(start):
        caches = Caches(model, 6)
        caches.decoder.position = start
        for part in np.split(audio, 20):  # far more than two layers of windows reach back
            logits = caches.decode([PAD] * 10, part, [9])
            caches.decoder.keep(10)
        return logits

    tolerance = 1e-4 if name in EXACT else 0.3
    np.testing.assert_allclose(last_logits(33_000_001), last_logits(0), atol=tolerance)
    assert rotation(np.array([33_000_001]), np.ones(1))[0, 0] == np.float32(np.cos(33_000_001))


def test_the_transformers_layout_read_from_disk_as_needed(tmp_path, speech, expected, monkeypatch):
    monkeypatch.setattr(weights, "MAX_RESIDENT_BYTES", 0)
    save_voxtral(tmp_path / "in", "transformers")
    out = voxrt_exporters.export(tmp_path / "in", tmp_path / "out", target="ggml", precision="fp32")
    assert streamed(voxrt.load(out), [speech]) == expected


@pytest.mark.parametrize("name", EXACT)
def test_shared_weights_are_stored_once(checkpoint, bundles, name):
    model, folder = checkpoint[1], bundles[name]
    data = b"".join(path.read_bytes() for path in folder.iterdir())
    for matrix in (model.lm_head.weight, model.model.audio_tower.layers[0].mlp.down_proj.weight):
        assert sum(data.count(x[5, :16].numpy().tobytes()) for x in (matrix, matrix.T)) == 1


def test_smaller_caches(checkpoint, tmp_path):
    done = run(
        "export",
        checkpoint[0],
        "-o",
        tmp_path / "a",
        "--target",
        "ggml",
        "--context",
        20,
        "--audio-context",
        30,
    )
    assert done.returncode == 0
    capacities = {
        state.capacity for state in voxrt.load(tmp_path / "a").bundle.manifest.state.values()
    }
    assert capacities == {19 + 64, 29 + 256}
    with pytest.raises(voxrt.ExportError, match="context must be 2 to 48"):
        voxrt_exporters.export(checkpoint[0], tmp_path / "b", context=49)


def test_a_missing_tensor_is_named_as_the_file_would(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "in")
    tensors = safetensors.torch.load_file(checkpoint[0] / "consolidated.safetensors")
    del tensors["layers.1.attention.wk.weight"]
    safetensors.torch.save_file(tensors, folder / "consolidated.safetensors")
    with pytest.raises(voxrt.ExportError, match=r"lacks tensor layers\.1\.attention\.wk\.weight"):
        voxrt_exporters.export(folder, tmp_path / "out")


def test_tokens_become_timed_words(bundles):
    model = load(bundles["ggml-fp32"])._speech().model
    stream = SynchronousStream(model, 6, 16000, None)
    stream._heard_s = 10.0
    the, split = 1256, [1000 + byte for byte in " é.".encode()]
    tokens = [PAD] * 9 + [WORD, the] + [PAD] * 8 + [WORD, *split] + [PAD] * 14
    updates = [stream._read(token, -0.1) for token in tokens]
    assert [update.committed for update in updates if update.committed] == [" the", " ", "é", "."]
    found = [(word.text, word.end) for update in updates for word in update.words]
    assert found == [(" the", 0.8), (" é.", 1.6)] and updates[-1].final


def test_the_command(bundles):
    folder = bundles["ggml-int4"]
    done = run("transcribe", "--sample", "--model", folder, "--word-times", "--format", "json")
    result = json.loads(done.stdout)
    times = [t for s in result["segments"] for w in s["words"] for t in (w["start"], w["end"])]
    assert times and times == sorted(times) and times[-1] <= result["duration"]
    assert result["text"] == voxrt.load(folder).transcribe(voxrt.SAMPLE).text
    assert "step" in run("profile", "--model", folder, "--runs", 1, "--delay-ms", 2400).stdout
    assert_refused(run("transcribe", "--sample", "-m", folder, "--delay-ms", 100), 2, "80, 160")
    assert_refused(run("transcribe", "--sample", "-m", folder, "--translate"), 2, "no use for task")
