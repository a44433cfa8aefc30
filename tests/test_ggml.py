"""GGML on real weights, and its reader on graphs that are wrong. test_backends.py has the rest."""

import json
import subprocess
import sys

import numpy as np
import pytest

import voxrt
from material import ROOT, SAMPLE_WORDS, run, words

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("name", ["ggml-int8", "ggml-fp16"])
def test_real_weights_transcribe(tiny, name):
    tiny.start("ggml-int8", "ggml-fp16")
    done = run("transcribe", "--sample", "--model", tiny[name])
    assert (words(done.stdout), done.stderr) == (SAMPLE_WORDS, "")


@pytest.mark.parametrize(
    ("precision", "kind"), [("int4", "Q4_0"), ("int8", "Q8_0"), ("bf16", "BF16")]
)
def test_the_file_is_gguf_with_the_source_weights(seeded, seeded_checkpoint, precision, kind):
    import safetensors.numpy

    source = safetensors.numpy.load_file(seeded_checkpoint / "model.safetensors")
    expected = source["model.decoder.layers.0.fc2.weight"]
    tensors = gguf.GGUFReader(seeded[f"ggml-{precision}"] / "model.gguf").tensors
    found = [gguf.dequantize(t.data, t.tensor_type) for t in tensors if t.tensor_type.name == kind]
    errors = [(x - expected).std() for x in found if x.shape == expected.shape]
    assert min(errors) < (0.2 if precision == "int4" else 0.01) * expected.std()


def test_the_profile_has_each_operator(seeded):
    done = run("profile", "--model", seeded["ggml-int8"], "--runs", 1, "--ops", "--json", "-")
    ops = {(op["graph"], op["op"]) for op in json.loads(done.stdout)["ops"]}
    assert {("encoder", "MUL_MAT"), ("decoder", "FLASH_ATTN_EXT")} <= ops


def test_a_device_that_the_build_lacks_is_refused(seeded):
    with pytest.raises(voxrt.BackendError, match="no 'tpu' provider here, only cpu"):
        voxrt.load(seeded["ggml-int8"], provider="tpu")


def test_damaged_graphs_and_files_give_errors_and_never_crash(seeded):
    """In a process of its own, since ggml would abort it."""
    script = ROOT / "tests" / "fuzz_ggml.py"
    done = subprocess.run(
        [sys.executable, script, seeded["ggml-int8"], "1500"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    refused, ran = np.array(done.stdout.split(), int)
    assert refused > 500 and ran > 50
