"""CLIP against open_clip's own model, transforms and tokenizer, on small seeded weights."""

import json
import runpy
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import voxrt
import voxrt_exporters
from benchmarks.references import FOLDER
from exports import Exports, load
from material import ROOT, assert_refused, run
from references import run_reference
from seeded_speech import shaken
from voxrt.bundle import Bundle
from voxrt.images import pixels, read_image
from voxrt.pipelines.embedding import Embedder
from voxrt_exporters.families.clip import _scene

TEXTS = ["a cat", "", "A much longer caption, with 3 numbers &amp; émojis 😀", "word " * 200]
LEAST_COSINE = {
    "onnx-fp32": 0.9999,
    "onnx-int8": 0.99,
    "executorch-fp32": 0.9999,
    "executorch-int8": 0.99,
    "coreml-fp16": 0.999,
    "ggml-fp32": 0.9999,
}
SCRIPT = """
import json, make_clip, numpy, open_clip, pathlib, torch
from PIL import Image
model = make_clip.save(pathlib.Path("in"))
prepare, (texts, *paths) = open_clip.image_transform(224, is_train=False), sys.argv[1:]
pixels = torch.stack([prepare(Image.open(path)) for path in paths])
tokens = open_clip.SimpleTokenizer()(json.loads(texts))
numpy.savez("expected", pixels=pixels, images=model.encode_image(pixels, True),
            texts=model.encode_text(tokens, True))
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("clip")


@pytest.fixture(scope="module")
def paths(work):
    for index, size in enumerate([(301, 224), (100, 333), (640, 481)]):
        _scene(20 + index).resize(size).save(work / f"{index}.png")
    return sorted([*work.glob("*.png"), *(ROOT.parent / "shared/data/images").glob("*.*g")])


@pytest.fixture(scope="module")
def expected(work, paths):
    run_reference("open_clip", SCRIPT, json.dumps(TEXTS), *paths, cwd=work)
    return np.load(work / "expected.npz")


@pytest.fixture(scope="module")
def bundles(work, expected):
    exports = Exports(work / "in", work / "out")
    exports.start(*LEAST_COSINE, "executorch-coreml-fp16")
    return exports


@pytest.fixture(scope="module")
def clip(bundles):
    return voxrt.load(bundles["onnx-fp32"])


def test_pixels_match(clip, paths, expected):
    found = [pixels(read_image(path), clip.bundle.manifest.pipeline.image) for path in paths]
    np.testing.assert_allclose(found, expected["pixels"], atol=1e-6)


@pytest.mark.parametrize("name", LEAST_COSINE)
def test_embeddings_match(bundles, name, paths, expected):
    model = load(bundles[name])
    for found, kind in ((model.embed_image(paths), "images"), (model.embed_text(TEXTS), "texts")):
        assert (found * expected[kind]).sum(-1).min() > LEAST_COSINE[name]
        assert (expected[kind] @ expected[kind].T).min() < 0.95  # so they depend on the input
    np.testing.assert_allclose(model.embed_text(TEXTS[0]), found[0], atol=2e-3)


def test_the_core_ml_delegate_takes_the_image_encoder(bundles):
    graph = Bundle.open(bundles["executorch-coreml-fp16"]).manifest.graphs["image_encoder"]
    assert list(graph.delegates) == ["CoreMLBackend"]


@pytest.fixture(scope="module")
def tokenizers(clip):
    theirs = runpy.run_path(FOLDER / "open_clip" / "tokenizer.py")["SimpleTokenizer"]()
    return clip._pipeline(Embedder).tokenizer, theirs


FRAGMENTS = st.sampled_from(
    [
        *(
            "&amp;",
            "&amp;lt;",
            "&#x1F600;",
            "<b>",
            "Ã©",
            "â€™",
            "donâ€™t",
            "it's",
            "I'LL",
            "'ſ",
            "İ",
        ),
        *(
            "👩‍👩‍👧",
            "🇩🇪",
            "猫の写真",
            "사진",
            "１２３",
            "½",
            "ﬁ",
            "\x00",
            "\x1c",
            "\xa0",
            "\ud83d",
            "e\u0301",
        ),
        *("<end_of_text>", "<START_OF_TEXT>", "<|endoftext|>", "!", " ", "\n", "photo", "a" * 90),
    ]
)


@settings(max_examples=600)
@given(st.lists(FRAGMENTS | st.text(max_size=8), max_size=40).map("".join))
@example("")
@example("many words " * 500)
def test_token_ids_are_exactly_open_clips(tokenizers, text):
    ours, theirs = tokenizers
    tokens = ours.encode(text)
    assert tokens + [0] * (77 - len(tokens)) == theirs(text)[0].tolist()


def test_labels(clip, paths, expected):
    labels = clip.classifier(TEXTS[::2], template="{}")(paths[0])
    wanted = torch.tensor(np.exp(4.6) * expected["texts"][::2] @ expected["images"][0]).softmax(0)
    assert {x.label: x.probability for x in labels} == pytest.approx(
        dict(zip(TEXTS[::2], wanted.tolist(), strict=True)), abs=2e-3
    )
    assert labels[0].probability >= labels[1].probability


def test_the_transformers_layout_and_one_tower_in_float_by_default(work, expected, paths, tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "hidden_act": "gelu"}
    source = shaken(
        transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=tower))
    )
    source.save_pretrained(tmp_path / "in")
    model = voxrt.load(voxrt_exporters.export(tmp_path / "in", tmp_path / "out", tower="image"))
    assert (model.bundle.manifest.precision, list(model.bundle.manifest.graphs)) == (
        "fp32",
        ["image_encoder"],
    )
    wanted = source.get_image_features(torch.from_numpy(expected["pixels"][:1])).pooler_output[0]
    assert model.embed_image(paths[0]) @ wanted.numpy() / wanted.norm().item() > 0.9999
    with pytest.raises(voxrt.OptionError, match="no text encoder"):
        model.embed_text("a cat")


def test_four_bits_need_photographs(work, expected, paths, tmp_path):
    options = {"precision": "int4", "tower": "image"}
    with pytest.raises(voxrt.ExportError, match="6 or more typical photographs"):
        voxrt_exporters.export(work / "in", tmp_path / "out", **options)
    out = voxrt_exporters.export(work / "in", tmp_path / "out", calibration=paths * 2, **options)
    assert (voxrt.load(out).embed_image(paths) * expected["images"]).sum(-1).min() > 0.95


def test_the_commands_go_on_past_a_bad_file(clip, work, tmp_path):
    folder, given = tmp_path / "my photos", ["--model", clip.bundle.folder]
    (folder / "inner").mkdir(parents=True)
    good = [
        shutil.copy(work / "0.png", folder / "a.PNG"),
        shutil.copy(work / "1.png", folder / "inner"),
    ]
    (folder / "b.jpg").write_text("not an image")
    (folder / "notes.txt").write_text("not named as one")
    done = run("embed", folder, "--text", "a cat", "-o", tmp_path / "all.npy", *given)
    assert done.stdout.splitlines() == [*map(str, good), "a cat"]
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "b.jpg" in done.stderr
    vectors = np.load(tmp_path / "all.npy")
    np.testing.assert_allclose(
        vectors, [*clip.embed_image(good), clip.embed_text("a cat")], atol=1e-5
    )
    line = json.loads(run("embed", good[0], *given).stdout)
    np.testing.assert_allclose(line["embedding"], vectors[0], atol=1e-6)

    ranked = run("classify", *good, "--query", "a cat", *given).stdout.splitlines()
    order = np.argsort(-vectors[:2] @ vectors[2])
    assert [line.split("\t")[1] for line in ranked] == [str(good[index]) for index in order]
    line = json.loads(
        run("classify", good[0], "--labels", "cat, dog", "-f", "jsonl", *given).stdout
    )
    assert line["label"] == clip.classifier(["cat", "dog"])(Image.open(good[0]))[0].label
    assert "image_encoder" in run("profile", "--runs", 1, *given).stdout
    assert_refused(run("transcribe", "--sample", *given), 2, "cannot transcribe")
