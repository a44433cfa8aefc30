"""Runs voxrt beside its peers, and prints Markdown tables. See docs/performance.md."""

import argparse
import statistics
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

import voxrt
from benchmarks import hosting, local_agreement, soak
from benchmarks.engines import PEER_MODELS, Setup, Worker, run_livekit
from benchmarks.speech import SAMPLE_RATE, Recording, error_rate, recordings
from benchmarks.tables import print_table
from benchmarks.worker import MODES
from voxrt.audio.files import open_array
from voxrt_apps.commands.model_options import ensure_bundle
from voxrt_apps.profiler.machine import describe_machine, peak_memory_mb
from voxrt_apps.profiler.replay import replay
from voxrt_apps.profiler.report import WordDelay
from voxrt_apps.profiler.words import WordClock

_GROUPS = {"clips": "en", "multi": "multi", "long": "long"}
_COLD_STARTS = 5


def recorded(setup: Setup, engines: list[str], title: str, spoken: list[Recording]) -> None:
    """The engines take turns on each file, so that a change in the machine's load hits them all."""
    texts: dict[str, list[str]] = {engine: [] for engine in engines}
    seconds, audio_s = dict.fromkeys(engines, 0.0), 0.0
    with ExitStack() as stack:
        workers = {e: stack.enter_context(closing(Worker(setup, e))) for e in engines}
        for worker in workers.values():  # the warm-up
            worker.transcribe(spoken[0].samples()[: 10 * SAMPLE_RATE], "en", times=False)
        for recording in spoken:
            samples = recording.samples()
            audio_s += len(samples) / SAMPLE_RATE
            for engine, worker in workers.items():
                long = len(samples) > 30 * SAMPLE_RATE  # peers need times to find their next window
                segments, elapsed_s = worker.transcribe(samples, recording.language, times=long)
                texts[engine].append("".join(text for _, text in segments))
                seconds[engine] += elapsed_s
        print_table(
            f"{title}: {len(spoken)} files, {audio_s:.0f} s",
            ["engine", "ms a file", "x real time", "time / voxrt's", "error %", "peak MB"],
            (
                [
                    engine,
                    f"{seconds[engine] / len(spoken) * 1e3:.0f}",
                    f"{audio_s / seconds[engine]:.1f}",
                    f"{seconds[engine] / seconds['voxrt']:.2f}",
                    f"{error_rate(spoken, texts[engine]):.1f}",
                    f"{worker.peak_memory_mb():.0f}",
                ]
                for engine, worker in workers.items()
            ),
        )


def cold_start(setup: Setup, engines: list[str]) -> None:
    rounds = [[setup.cold_start_s(e, voxrt.SAMPLE) for e in engines] for _ in range(_COLD_STARTS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    rows = ([engine, f"{median:.2f}"] for engine, median in zip(engines, medians, strict=True))
    print_table(f"start: launch to text, median of {_COLD_STARTS}", ["engine", "s"], rows)


def live(setup: Setup, peers: list[str], livekit: str | None, spoken: list[Recording]) -> None:
    def row(name: str, delays: list[WordDelay], texts: list[str], *more: str) -> list[str]:
        shown, committed = zip(*((word.shown_s, word.committed_s) for word in delays), strict=True)
        figures = [np.median(shown), np.median(committed), np.percentile(committed, 95)]
        return [name, *(f"{f:.2f}" for f in figures), f"{error_rate(spoken, texts):.1f}", *more]

    model = voxrt.load(setup.bundle, threads=setup.threads)
    model.transcribe(voxrt.SAMPLE)
    runs = [
        replay(model, open_array(r.samples(), SAMPLE_RATE), r.words(), language=r.language)
        for r in spoken
    ]
    peak_mb = peak_memory_mb()
    silence = 1e-3 * np.random.default_rng(0).standard_normal(10 * SAMPLE_RATE, np.float32)
    idle, _ = replay(model, open_array(silence, SAMPLE_RATE), [])
    cores = statistics.fmean(result.cores_speaking or 0 for result, _ in runs)
    rows = [
        row(
            "voxrt",
            [word for result, _ in runs for word in result.words],
            [text for _, text in runs],
            f"{cores:.2f} speaking, {idle.cores_silent:.3f} silent",
            f"{peak_mb:.0f}",
        )
    ]

    def peer_row(name: str, clocks: list[WordClock], memory: str = "") -> list[str]:
        delays = [d for c, r in zip(clocks, spoken, strict=True) for d in c.delays(r.words())]
        return row(name, delays, [clock.text for clock in clocks], "", memory)

    for peer in peers:
        with closing(Worker(setup, peer)) as worker:
            worker.transcribe(spoken[0].samples()[: 5 * SAMPLE_RATE], "en", times=True)
            clocks = [local_agreement.run(worker, r.samples(), r.language) for r in spoken]
            rows.append(
                peer_row(f"LocalAgreement-2, {peer}", clocks, f"{worker.peak_memory_mb():.0f}")
            )
    if livekit:
        rows.append(peer_row("WhisperLiveKit", [run_livekit(livekit, setup, r) for r in spoken]))
    header = ["engine", "shown p50 s", "committed p50 s", "p95 s", "WER %", "cores", "peak MB"]
    print_table(f"live: {', '.join(r.path.name for r in spoken)}", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("work", nargs="+", choices=[*_GROUPS, "start", "live", "soak", "hosting"])
    add("--speech", type=Path, required=True, help="a folder with manifest.tsv and the audio")
    add("--model", default="whisper-base")
    add("--bundle", help="an export of it, in place of the default one")
    add("--mode", choices=MODES, default=MODES[0], help="for clips, multi and long")
    add("--threads", type=int, default=2)
    add("--peers", nargs="*", choices=PEER_MODELS, default=list(PEER_MODELS))
    add("--peers-folder", type=Path, default=Path("peers"), help="their converted models")
    add("--peers-python", default=sys.executable, help="the Python that has them installed")
    add("--livekit-python", help="a Python with whisperlivekit, to add it to the live run")
    add("--files", default=":", help="a slice of each group's files, such as ::4")
    arguments = parser.parse_args()

    bundle = str(ensure_bundle(arguments.bundle or arguments.model))
    setup = Setup(
        arguments.model,
        bundle,
        arguments.threads,
        arguments.peers_folder,
        arguments.peers_python,
        arguments.mode,
    )
    chosen = slice(*(int(part) if part else None for part in arguments.files.split(":")))
    print(f"{setup.model}, {setup.mode}, {setup.threads} threads, {describe_machine().cpu}")
    # Batching needs several windows.
    unbatched = ["voxrt", *(peer for peer in arguments.peers if not peer.endswith("batched"))]
    for work in arguments.work:
        spoken = recordings(arguments.speech, _GROUPS.get(work, "long"))[chosen]
        if work == "start":
            cold_start(setup, unbatched)
        elif work == "live":
            live(setup, unbatched[1:], arguments.livekit_python, spoken)
        elif work == "hosting":
            print_table("hosting", hosting.HEADER, hosting.run(setup.bundle, setup.threads, spoken))
        elif work == "soak":
            model = voxrt.load(setup.bundle, threads=setup.threads)
            print_table(
                "soak: one stream, two hours of speech", soak.HEADER, soak.run(model, spoken)
            )
        else:
            engines = ["voxrt", *arguments.peers] if work == "long" else unbatched
            recorded(setup, engines, work, spoken)


main()
