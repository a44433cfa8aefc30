"""voxrt transcribe and voxrt devices"""

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import voxrt
from voxrt import AudioError, OptionError
from voxrt.audio import files
from voxrt.audio.samples import MAX_CHANNELS, check_rate
from voxrt.audio.sources import Audio, named
from voxrt.text.formats import WRITERS
from voxrt_apps.commands import AddCommand, live
from voxrt_apps.commands.model_options import add_model_options, load_model, transcribe_options
from voxrt_apps.output import Output
from voxrt_apps.terminal import (
    DONE,
    FAILED,
    note,
    print_table,
    progress_bar,
    report,
)

_LONG_S = 60.0  # worth a progress bar
_LIVE_BLOCK_S = 0.04
_Job: TypeAlias = voxrt.Transcription | AudioError


def register(add_command: AddCommand) -> None:
    summary = "turn speech into text, from files, a pipe or the microphone"
    parser = add_command("transcribe", help=summary, description=summary)
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="files, or mic, or - for standard input")
    add("--sample", action="store_true", help="transcribe the short sample that comes with voxrt")
    add("-f", "--format", choices=WRITERS, help="(from the extension of -o, or else text)")
    add("-o", "--output", metavar="PATH", help="a file, or a folder for one file per input")
    add("--device", help="the microphone: a number or part of a name from `voxrt devices`")
    add_model_options(parser)
    add = parser.add_argument_group("standard input").add_argument
    add("--rate", "--sample-rate", type=int, metavar="HZ", help="it is raw PCM at this rate")
    add("--channels", type=int, metavar="N", help="of raw PCM (1)")
    add("--encoding", choices=files.RAW_ENCODINGS, help="of raw PCM (s16le)")
    add("--live", action="store_true", help="show text as the audio arrives, as for mic")
    parser.set_defaults(run=run)

    summary = "list the microphones"
    add_command("devices", help=summary, description=summary).set_defaults(run=list_devices)


def list_devices(arguments: argparse.Namespace) -> int:
    found = voxrt.devices()
    if not found:
        raise voxrt.MicrophoneError("no microphone was found; plug one in")
    print_table([(str(device.index), device.name) for device in found])
    return DONE


def run(arguments: argparse.Namespace) -> int:
    inputs = [*arguments.inputs, *[str(voxrt.SAMPLE)] * arguments.sample]
    _check_usage(arguments, inputs)
    by_extension = {writer.extension: name for name, writer in WRITERS.items()}
    implied = by_extension.get(Path(arguments.output or "").suffix.lower())
    arguments.format = arguments.format or implied or "text"
    plan = _plan_outputs(arguments, inputs, one_file=implied is not None)
    if inputs == ["mic"]:
        return live.from_microphone(arguments, next(iter(plan)))
    if arguments.live:
        opener = partial(_open_standard_input, arguments, _LIVE_BLOCK_S)
        return live.from_source(arguments, opener, next(iter(plan)))

    jobs, status = _jobs(arguments, inputs), DONE
    for path, names in plan.items():
        with Output(path) as output:
            _transcribe_all(arguments, jobs, names, output)
        status = status if output.complete else FAILED
    return status


def _jobs(arguments: argparse.Namespace, inputs: list[str]) -> Iterator[_Job]:
    """One for each input. The model is not loaded before there is audio to give it."""
    for index, name in enumerate(inputs):
        try:
            source = _open_standard_input(arguments) if name == "-" else files.open_path(name)
        except AudioError as error:
            yield named(error, _label(name))
            continue
        rest: list[Audio] = [replace(source, name=_label(name)), *inputs[index + 1 :]]
        yield from load_model(arguments).transcribe_each(rest, **transcribe_options(arguments))
        return


def _label(name: str) -> str:
    return "standard input" if name == "-" else name


def _check_usage(arguments: argparse.Namespace, inputs: list[str]) -> None:
    if not inputs:
        raise OptionError("name an audio file, or mic, or - for standard input; or try --sample")
    if len(inputs) > 1 and ("mic" in inputs or "-" in inputs):
        raise OptionError("mic and - must be the only input; write ./mic for a file of that name")
    if arguments.device is not None and inputs != ["mic"]:
        raise OptionError("--device goes with mic")
    if (arguments.rate is not None or arguments.live) and inputs != ["-"]:
        raise OptionError("--rate and --live go with -, for standard input")
    if (arguments.channels is not None or arguments.encoding) and arguments.rate is None:
        raise OptionError("--channels and --encoding describe raw PCM; give its --rate too")
    if arguments.channels is not None and not 1 <= arguments.channels <= MAX_CHANNELS:
        raise OptionError(f"--channels must be 1 to {MAX_CHANNELS}, not {arguments.channels}")
    if inputs == ["-"] and sys.stdin.isatty():
        raise OptionError("standard input is a terminal; pipe audio in, or use mic")


def _plan_outputs(
    arguments: argparse.Namespace, inputs: list[str], *, one_file: bool
) -> dict[Path | None, list[str]]:
    """Each output, with the inputs that go into it. None is standard output."""
    given = None if arguments.output == "-" else arguments.output
    path = Path(given) if given else None
    plan: dict[Path | None, list[str]] = {path: inputs}
    several = len(inputs) > 1 and not one_file and path is not None and not path.exists()
    if path and (path.is_dir() or str(given).endswith(("/", "\\")) or several):
        extension = WRITERS[arguments.format].extension
        stems = ["stdin" if name == "-" else Path(name).stem for name in inputs]
        if len({stem.casefold() for stem in stems}) < len(stems):  # a.wav and a.mp3
            stems = [Path(name).name for name in inputs]
        if len({stem.casefold() for stem in stems}) < len(stems):
            raise OptionError("two inputs have the same name; send them to different folders")
        plan = {path / (stem + extension): [name] for stem, name in zip(stems, inputs, strict=True)}
    elif len(inputs) > 1 and arguments.format in ("srt", "vtt"):
        raise OptionError("subtitles need a file for each input; give -o a folder")
    sources = {Path(name).resolve() for name in inputs if name not in ("-", "mic")}
    for output in plan:
        if output and output.resolve() in sources:
            raise OptionError(f"{output} is an input, and would be lost; choose another output")
    return plan


def _transcribe_all(
    arguments: argparse.Namespace, jobs: Iterator[_Job], names: list[str], output: Output
) -> None:
    """A bad input is reported, and the others go on."""
    several = len(names) > 1
    records: list[str] = []  # JSON for several inputs is one array
    write = records.append if several and arguments.format == "json" else output.write
    try:
        for name in names:
            try:
                _transcribe(arguments, next(jobs), name, output, write, labelled=several)
            except AudioError as error:
                report(str(error))
                output.complete = False
    finally:
        if several and arguments.format == "json":
            output.write("[\n" + ",\n".join(record.rstrip() for record in records) + "\n]\n")


def _transcribe(
    arguments: argparse.Namespace,
    job: _Job,
    name: str,
    output: Output,
    write: Callable[[str], object],
    *,
    labelled: bool,
) -> None:
    if isinstance(job, AudioError):
        raise job
    writer = WRITERS[arguments.format](
        write, name if labelled or arguments.format != "text" else None
    )
    heard = False
    try:
        wanted = job.expected_s is None or job.expected_s >= _LONG_S
        with progress_bar(Path(_label(name)).name, job.expected_s, wanted=wanted) as show:
            for segment in job:
                heard = output.has_results = True
                writer.add(segment, job.language)
                show(job.done_s)
    finally:
        if heard or sys.exception() is None:
            writer.end(job.language, job.duration)
    if not heard:
        note(f"{_label(name)}: no speech was found")


def _open_standard_input(
    arguments: argparse.Namespace, block_s: float = files.BLOCK_S
) -> files.AudioSource:
    # Not sys.stdin: Python aborts if a thread is still reading that when it exits.
    stdin = io.BufferedReader(io.FileIO(0, closefd=False))
    if not stdin.peek(1):
        raise AudioError("it is empty; check the program that feeds it")
    if arguments.rate is None:
        try:
            return files.open_stream(stdin, block_s=block_s)
        except AudioError as error:
            raise AudioError(f"{error}, or --rate if it is raw PCM") from error
    if stdin.peek(4)[:4] in (b"RIFF", b"fLaC", b"OggS"):
        raise AudioError("it has a header and is not raw PCM; leave out --rate")
    layout = check_rate(arguments.rate), arguments.channels or 1, arguments.encoding or "s16le"
    return files.open_raw(stdin, *layout, block_s=block_s)
