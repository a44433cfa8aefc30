"""The options of every command that runs a model, and getting that model ready."""

import argparse
import functools
import subprocess
import sys
from pathlib import Path

import voxrt
from voxrt.catalog import DEFAULT_MODEL, cache_folder, find_bundle, locate_bundle
from voxrt.pipelines.options import StreamArguments, TranscribeArguments
from voxrt_apps.commands.export import require_export_extra
from voxrt_apps.terminal import note

_FILE_ONLY = {
    "beam_size": 1,
    "temperature": 0.0,
    "seed": 0,
    "timestamp_tokens": False,
    "full_window": False,
    "no_vad": False,
}


def add_engine_options(parser: argparse.ArgumentParser, model: str = DEFAULT_MODEL) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", default=model, help="a name or a bundle folder (%(default)s)")
    add("--threads", type=int, metavar="N", help="for inference (the CPUs available, at most 8)")
    add("--provider", metavar="NAME", help="where the engine runs it, such as cuda or ane")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    add = parser.add_argument_group("recognition").add_argument
    add("-l", "--language", metavar="CODE", help="or several to choose from, as en,de (detected)")
    add("--language-model", metavar="M", help="another model to detect the language with")
    add("--translate", action="store_true", help="give the text in English")
    add("--prompt", default="", metavar="TEXT", help="names and terms to spell right")
    add("--script", help="for Indic Canary: native, mixed or romanised (native)")
    add("--delay-ms", type=int, metavar="MS", help="for Voxtral: 80 to 1200, or 2400 (480)")
    add("--word-times", action="store_true", help="give each word's time and confidence")

    add = parser.add_argument_group("recognition of recordings").add_argument
    add("--beam-size", type=int, metavar="N", help="search N alternatives (1)")
    add("--temperature", type=float, metavar="T", help="above 0, sample tokens at random (0)")
    add("--seed", type=int, metavar="N", help="for sampling (0)")
    add("--timestamp-tokens", action="store_true", help="let the model mark the segments")
    add("--full-window", action="store_true", help="pad each window to 30 s; slower")
    add("--no-vad", action="store_true", help="transcribe what does not seem to be speech too")
    parser.set_defaults(**_FILE_ONLY)


def stream_options(arguments: argparse.Namespace) -> StreamArguments:
    for name, default in _FILE_ONLY.items():
        if getattr(arguments, name) != default:
            raise voxrt.OptionError(f"--{name.replace('_', '-')} is for recordings, not live audio")
    return _common_options(arguments)


def transcribe_options(arguments: argparse.Namespace) -> TranscribeArguments:
    return {
        **_common_options(arguments),
        "beam_size": arguments.beam_size,
        "temperature": arguments.temperature,
        "seed": arguments.seed,
        "word_times": arguments.word_times,
        "timestamp_tokens": arguments.timestamp_tokens,
        "full_window": arguments.full_window,
        "vad": not arguments.no_vad,
    }


def codes(given: str | None) -> str | list[str] | None:
    return given.split(",") if given and "," in given else given


def _common_options(arguments: argparse.Namespace) -> StreamArguments:
    judge = arguments.language_model
    return {
        "language": codes(arguments.language),
        "language_model": judge and _load_once(judge, arguments.threads),
        "task": "translate" if arguments.translate else "transcribe",
        "prompt": arguments.prompt,
        "script": arguments.script,
        "delay_ms": arguments.delay_ms,
    }


@functools.cache
def _load_once(model: str, threads: int | None) -> voxrt.Model:
    return voxrt.load(ensure_bundle(model), threads=threads)


def ensure_bundle(model: str) -> Path:
    """The model's bundle. A known model is downloaded and exported on first use."""
    if folder := find_bundle(model):
        return folder
    require_export_extra(f"{model} is not in the cache yet, and exporting it")
    from filelock import FileLock

    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        # Whoever comes second waits, and then finds it there.
        turn = FileLock(cache_folder() / ".first-use.lock").acquire()
    except OSError as error:
        raise voxrt.ExportError(
            f"cannot write {model} to {cache_folder()}: {error.strerror}; "
            "set VOXRT_CACHE to a folder that can be written"
        ) from error
    with turn:
        return find_bundle(model) or _export(model)


def _export(model: str) -> Path:
    note(f"{model} is being used for the first time, so it is exported now.")
    # In a process of its own, which takes torch's memory and threads with it when it ends.
    command = [sys.executable, "-P", "-m", "voxrt_apps", "export", model]
    export = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    try:
        export.wait()
    finally:
        status = export.wait()  # after Ctrl-C, which it gets too, it has files to clear away
    if status < 0:
        raise voxrt.ExportError(f"the export was killed by signal {-status}; check the free memory")
    if status:
        raise SystemExit(status)  # it has said why
    return locate_bundle(model)


def load_model(arguments: argparse.Namespace) -> voxrt.Model:
    folder = ensure_bundle(arguments.model)
    return voxrt.load(folder, threads=arguments.threads, provider=arguments.provider)
