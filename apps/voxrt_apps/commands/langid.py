"""voxrt langid"""

import argparse
import queue
import threading
from dataclasses import asdict
from functools import cache

import voxrt
from voxrt import AudioError, LanguageSpan, OptionError, SpokenLanguage
from voxrt.arrays import Floats
from voxrt.audio.microphone import Microphone
from voxrt.audio.samples import Converter
from voxrt.listener import LOST_AFTER_S
from voxrt.pipelines.identification import LanguageStream
from voxrt.text.formats import printable, to_json
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.model_options import add_engine_options, codes, ensure_bundle, load_model
from voxrt_apps.terminal import DONE, FAILED, note, report, stopping


def register(add_command: AddCommand) -> None:
    summary = "say which language is spoken"
    parser = add_command("langid", help=summary, description=summary)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="audio files, or mic")
    add("-f", "--format", choices=["text", "jsonl"], default="text", help="(%(default)s)")
    add("--allowed", "-l", "--languages", metavar="CODES", help="choose among these, as en,de")
    add("--top", type=int, default=3, metavar="N", help="how many candidates to give (%(default)s)")
    add("--timeline", action="store_true", help="say where each language is spoken")
    add("--device", help="the microphone: a number or part of a name from `voxrt devices`")
    add_engine_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.inputs == ["mic"]:
        return _from_microphone(arguments)
    if "mic" in arguments.inputs or arguments.device is not None:
        raise OptionError("mic must be the only input, and --device goes with it")
    model, status = cache(lambda: load_model(arguments)), DONE
    for name in arguments.inputs:
        try:
            result = model().identify_language(
                name,
                allowed=codes(arguments.allowed),
                top=arguments.top,
                timeline=arguments.timeline,
            )
        except AudioError as error:
            report(str(error))
            status = FAILED
        else:
            _print_result(name, result, arguments.format, timeline=arguments.timeline)
    return status


def _print_result(name: str, result: SpokenLanguage, form: str, *, timeline: bool) -> None:
    if form == "jsonl":
        record = {"file": name, **asdict(result.best), **asdict(result)}
        left_out = {"cancelled"} if timeline else {"cancelled", "timeline"}
        print(to_json({k: v for k, v in record.items() if k not in left_out}), flush=True)
        return
    shown = (f"{x.language} ({x.name}) {x.probability:.1%}" for x in result.candidates)
    print(printable(f"{name}: {', '.join(shown) or 'unknown (no speech)'}"), flush=True)
    for span in result.timeline if timeline else ():
        _print_span(span, form)


def _print_span(span: LanguageSpan, form: str) -> None:
    text = (
        f"{span.start:9.1f} {span.end:7.1f}  {span.language} ({span.name}) {span.probability:.1%}"
    )
    print(to_json(asdict(span)) if form == "jsonl" else printable(text), flush=True)


def _from_microphone(arguments: argparse.Namespace) -> int:
    """A line for each stretch of speech as it ends, and at Ctrl-C the verdict on them all."""
    microphone = Microphone(arguments.device)
    ensure_bundle(arguments.model)
    blocks: queue.SimpleQueue[Floats] = queue.SimpleQueue()
    stop, lost, shown = threading.Event(), False, 0
    microphone.start(lambda samples: None if stop.is_set() else blocks.put(samples.copy()))
    try:
        with stopping(stop.set):
            note(f"Listening to {microphone.name}. Press Ctrl-C to finish.")
            model = load_model(arguments)
            stream = LanguageStream(
                model._scorer(), codes(arguments.allowed), arguments.top, timeline=True
            )
            converter = Converter(microphone.sample_rate, model.sample_rate)
            ended = False
            while not ended:
                try:
                    block = blocks.get(timeout=0 if stop.is_set() else LOST_AFTER_S)
                    stream.hear(converter.push(block.reshape(-1, microphone.channels)))
                except queue.Empty:
                    ended, lost = True, not stop.is_set()
                    stream.finish()
                for span in stream.spans[shown:]:
                    _print_span(span, arguments.format)
                shown = len(stream.spans)
    finally:
        if not lost:  # closing never returns if the sound server has hung
            microphone.close()
    _print_result("mic", stream.result(), arguments.format, timeline=False)
    if lost:
        raise voxrt.MicrophoneError(f"{microphone.name} stopped sending audio; reconnect it")
    return DONE
