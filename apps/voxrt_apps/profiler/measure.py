"""Runs the measurements."""

import os
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from msgspec.structs import replace as amend
from numpy.typing import NDArray

import voxrt
from voxrt import OptionError, Transcript, timing
from voxrt.audio import files
from voxrt.backends import OpTime
from voxrt.catalog import DEFAULT_MODEL
from voxrt.pipelines.options import StreamArguments, TranscribeArguments
from voxrt.timing import Span
from voxrt_apps.profiler.machine import describe_machine, peak_memory_mb
from voxrt_apps.profiler.replay import replay
from voxrt_apps.profiler.report import Model, Report, Startup, Stats
from voxrt_apps.profiler.words import units, word_error_rate
from voxrt_apps.profiler.workloads import Given, workload

MAX_RUNS = 10_000
_AUTO_RUNS, _AUTO_S = (3, 50), 5.0  # with no count given: this many runs, for about this long
_COLD_START = (
    "import sys, voxrt; _, bundle, threads, provider = sys.argv;"
    "model = voxrt.load(bundle, threads=int(threads), provider=provider or None);"
    "{work}; print(flush=True)"
)
# Importing the profiler would add to the time, so speech does without.
_SPEECH_WORK = "model.transcribe(voxrt.SAMPLE)"
_OTHER_WORK = "from voxrt_apps.profiler.workloads import workload; workload(model).call(model)"


def profile_call(
    call: Callable[[], object],
    *,
    runs: int | None = None,
    audio_s: float | None = None,
    name: str = "a call",
    progress: Callable[[float], None] = lambda _: None,
) -> Report:
    """Time any function, with every stage that runs in it: voxrt's, and those that you mark with
    `voxrt.timing.stage`. One more call comes first, as the warm-up.

    runs: by default as many as fit 5 s, from 3 to 50.
    progress: called with the share done, 0..1.
    """
    if runs is not None and not 1 <= runs <= MAX_RUNS:
        raise OptionError(f"the number of runs must be 1 to {MAX_RUNS}, not {runs}")
    warm_up_s, _ = _run(call)
    runs = runs or min(max(int(_AUTO_S / warm_up_s), _AUTO_RUNS[0]), _AUTO_RUNS[1])
    results = []
    for done in range(runs):
        progress(done / runs)
        results.append(_run(call))
    return _summarise(name, audio_s, warm_up_s, results)


def profile(
    model: voxrt.Model | str | os.PathLike[str] = DEFAULT_MODEL,
    given: Given = None,
    *,
    sample_rate: int | None = None,
    runs: int | None = None,
    live: bool = False,
    reference: str | None = None,
    ops: bool = False,
    threads: int | None = None,
    provider: str | None = None,
    progress: Callable[[float], None] = lambda _: None,
    **options: Unpack[TranscribeArguments],
) -> Report:
    """Profile a model at its own work.

    model: a name or folder, loaded with `threads` and `provider`. For a model that is already
        loaded, the cold start and the load are not measured.
    given: audio, an image, a prompt or an .npz of inputs, as suits it. Each has a default.
    live: replay the audio once, at the pace of speech, and measure each word's delay. A word's
        end is taken from the model's own transcription of the whole recording.
    reference: the true text, for the word error rate.
    ops: add the engine's times for each operator, from one more run.
    options: as for `Model.transcribe`.
    """
    if reference is not None and not units(reference):
        raise OptionError("the reference has no words; give the text that is spoken")
    if live and runs is not None:
        raise OptionError("a live profile is one replay; leave out the number of runs")
    load_ms = cold_start_ms = None
    if isinstance(model, voxrt.Model):
        if threads or provider:
            raise OptionError("a loaded model keeps its own threads and provider; give its name")
        loaded = model
    else:
        started = time.perf_counter()
        loaded = voxrt.load(model, threads=threads, provider=provider)
        load_ms = _ms(time.perf_counter() - started)

    work = workload(loaded, given, sample_rate, **options)
    if (live or reference) and "transcribe" not in loaded.abilities:
        raise OptionError("a live profile and a reference are for models that transcribe")
    if live:
        audio = voxrt.SAMPLE if given is None else given
        report = _profile_live(loaded, audio, sample_rate, work.name, progress, options)
    else:
        latest: deque[object] = deque(maxlen=1)
        report = profile_call(
            lambda: latest.append(work.call(loaded)), runs=runs, name=work.name, progress=progress
        )
        if isinstance(result := latest[0], Transcript):
            factor = _real_time_factor(report.total.p50 / 1e3, result.duration)
            report = amend(
                report, audio_s=result.duration, real_time_factor=factor, text=result.text
            )

    # These come last, so that they add nothing to the peak memory.
    op_times: list[OpTime] = []
    if ops:
        traced = voxrt.load(
            loaded.bundle.folder, threads=loaded.threads, provider=loaded.provider, time_ops=True
        )
        work.call(traced)
        op_times = sorted(traced.backend.op_times(), key=lambda op: -op.total_ms)
    if load_ms is not None:
        cold_start_ms = _cold_start_ms(loaded)
    manifest = loaded.bundle.manifest
    return amend(
        report,
        model=Model(
            manifest.source.name,
            manifest.target,
            manifest.precision,
            loaded.backend.description,
            loaded.threads,
        ),
        startup=Startup(cold_start_ms, load_ms, report.startup.warm_up),
        wer=None if reference is None else word_error_rate(reference, report.text or ""),
        ops=op_times,
    )


def _profile_live(
    model: voxrt.Model,
    audio: str | os.PathLike[str] | NDArray[Any],
    sample_rate: int | None,
    name: str,
    progress: Callable[[float], None],
    options: TranscribeArguments,
) -> Report:
    stream_options = cast(StreamArguments, options)
    model.stream(**stream_options)  # refuses the options that are for recordings alone
    warm_up_s, _ = _run(lambda: model.transcribe(voxrt.SAMPLE))
    whole = model.transcribe(audio, sample_rate=sample_rate, word_times=True, **stream_options)
    spoken = [word for segment in whole.segments for word in segment.words]
    if isinstance(audio, str | os.PathLike):
        source = files.open_path(audio)
    else:
        source = files.open_array(audio, sample_rate or model.sample_rate)
    results = []

    def show(done_s: float) -> None:
        progress(min(done_s / max(whole.duration, 1), 1))

    run = _run(lambda: results.append(replay(model, source, spoken, show, **stream_options)))
    report = _summarise(name, whole.duration, warm_up_s, [run])
    busy_s = sum(span.duration_s for span in run[1])
    factor = _real_time_factor(busy_s, whole.duration)
    return amend(report, real_time_factor=factor, live=results[0][0], text=results[0][1])


def _run(call: Callable[[], object]) -> tuple[float, list[Span]]:
    with timing.record() as spans:
        started = time.perf_counter()
        call()
        elapsed_s = time.perf_counter() - started
    return max(elapsed_s, 1e-9), [
        replace(
            span, start_s=round(span.start_s - started, 7), duration_s=round(span.duration_s, 7)
        )
        for span in spans
    ]


def _summarise(
    name: str, audio_s: float | None, warm_up_s: float, runs: Sequence[tuple[float, list[Span]]]
) -> Report:
    by_stage: defaultdict[str, list[Span]] = defaultdict(list)
    for _, spans in runs:
        for span in spans:
            by_stage[span.stage].append(span)
    stages = {stage: Stats.of([s.duration_s for s in spans]) for stage, spans in by_stage.items()}
    total = Stats.of([elapsed_s for elapsed_s, _ in runs])
    tokens = sum(span.tokens for span in by_stage["step"])
    return Report(
        input=name,
        audio_s=audio_s,
        model=None,
        machine=describe_machine(),
        startup=Startup(None, None, _ms(warm_up_s)),
        total=total,
        runs_ms=[_ms(elapsed_s) for elapsed_s, _ in runs],
        stages=stages,
        real_time_factor=_real_time_factor(total.p50 / 1e3, audio_s),
        tokens_per_s=round(tokens / stages["step"].total * 1e3, 1) if tokens else None,
        peak_memory_mb=peak_memory_mb(),
        timeline=runs[-1][1],
    )


def _cold_start_ms(model: voxrt.Model) -> float:
    arguments = [str(model.bundle.folder), str(model.threads), model.provider or ""]
    script = _COLD_START.format(
        work=_SPEECH_WORK if "transcribe" in model.abilities else _OTHER_WORK
    )
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-P", "-c", script, *arguments], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout is not None
        if not child.stdout.readline():
            raise voxrt.VoxrtError("the process that times a cold start failed; see above")
        return _ms(time.perf_counter() - started)


def _real_time_factor(busy_s: float, audio_s: float | None) -> float | None:
    return round(busy_s / audio_s, 5) if audio_s else None


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 3)
