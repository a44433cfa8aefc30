"""One engine in a process of its own. Runs in the peers' environment, so it imports no voxrt.

worker.py ENGINE MODEL THREADS         answers pickled requests on standard input
worker.py ENGINE MODEL THREADS FILE    transcribes one 16 kHz file, to time a cold start
"""

import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

Segments = list[tuple[float, str]]
"""Each segment's end time and text."""
Engine = Callable[[Any, str, bool], Segments]
"""Takes 16 kHz samples, the language, and whether segment times are needed."""
MODES = ("greedy", "detect", "beam", "words")
"""With the language given; detecting it; with five beams; and with word times."""
MODE = os.environ.get("BENCHMARK_MODE", MODES[0])
BEAMS, WORDS = 5 if MODE == "beam" else 1, MODE == "words"


def voxrt_engine(model: str, threads: int) -> Engine:
    import voxrt

    loaded = voxrt.load(model, threads=threads)

    def transcribe(samples: Any, language: str, _: bool) -> Segments:
        given = None if MODE == "detect" else language
        result = loaded.transcribe(samples, language=given, beam_size=BEAMS, word_times=WORDS)
        return [(segment.end, segment.text) for segment in result.segments]

    return transcribe


def openvino_engine(model: str, threads: int) -> Engine:
    import openvino_genai

    words = {"word_timestamps": True} if WORDS else {}
    pipeline = openvino_genai.WhisperPipeline(model, "CPU", INFERENCE_NUM_THREADS=threads, **words)

    def transcribe(samples: Any, language: str, times: bool) -> Segments:
        given = {} if MODE == "detect" else {"language": f"<|{language}|>"}
        result = pipeline.generate(
            samples, task="transcribe", return_timestamps=times, num_beams=BEAMS, **given, **words
        )
        return [(c.end_ts, c.text) for c in result.chunks] if times else [(0.0, result.texts[0])]

    return transcribe


def faster_whisper_engine(model: str, threads: int, *, batched: bool = False) -> Engine:
    import faster_whisper

    loaded = faster_whisper.WhisperModel(model, "cpu", compute_type="int8", cpu_threads=threads)
    runner = faster_whisper.BatchedInferencePipeline(loaded) if batched else loaded

    def transcribe(samples: Any, language: str, times: bool) -> Segments:
        segments, _ = runner.transcribe(
            samples,
            language=None if MODE == "detect" else language,
            beam_size=BEAMS,
            word_timestamps=WORDS,
            without_timestamps=batched or not times,
        )
        return [(segment.end, segment.text) for segment in segments]

    return transcribe


def whisper_cpp_engine(model: str, threads: int) -> Engine:
    from pywhispercpp.model import Model

    if MODE != "greedy":
        sys.exit("whisper.cpp is only timed greedily")
    loaded = Model(model, n_threads=threads, print_progress=False, redirect_whispercpp_logs_to=None)
    return lambda samples, language, _: [
        (segment.t1 / 100, " " + segment.text)
        for segment in loaded.transcribe(samples, language=language)
    ]


ENGINES: dict[str, Callable[[str, int], Engine]] = {
    "voxrt": voxrt_engine,
    "openvino": openvino_engine,
    "faster-whisper": faster_whisper_engine,
    "faster-whisper-batched": lambda *given: faster_whisper_engine(*given, batched=True),
    "whisper.cpp": whisper_cpp_engine,
}


def main(name: str, model: str, threads: str, file: str | None = None) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the engine prints stays out of the answers
    engine = ENGINES[name](model, int(threads))
    if file:
        import soundfile

        pickle.dump(engine(soundfile.read(file, dtype="float32")[0], "en", False), answers)
        answers.flush()
        return
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        started = time.perf_counter()
        segments = engine(*request)
        pickle.dump((segments, time.perf_counter() - started), answers)
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
