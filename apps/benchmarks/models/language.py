"""A language model beside llama.cpp and onnxruntime-genai.

The source folder holds their models, `NAME.gguf` files and `genai-NAME` folders, and `llama-bench`
is on the path. All take a prompt of 256 tokens, and then make 128.
"""

import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import voxrt
from benchmarks.models.jobs import THREADS, apart, elapsed_ms, median_ms, read_gb_per_s
from benchmarks.references import make_importable
from benchmarks.speech import recordings
from voxrt.arrays import log_softmax
from voxrt.bundle import Bundle
from voxrt.decoding.text import NO_MEMORY
from voxrt.pipelines.generation import Generator

HEADER = ["engine", "prefill tokens/s", "decode tokens/s", "time / memory limit", "perplexity"]
PROMPT, NEW_TOKENS = list(range(500, 756)), 128


def perplexity(model: voxrt.Model, speech: Path) -> float:
    """On the transcripts of the English clips, each from its start."""
    generator = model._pipeline(Generator)
    cursor, logprobs = generator.new_cursor(), []
    for recording in recordings(speech, "en"):
        *given, _ = tokens = generator.encode(recording.text)
        if given:
            cursor.start(0, NO_MEMORY)
            logits = cursor.step(0, [given], range(len(given))).logits[0]
            logprobs += log_softmax(logits)[range(len(given)), tokens[1:]].tolist()
    return float(np.exp(-np.mean(logprobs)))


def _own(bundle: Path, speech: Path) -> tuple[float, float, float]:
    model = voxrt.load(bundle, threads=THREADS)
    cursor = model._pipeline(Generator).new_cursor()

    def prefill() -> None:
        cursor.start(0, NO_MEMORY)
        cursor.step(0, [PROMPT], [len(PROMPT) - 1])

    def decode_per_s() -> float:
        generation = model.generate("Once upon a time", max_tokens=NEW_TOKENS)
        return 1e3 / elapsed_ms(lambda: generation.text) * len(generation.tokens)

    decoding = float(np.median([decode_per_s() for _ in range(5)]))
    return len(PROMPT) / median_ms(prefill) * 1e3, decoding, perplexity(model, speech)


def _llama(path: Path) -> list[float]:
    sizes = ["-p", str(len(PROMPT)), "-n", str(NEW_TOKENS), "-t", str(THREADS)]
    done = subprocess.run(
        ["llama-bench", "-m", path, *sizes, "-o", "json"], capture_output=True, check=True
    )
    return [float(np.median(test["samples_ts"])) for test in json.loads(done.stdout)]


def _genai(folder: Path) -> list[float]:
    make_importable()
    import voxrt.backends.onnx  # noqa: F401 (which turns telemetry off)

    # isort: split
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}})
    )
    model = genai.Model(config)

    def generate(prompt: list[int], count: int) -> None:
        settings, length = genai.GeneratorParams(model), len(prompt) + count
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()

    prefill_ms, decode_ms = (
        median_ms(lambda: generate(PROMPT, 1)),
        median_ms(lambda: generate(PROMPT[:4], NEW_TOKENS)),
    )
    return [len(PROMPT) / prefill_ms * 1e3, NEW_TOKENS / decode_ms * 1e3]


def run(peers: Path, bundles: Sequence[Path], speech: Path) -> Iterator[list[str]]:
    gb_per_s = apart(read_gb_per_s)
    for path in sorted(peers.glob("*.gguf")):
        yield [f"llama.cpp {path.stem}", *(f"{x:.0f}" for x in _llama(path)), "", ""]
    for path in sorted(peers.glob("genai-*")):
        yield [f"onnxruntime-{path.name}", *(f"{x:.0f}" for x in apart(_genai, path)), "", ""]
    for folder in bundles:
        (*speeds, quality), bundle = apart(_own, folder, speech), Bundle.open(folder)
        over = f"{gb_per_s * 1e9 / bundle.size / speeds[1]:.2f}"
        name = f"{bundle.manifest.target} {bundle.manifest.precision}"
        yield [name, *(f"{x:.0f}" for x in speeds), over, f"{quality:.1f}"]
