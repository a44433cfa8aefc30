"""Joins a bundle to its backend and its pipeline."""

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import voxrt.manifest as schema
from voxrt.audio.vad import VadGraph
from voxrt.backends import Backend, EngineOptions
from voxrt.backends.engines import ENGINES, open_backend
from voxrt.bundle import Bundle, damaged
from voxrt.catalog import DEFAULT_MODEL, locate_bundle
from voxrt.decoding.text import TextCursor, UncachedCursor
from voxrt.errors import OptionError, VoxrtError, one_line
from voxrt.model import Model
from voxrt.pipelines import lanes, own_graph, synchronous
from voxrt.pipelines.embedding import Embedder
from voxrt.pipelines.generation import Generator
from voxrt.pipelines.identification import ClassifierScorer
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.synchronous_speech import SynchronousSpeech
from voxrt.pipelines.windowed import PromptedScorer, WindowedSpeech

MAX_THREADS = 256
MAX_DEFAULT_THREADS = 8  # a decoder step is bound by memory, so more only adds waiting


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    threads: int | None = None,
    provider: str | None = None,
    time_ops: bool = False,
) -> Model:
    """Load a bundle folder, or a model in the cache by its name. Never downloads.

    threads: for inference. The default is the CPUs this process may use, at most 8.
    provider: where the bundle's engine runs it: an ONNX Runtime execution provider such as
        "cuda", or Core ML's compute units. Each target has a default.
    time_ops: have the engine time each operator, for `model.backend.op_times()`.
    """
    if threads is None:
        threads = default_threads()
    if not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads must be 1 to {MAX_THREADS}, not {threads}")
    bundle = Bundle.open(locate_bundle(model).absolute())
    bundle.verify()
    options = EngineOptions(threads=threads, provider=provider, time_ops=time_ops)
    try:
        if isinstance(bundle.manifest.pipeline, schema.FrameSynchronousSpeech):
            backend = open_backend(bundle.with_graphs(synchronous.GRAPHS), options)
        else:
            backend = open_backend(bundle, options)
        return Model(bundle, backend, _pipelines(bundle, backend, options), options)
    except (VoxrtError, MemoryError):
        raise
    except Exception as error:  # whatever NumPy or the tokenizer makes of the wrong file
        cause = f"its manifest does not fit its files ({one_line(error)})"
        raise damaged(bundle.folder, cause) from error


def _pipelines(bundle: Bundle, backend: Backend, options: EngineOptions) -> list[object]:
    graphs = bundle.manifest.graphs
    match info := bundle.manifest.pipeline:
        case schema.EncoderDecoderSpeech():
            info.tokens.check(int(graphs["decoder"].outputs["logits"].shape[-1]))
            capacity = graphs["decoder"].axes[schema.STEP_AXIS]
            recognizer = Recognizer(info, backend, capacity, bundle.path)
            vad = _vad(bundle, info.vad, options)
            speech = WindowedSpeech(recognizer, vad, _lane_opener(bundle, options))
            one_language = len(info.tokens.languages) == 1
            return [speech] if one_language else [speech, PromptedScorer(recognizer, vad)]
        case schema.FrameSynchronousSpeech():
            return [SynchronousSpeech(synchronous.FrameModel(info, backend, bundle.path))]
        case schema.LanguageIdentification():
            return [ClassifierScorer(info, backend, _vad(bundle, info.vad, options))]
        case schema.Embedding():
            return [Embedder(info, backend, bundle.path)]
        case schema.TextGeneration(text, frequencies):
            sizes = text.context, graphs["decoder"].axes[schema.STEP_AXIS], np.array(frequencies)
            return [Generator(text, lambda: TextCursor(backend.new_state(1), *sizes), bundle.path)]
        case schema.OwnModule():
            own = own_graph.OwnGraph(graphs[own_graph.GRAPH], backend)
            if (words := info.text) is None:
                return [own]
            return [
                own,
                Generator(words, lambda: UncachedCursor(own.logits, words.context), bundle.path),
            ]


def _lane_opener(bundle: Bundle, options: EngineOptions) -> Callable[[], Backend] | None:
    if (
        options.threads < lanes.LANES
        or options.time_ops
        or options.provider not in (None, "cpu")
        or not ENGINES[bundle.manifest.target].concurrent
        or bundle.size > lanes.LARGEST_BUNDLE_BYTES
    ):
        return None
    return partial(open_backend, bundle, replace(options, callers=lanes.LANES))


def _vad(bundle: Bundle, info: schema.VadInfo, options: EngineOptions) -> VadGraph:
    """The voice detector is tiny, and the same for every target."""
    from voxrt.backends.onnx import OnnxGraph

    return OnnxGraph(bundle.path(info.file), EngineOptions(threads=min(options.threads, 2))).run


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A container may see every CPU, and be allowed the time of only a few.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        usable = min(usable or 1, math.ceil(quota / period))
    return min(usable or 1, MAX_DEFAULT_THREADS)
