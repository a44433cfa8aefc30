"""Starts the workers and talks to them. Linux only."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import worker
from benchmarks.speech import Recording
from voxrt import SAMPLE
from voxrt.arrays import Floats
from voxrt_apps.profiler.machine import peak_memory_mb
from voxrt_apps.profiler.words import WordClock

PEER_MODELS = {
    "openvino": "openvino-{}",
    "faster-whisper": "faster-{}",
    "faster-whisper-batched": "faster-{}",
    "whisper.cpp": "ggml-{}.bin",
}
"""Each peer's model within the peers' folder, for a name such as whisper-base."""

# OpenVINO's telemetry is off when CI is set, and ONNX Runtime's with the other.
_ENVIRONMENT = {**os.environ, "CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Setup:
    model: str
    bundle: str
    """voxrt's export of it."""
    threads: int
    peers_folder: Path
    peers_python: str
    mode: str

    def command(self, engine: str) -> list[str]:
        python, model = sys.executable, self.bundle
        if engine in PEER_MODELS:
            python = self.peers_python
            model = str(self.peers_folder / PEER_MODELS[engine].format(self.model))
            if not Path(model).exists():
                sys.exit(f"{model} is missing; docs/performance.md says how to make it")
        return [python, "-P", worker.__file__, engine, model, str(self.threads)]

    def cold_start_s(self, engine: str, file: Path) -> float:
        """From launch to text. voxrt runs as its command does."""
        command = [*self.command(engine), str(file)]
        if engine == "voxrt":
            command = [sys.executable, "-m", "voxrt_apps", "transcribe", str(file), "-l", "en"]
            command += ["--model", self.bundle, "--threads", str(self.threads)]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=_ENVIRONMENT) as process:
            assert process.stdout is not None
            if not process.stdout.read(1):
                sys.exit(f"{engine} gave no text")
            return time.perf_counter() - started


def run_livekit(python: str, setup: Setup, recording: Recording) -> WordClock:
    from voxrt_exporters.checkpoint import find_checkpoint  # imports torch

    checkpoint = find_checkpoint(setup.model, None).folder
    script = Path(__file__).with_name("livekit_worker.py")
    given = [script, checkpoint, SAMPLE, recording.language, recording.path]
    environment = _ENVIRONMENT | {"OMP_NUM_THREADS": str(setup.threads)}
    output = subprocess.check_output([python, "-P", *map(str, given)], env=environment, text=True)
    clock, count = WordClock(), 0
    for line in output.splitlines():
        if line.startswith("["):
            now_s, committed, tentative = json.loads(line)
            words = committed.split()  # it gives the whole text each time, respaced
            clock.note(now_s, "".join(f" {word}" for word in words[count:]), f" {tentative}")
            count = max(count, len(words))
    return clock


class Worker:
    """Stopped between requests, so that its idle threads cannot slow another engine."""

    def __init__(self, setup: Setup, engine: str) -> None:
        pipe = subprocess.PIPE
        environment = _ENVIRONMENT | {"BENCHMARK_MODE": setup.mode}
        self._process = subprocess.Popen(
            setup.command(engine), stdin=pipe, stdout=pipe, env=environment
        )

    def transcribe(
        self, samples: Floats, language: str, *, times: bool
    ) -> tuple[worker.Segments, float]:
        """The segments, and the seconds that the engine took."""
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        process.send_signal(signal.SIGCONT)
        pickle.dump((samples, language, times), process.stdin)
        process.stdin.flush()
        answer: tuple[worker.Segments, float] = pickle.load(process.stdout)
        process.send_signal(signal.SIGSTOP)
        return answer

    def peak_memory_mb(self) -> float | None:
        return peak_memory_mb(self._process.pid)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
