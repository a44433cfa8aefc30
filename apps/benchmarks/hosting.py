"""What an app that embeds voxrt would notice: stalls, the wait after a cancel, and leaks."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import voxrt
from benchmarks.speech import SAMPLE_RATE, Recording
from voxrt.arrays import Floats
from voxrt.audio.files import open_array
from voxrt_apps.profiler.replay import Replay

HEADER = ["measure", "result"]
HEARTBEAT_S, CANCELS, CYCLES = 0.005, 40, 200


def _longest_stalls_ms(name: str, threads: int, samples: Floats) -> tuple[float, float]:
    """Of a heartbeat on this thread: while the model loads, and while it transcribes."""
    capture, ready = Replay(open_array(samples, SAMPLE_RATE), SAMPLE_RATE), threading.Event()
    listener = voxrt.Listener(
        lambda: voxrt.load(name, threads=threads),
        device=capture,
        on_event=lambda event: ready.set() if isinstance(event, voxrt.Ready) else None,
    )
    capture.on_end = (ended := threading.Event()).set
    longest = [0.0, 0.0]
    with listener:
        while not ended.is_set():
            started, phase = time.perf_counter(), ready.is_set()
            time.sleep(HEARTBEAT_S)
            longest[phase] = max(longest[phase], time.perf_counter() - started - HEARTBEAT_S)
    return longest[0] * 1e3, longest[1] * 1e3


def _cancel_ms(model: voxrt.Model, samples: Floats, after_s: float) -> float:
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(model.transcribe, samples, cancel=(cancel := voxrt.Cancel()))
        time.sleep(after_s)
        started = time.perf_counter()
        cancel.set()
        assert job.result().cancelled
        return (time.perf_counter() - started) * 1e3


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def run(name: str, threads: int, spoken: list[Recording]) -> Iterator[list[str]]:
    samples = spoken[0].samples()
    loading_ms, live_ms = _longest_stalls_ms(name, threads, samples[: 60 * SAMPLE_RATE])
    yield [
        "longest stall of a 5 ms heartbeat",
        f"{live_ms:.0f} ms live, {loading_ms:.0f} ms loading",
    ]
    with voxrt.load(name, threads=threads) as model:
        waits = [_cancel_ms(model, np.tile(samples, 4), s) for s in np.linspace(0.01, 1.5, CANCELS)]
    yield [
        f"cancel, {CANCELS} times",
        f"median {np.median(waits):.0f} ms, longest {max(waits):.0f} ms",
    ]
    sizes = []
    for _ in range(CYCLES):
        with voxrt.load(name, threads=threads) as model:
            model.transcribe(voxrt.SAMPLE)
        sizes.append(_resident_mb())
    quarters = ", ".join(f"{np.median(part):.0f}" for part in np.array_split(sizes, 4))
    yield [f"memory through {CYCLES} loads and closes", f"{quarters} MB by quarter"]
