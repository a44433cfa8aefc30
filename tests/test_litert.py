"""LiteRT. test_backends.py and test_causal_lm.py have the rest."""

import pytest

from exports import Exports
from material import SAMPLE_WORDS, run, words
from seeded_text import save_language_model

interpreter = pytest.importorskip("ai_edge_litert.interpreter")


def test_whisper_transcribes_on_real_weights_and_the_engine_is_silent(tiny):
    done = run("transcribe", "--sample", "--model", tiny["litert-int8"])
    assert (words(done.stdout), done.stderr) == (SAMPLE_WORDS, "")


def test_signatures_share_their_weights_at_each_precision(tmp_path):
    source = save_language_model(tmp_path / "in", tie_word_embeddings=True)
    bundles, count = Exports(tmp_path / "in", tmp_path), source.num_parameters()
    bundles.start("litert-fp16", "litert-int4")
    half, quarter = (
        bundles[f"litert-{precision}"] / "model.tflite" for precision in ("fp16", "int4")
    )
    assert set(interpreter.Interpreter(str(quarter)).get_signature_list()) == {"prefill", "decode"}
    saved_bytes = half.stat().st_size - quarter.stat().st_size
    assert 1.1 * count < saved_bytes < 1.5 * count
