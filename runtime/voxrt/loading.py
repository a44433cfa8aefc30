"""Joins a bundle to its backend and its pipeline."""

import os
import zipfile

from voxrt.backends import EngineOptions
from voxrt.backends.engines import open_backend
from voxrt.bundle import Bundle, damaged
from voxrt.catalog import DEFAULT_MODEL, locate_bundle
from voxrt.errors import OptionError, VoxrtError
from voxrt.manifest import FrameSynchronousSpeech
from voxrt.pipelines import synchronous
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.speech import SpeechModel, SpeechPipeline
from voxrt.pipelines.synchronous_speech import SynchronousSpeech
from voxrt.pipelines.windowed import WindowedSpeech

MAX_THREADS = 256
MAX_DEFAULT_THREADS = 8  # a decoder step is bound by memory, so more only adds waiting


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    threads: int | None = None,
    provider: str | None = None,
    time_ops: bool = False,
) -> SpeechModel:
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
    bundle = Bundle.open(locate_bundle(model))
    bundle.verify()
    options = EngineOptions(threads=threads, provider=provider, time_ops=time_ops)
    try:
        return _assemble(bundle, options)
    except VoxrtError:
        raise
    except (KeyError, IndexError, ValueError, zipfile.BadZipFile) as error:
        raise damaged(bundle.folder, f"its manifest does not fit its files ({error})") from error


def _assemble(bundle: Bundle, options: EngineOptions) -> SpeechModel:
    info = bundle.manifest.pipeline
    pipeline: SpeechPipeline
    if isinstance(info, FrameSynchronousSpeech):
        backend = open_backend(bundle.with_graphs(synchronous.GRAPHS), options)
        pipeline = SynchronousSpeech(synchronous.FrameModel(info, backend, bundle.path))
        return SpeechModel(bundle, backend, pipeline, options)

    from voxrt.backends.onnx import OnnxGraph

    backend = open_backend(bundle, options)
    # The voice detector is tiny and the same for every target.
    vad = OnnxGraph(bundle.path(info.vad.file), EngineOptions(threads=min(options.threads, 2)))
    capacity = min(s.capacity for s in bundle.manifest.state.values() if s.kind == "cache")
    pipeline = WindowedSpeech(Recognizer(info, backend, capacity, bundle.path), vad.run)
    return SpeechModel(bundle, backend, pipeline, options)


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MAX_DEFAULT_THREADS)
