"""LiteRT. test_backends.py and test_causal_lm.py have the rest."""

import pytest

from exports import Exports
from material import SAMPLE_WORDS, run, words
from seeded_text import save_language_model

interpreter = pytest.importorskip("ai_edge_litert.interpreter")


def test_whisper_transcribes_on_real_weights_and_the_engine_is_silent(tiny):
    done = run("transcribe", "--sample", "--model", tiny["litert-int8"])
    assert (words(done.stdout), done.stderr) == (SAMPLE_WORDS, "")


def stored_bytes(path, type_name):
    from ai_edge_litert.schema_py_generated import TensorType
    from ai_edge_litert.tools.flatbuffer_utils import read_model

    model, kind = read_model(str(path)), getattr(TensorType, type_name)
    used = {x.buffer for graph in model.subgraphs for x in graph.tensors if x.type == kind}
    return sum(len(data) for i in used if (data := model.buffers[i].data) is not None)


def test_signatures_share_their_weights_at_each_precision(tmp_path):
    source = save_language_model(tmp_path / "in", tie_word_embeddings=True)
    bundles = Exports(tmp_path / "in", tmp_path)
    bundles.start("litert-fp16", "litert-int4")
    half, quarter = (
        bundles[f"litert-{precision}"] / "model.tflite" for precision in ("fp16", "int4")
    )
    assert set(interpreter.Interpreter(str(quarter)).get_signature_list()) == {"prefill", "decode"}
    table = source.get_input_embeddings().weight.numel()
    matrices = sum(x.numel() for x in source.parameters() if x.ndim == 2) - table
    assert stored_bytes(half, "FLOAT16") == 2 * (matrices + table)
    assert (stored_bytes(quarter, "INT4"), stored_bytes(quarter, "INT8")) == (matrices / 2, table)
