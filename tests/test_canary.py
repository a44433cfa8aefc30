"""Canary on seeded weights, in NVIDIA's layout and in Bodhan's."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

import voxrt
import voxrt_exporters
from exports import Exports, load
from material import LIBRARY, LIGHTS, RIVER, SAMPLE, join, silence
from seeded_speech import save_canary, save_indic_canary
from voxrt.decoding.loop import decode_one
from voxrt.pipelines.options import SpeechOptions
from voxrt_exporters.families.canary_indic import source_features

SPEECH = np.tile(join(RIVER, LIBRARY, LIGHTS, SAMPLE), 2)[8000:]
SAVERS = {"nvidia": save_canary, "bodhan": save_indic_canary}
EXACT = [("nvidia", "onnx-fp32"), ("bodhan", "executorch-fp32"), ("bodhan", "ggml-fp32")]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Each one's model in transformers, and its bundles."""
    found = {}
    for name, save in SAVERS.items():
        folder = tmp_path_factory.mktemp(name)
        found[name] = save(folder / "in"), Exports(folder / "in", folder)
    for layout, name in (*EXACT, ("bodhan", "coreml-fp16")):
        found[layout][1].start(name)
    return found


def reference_inputs(layout, audio):
    extractor = transformers.ParakeetFeatureExtractor(128)
    if layout == "nvidia":
        return dict(extractor(audio, sampling_rate=16000, return_tensors="pt"))
    window = torch.hann_window(400, periodic=False)
    features = source_features(torch.from_numpy(audio), window, extractor.mel_filters)
    assert len(features) == max(len(audio), 16000) // 160 + 1
    return {"input_features": features[None]}


def greedy(recognizer, memory, count):
    search = recognizer.search(memory, "en", SpeechOptions())
    search.guard, search.max_tokens = lambda _: False, count
    return search.prompt, list(decode_one(recognizer.new_cursor(1), search).best.tokens)


@pytest.mark.parametrize("seconds", [0.4, 1, 7, 30])
@pytest.mark.parametrize(("layout", "name"), EXACT)
def test_features_encoder_and_tokens_match_the_reference(layouts, layout, name, seconds):
    source, bundles = layouts[layout]
    recognizer, audio = load(bundles[name])._speech().recognizer, SPEECH[: int(seconds * 16000)]
    inputs, log_mel = reference_inputs(layout, audio), recognizer.front_end.log_mel(audio)
    expected = inputs["input_features"][0]
    np.testing.assert_allclose(
        recognizer.front_end.features(log_mel, len(expected)), expected, atol=2e-3
    )

    memory = recognizer.encode(log_mel)
    encoded = source.model.encoder(**inputs).last_hidden_state
    assert encoded.shape[1] - memory.audio_frames == (layout == "nvidia" and len(log_mel) % 8 == 0)
    np.testing.assert_allclose(memory.encoded, encoded[:, : memory.audio_frames], atol=2e-3)

    prompt, tokens = greedy(recognizer, memory, 25)
    found = source.generate(**inputs, decoder_input_ids=torch.tensor([prompt]), max_new_tokens=25)
    assert tokens == found[0, len(prompt) :].tolist() and len(tokens) == 25


@pytest.mark.parametrize(("layout", "name"), EXACT[:2])
def test_the_tokens_depend_on_the_audio(layouts, layout, name):
    recognizer = load(layouts[layout][1][name])._speech().recognizer
    memories = (recognizer.encode(recognizer.front_end.log_mel(x)) for x in (LIGHTS, LIBRARY))
    first, second = (greedy(recognizer, memory, 25)[1] for memory in memories)
    assert np.mean(np.not_equal(first, second)) > 0.5 and len(set(first)) > 4


@pytest.mark.parametrize(("layout", "name"), EXACT)
def test_frames_past_the_length_are_inert(layouts, layout, name):
    backend = load(layouts[layout][1][name]).backend
    features = np.random.default_rng(0).standard_normal((1, 160, 128), np.float32)
    long, short = (
        backend.run("encoder", {"features": features[:, :count], "lengths": np.array([83])})[
            "encoded"
        ]
        for count in (160, 88)
    )
    np.testing.assert_allclose(long[:, :11], short, atol=1e-4)


def test_the_saved_core_ml_decoder_matches_over_cached_steps(layouts):
    source, bundles = layouts["bodhan"]
    recognizer = load(bundles["coreml-fp16"])._speech().recognizer
    tokens = [*recognizer.prompt("hi"), *range(1200, 1224)]
    cursor = recognizer.new_cursor(1)
    cursor.start(0, recognizer.encode(recognizer.front_end.log_mel(LIGHTS)))
    cursor.step(0, [tokens[:10]])
    found = [cursor.step(0, [[token]]).logits[0, 0] for token in tokens[10:]]
    output = source(**reference_inputs("bodhan", LIGHTS), decoder_input_ids=torch.tensor([tokens]))
    np.testing.assert_allclose(found, output.logits[0, 10:], atol=0.05)


def test_prompts(layouts):
    indic = load(layouts["bodhan"][1]["ggml-fp32"])
    prompt, hindi = indic._speech().recognizer.prompt, 20
    assert prompt("hi") == [7, 4, 18, hindi, hindi, 5, 9, 11, 13, 15]
    assert prompt("hi", SpeechOptions(script="mixed"))[6:8] == [8, 11]
    assert prompt("hi", SpeechOptions(script="romanised"))[6:8] == [9, 10]
    assert indic.languages == ["en", "hi", "or", "ta"]
    for options, cause in [
        ({"script": "latin"}, "no script"),
        ({"prompt": "a"}, "no use for prompt"),
    ]:
        with pytest.raises(voxrt.OptionError, match=cause):
            indic.transcribe(SAMPLE, **options)
    nvidia = load(layouts["nvidia"][1]["onnx-fp32"])._speech().recognizer
    german, english = 17, 18
    assert nvidia.prompt("de", SpeechOptions(task="translate")) == [
        7,
        4,
        16,
        german,
        english,
        5,
        9,
        11,
        13,
    ]
    assert nvidia.vocabulary.decode([4, 1163 + 0xC3, 1163 + 0xA9, 1163 + 256]) == "é "


def test_long_audio_is_cut_and_its_language_detected(layouts, monkeypatch):
    model, lengths = load(layouts["bodhan"][1]["ggml-fp32"]), []
    encode = model._speech().recognizer.encode
    monkeypatch.setattr(
        model._speech().recognizer,
        "encode",
        lambda x, **more: lengths.append(len(x)) or encode(x, **more),
    )
    result = model.transcribe(join(SPEECH[:640_000], silence(3), LIGHTS), language=["hi", "Odia"])
    assert result.language in ("hi", "or") and 1000 < max(lengths) <= 2501


def test_an_unknown_tensor_and_a_missing_file_are_named(layouts, tmp_path):
    original = layouts["bodhan"][1].source
    folder = shutil.copytree(original, tmp_path / "in")
    (folder / "tokenizer_multilingual.model").unlink()
    with pytest.raises(voxrt.ExportError, match=r"no tokenizer_multilingual\.model"):
        voxrt_exporters.export(folder, tmp_path / "out")
    tensors = safetensors.torch.load_file(original / "model.safetensors")
    safetensors.torch.save_file(tensors | {"ctc.bias": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(voxrt.ExportError, match=r"unknown tensor ctc\.bias"):
        voxrt_exporters.export(folder, tmp_path / "out")


def test_a_gated_repository_says_how_to_get_access(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(
        voxrt.ExportError, match=r"ask for access at .*indic-transcribe-flex.*hf auth login"
    ):
        voxrt_exporters.export("indic-transcribe-flex", tmp_path / "out")
