"""Voxtral's time for each 80 ms step, once the encoder's window is full."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile

import voxrt
from benchmarks.models.jobs import THREADS, apart, elapsed_ms, read_gb_per_s, use_torch
from voxrt.arrays import Floats
from voxrt.bundle import Bundle
from voxrt_apps.profiler.machine import peak_memory_mb

HEADER = ["engine", "ms a step", "when behind", "limit ms", "transformers / this", "peak MB"]
STEP, FILLING, TIMED = 1280, 190, 30


def _speech(steps: int) -> Floats:
    return np.resize(soundfile.read(voxrt.SAMPLE, dtype="float32")[0], steps * STEP)


def _own(bundle: Path) -> tuple[float, float, float | None]:
    stream = voxrt.load(bundle, threads=THREADS).stream()
    stream.feed(_speech(FILLING - TIMED))
    behind_ms = elapsed_ms(lambda: stream.feed(_speech(TIMED))) / TIMED
    times = [elapsed_ms(lambda x=x: stream.feed(x)) for x in np.split(_speech(TIMED), TIMED)]  # type: ignore[misc]
    return statistics.median(times), behind_ms, peak_memory_mb()


def _transformers(checkpoint: Path) -> tuple[float, float | None]:
    """In bfloat16, as it is published. Its encoder's window is still nearly empty."""
    import time

    import transformers

    from voxrt_exporters import weights
    from voxrt_exporters.families.voxtral_checkpoint import load_source

    torch, model = use_torch(), load_source(checkpoint)
    for module in model.modules():
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
        for name, tensor in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(weights.value(tensor).bfloat16()))
    model.tie_weights()
    extractor = transformers.VoxtralRealtimeFeatureExtractor()
    features = extractor(_speech(60), sampling_rate=16000, return_tensors="pt").input_features
    marks: list[float] = []
    model.lm_head.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    model.generate(
        torch.tensor([[1] + [32] * 38]), input_features=features.bfloat16(), num_delay_tokens=6
    )
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(marks)), peak_memory_mb()


def _bytes_a_step(bundle: Bundle) -> float:
    """The weights, but for a second table that is only looked up in, and the caches in use."""
    graphs, state = bundle.manifest.graphs, bundle.manifest.state
    table = int(graphs["embedding"].inputs["tokens"].below or 0) * int(
        graphs["decoder"].inputs["scales"].shape[1]
    )
    total = bundle.size - table * (bundle.manifest.target == "onnx")
    for graph, slots in (("chunk_encoder", 750), ("decoder", 32 + FILLING + TIMED // 2)):
        for info in (state[name] for name in graphs[graph].uses):
            total += info.heads * info.head_size * slots * np.dtype(info.dtype).itemsize
    return total


def run(checkpoint: Path, bundles: Sequence[Path], speech: Path) -> Iterator[list[str]]:
    gb_per_s, (theirs_ms, theirs_mb) = apart(read_gb_per_s), apart(_transformers, checkpoint)
    yield [
        "transformers, bf16",
        f"{theirs_ms:.0f}",
        "",
        f"({gb_per_s:.0f} GB/s)",
        "",
        f"{theirs_mb:.0f}",
    ]
    for folder in bundles:
        (step_ms, behind_ms, peak_mb), bundle = apart(_own, folder), Bundle.open(folder)
        figures = step_ms, behind_ms, _bytes_a_step(bundle) / gb_per_s / 1e6
        name = f"{bundle.manifest.target} {bundle.manifest.precision}"
        yield [name, *(f"{x:.0f}" for x in figures), f"{theirs_ms / step_ms:.1f}", f"{peak_mb:.0f}"]
