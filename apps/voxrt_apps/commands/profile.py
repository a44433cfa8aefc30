"""voxrt profile"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, cast

import voxrt
from voxrt import OptionError
from voxrt.pipelines.options import TranscribeArguments
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.model_options import (
    add_model_options,
    ensure_bundle,
    stream_options,
    transcribe_options,
)
from voxrt_apps.output import Output
from voxrt_apps.terminal import DONE, FAILED, note, progress_bar, report

if TYPE_CHECKING:
    from voxrt_apps.profiler import Report

MAX_REFERENCE_BYTES = 4 * 2**20  # about 70 hours of speech


def register(add_command: AddCommand) -> None:
    summary = "measure where the time goes"
    parser = add_command("profile", help=summary, description=summary)
    add = parser.add_argument
    add("input", nargs="?", help="audio, an image, a prompt or an .npz; or a run saved as .json")
    add("--runs", type=int, metavar="N", help="after the warm-up (as many as fit 5 s)")
    add("--live", action="store_true", help="replay at the pace of speech, and time each word")
    add("--reference", type=Path, metavar="FILE", help="the true text, for the word error rate")
    add("--ops", action="store_true", help="add the engine's time for each operator")
    add("--json", metavar="FILE", help="save the run; - prints it in place of the tables")
    add("--trace", metavar="FILE", help="write a timeline for Perfetto")
    add("--html", metavar="FILE", help="write a page with plots")
    add("--baseline", metavar="MODEL|RUN", help="compare with another model, or a saved run")
    add("--threshold", type=float, metavar="PERCENT", help="fail if this much slower than it")
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from voxrt_apps import profiler

    _check_usage(arguments)
    with ExitStack() as stack:
        # Opened first, so that a bad path costs no measurement.
        outputs = {
            kind: stack.enter_context(Output(None if path == "-" else Path(path)))
            for kind in ("json", "trace", "html")
            if (path := getattr(arguments, kind))
        }
        baseline = None
        if _is_saved(arguments.baseline):
            baseline = profiler.Report.load(arguments.baseline)
        elif arguments.baseline:
            # In a process of its own, so that each peak of memory is one model's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                baseline = pool.submit(_measure, arguments, arguments.baseline).result()
        if _is_saved(arguments.input):
            current = profiler.Report.load(arguments.input)
        else:
            current = _measure(arguments, arguments.model)
        if "json" in outputs:  # saved at once, in case the two runs turn out not to compare
            outputs["json"].write(current.to_json())
            outputs["json"].has_results = True
        comparison = profiler.compare(baseline, current) if baseline else None
        if "trace" in outputs:
            outputs["trace"].write(profiler.to_trace(current))
        if "html" in outputs:
            outputs["html"].write(profiler.to_html(current, comparison))
    if "-" not in (arguments.json, arguments.trace, arguments.html):
        print(profiler.to_text(current, comparison), end="")
    if comparison is None:
        return DONE
    for caveat in comparison.caveats:
        note(f"Note that {caveat}")
    worse = [] if arguments.threshold is None else comparison.regressions(arguments.threshold)
    for change in worse:
        report(
            f"{change.name} rose {change.percent:.1f}%, over the {arguments.threshold:g}% allowed"
        )
    return FAILED if worse else DONE


def _is_saved(name: str | None) -> bool:
    return name is not None and name.lower().endswith(".json")


def _check_usage(arguments: argparse.Namespace) -> None:
    if arguments.threshold is not None and not (arguments.baseline and arguments.threshold >= 0):
        raise OptionError("--threshold takes a percentage of 0 or more, and needs a --baseline")
    if _is_saved(arguments.input) and arguments.baseline and not _is_saved(arguments.baseline):
        raise OptionError("a saved run can only be compared with another saved run")
    read = [arguments.input, arguments.reference, arguments.baseline]
    taken = {Path(name).resolve() for name in read if name}
    for name in filter(None, (arguments.json, arguments.trace, arguments.html)):
        if (path := Path(name).resolve()) in taken:
            raise OptionError(f"{name} is named twice; give each output a file of its own")
        taken.add(path)


def _measure(arguments: argparse.Namespace, model: str) -> "Report":
    from voxrt_apps.profiler import profile

    options: TranscribeArguments = transcribe_options(arguments)
    if arguments.live:
        options = cast(TranscribeArguments, stream_options(arguments))
    reference = _read_reference(arguments.reference) if arguments.reference else None
    folder = ensure_bundle(model)
    with progress_bar(f"Profiling {model}", 1.0, wanted=True) as show:
        return profile(
            folder,
            arguments.input,
            runs=arguments.runs,
            live=arguments.live,
            reference=reference,
            ops=arguments.ops,
            threads=arguments.threads,
            provider=arguments.provider,
            progress=show,
            **options,
        )


def _read_reference(path: Path) -> str:
    if path.stat().st_size > MAX_REFERENCE_BYTES:
        raise voxrt.VoxrtError(
            f"{path} is over {MAX_REFERENCE_BYTES} bytes; give a plain transcript"
        )
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise voxrt.VoxrtError(f"{path} is not UTF-8 text; save it as UTF-8") from error
