"""Exporting Whisper's other shapes on seeded weights, and matching transformers on real ones."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import voxrt
import voxrt_exporters
from material import LIBRARY, RIVER, SAMPLE
from seeded import save_checkpoint
from voxrt import ExportError, OptionError
from voxrt.decoding.loop import decode_one
from voxrt.pipelines.options import SpeechOptions


def test_a_large_v3_turbo_shape_in_shards(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", mels=128, width=160, decoder_layers=1, shard=True)
    model = voxrt.load(voxrt_exporters.export(checkpoint, tmp_path / "out"))
    assert model.bundle.manifest.graphs["encoder"].inputs["features"].shape[-1] == 128
    assert model.transcribe(SAMPLE[:24000], beam_size=2).language in model.languages


def test_an_english_only_model_in_a_pickled_file(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", english_only=True)
    weights = checkpoint / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), checkpoint / "pytorch_model.bin")
    weights.unlink()
    model = voxrt.load(voxrt_exporters.export(checkpoint, tmp_path / "out", precision="fp32"))
    ids = model.bundle.manifest.pipeline.tokens
    assert model._speech().recognizer.prompt("en") == [ids.end + 1, ids.timestamps.off]
    assert model.transcribe(SAMPLE[:24000]).language == "en"
    with pytest.raises(OptionError, match="no language 'de'"):
        model.transcribe(SAMPLE, language="de")
    with pytest.raises(OptionError, match="cannot translate"):
        model.transcribe(SAMPLE, task="translate")


def edit_weights(change):
    def edit(folder):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        change(tensors)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    return edit


BIAS, HEAD = "model.encoder.conv1.bias", "proj_out.weight"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit_weights(lambda t: t.pop(BIAS)), f"lacks tensor {BIAS}"),
        (edit_weights(lambda t: t.update(lora=torch.ones(1))), "unknown tensor lora"),
        (edit_weights(lambda t: t.update({BIAS: torch.ones(3)})), f"wrong shape for tensor {BIAS}"),
        (edit_weights(lambda t: t.update({HEAD: torch.ones(1771, 64)})), f"{HEAD} differs from"),
        (lambda f: (f / "model.safetensors").write_bytes(b"x" * 99), "cannot read"),
        (lambda f: (f / "model.safetensors").unlink(), "no weights"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "damaged"),
        (lambda f: (f / "config.json").write_text(json.dumps({"model_type": "bert"})), "is a bert"),
    ],
)
def test_a_bad_checkpoint_is_named(seeded_checkpoint, tmp_path, damage, cause):
    checkpoint = shutil.copytree(seeded_checkpoint, tmp_path / "in")
    damage(checkpoint)
    with pytest.raises(ExportError, match=cause):
        voxrt_exporters.export(checkpoint, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_prompt_cannot_smuggle_control_tokens(seeded_bundle):
    vocabulary = voxrt.load(seeded_bundle)._speech().recognizer.vocabulary
    text = " the <|endoftext|> 語😀"
    assert vocabulary.decode(vocabulary.encode(text)) == text


def assert_same_greedy_tokens(bundle, clips):
    """Tokens must be equal up to a position where the reference's top two are nearly tied."""
    name = voxrt.load(bundle).bundle.manifest.source.name
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    recognizer = voxrt.load(bundle)._speech().recognizer
    for audio in clips:
        memory = recognizer.encode(recognizer.front_end.log_mel(audio), full=True)
        search = recognizer.search(memory, "en", SpeechOptions(), allow_repeats=True)
        ours = list(decode_one(recognizer.new_cursor(1), search).best.tokens)
        features = extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
        found = reference.generate(
            features,
            language="en",
            task="transcribe",
            return_dict_in_generate=True,
            output_scores=True,
        )
        theirs = found["sequences"][0, len(search.prompt) :].tolist()
        if ours != theirs:
            first = int(np.argmax([a != b for a, b in zip(ours, theirs, strict=False)]))
            scores = found["scores"][first][0]
            assert 0 <= scores[theirs[first]] - scores[ours[first]] < 0.01
            assert ours[first] != theirs[first]


def test_fp32_at_the_full_window_gives_the_tokens_of_transformers(cache):
    assert_same_greedy_tokens(cache("whisper-base", "fp32"), [SAMPLE, LIBRARY, RIVER])


def test_and_does_so_on_real_speech(cache):
    from benchmarks.speech import recordings
    from material import shared

    clips = [recording.samples() for recording in recordings(shared("speech"), "en")[::10]]
    assert_same_greedy_tokens(cache("whisper-base", "fp32"), clips)
