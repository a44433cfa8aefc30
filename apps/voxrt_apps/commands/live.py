"""The live side of voxrt transcribe: the microphone, or standard input with --live."""

import argparse
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np

import voxrt
from voxrt import DeviceLost, Event, Overload, Ready, Update
from voxrt.arrays import Array
from voxrt.audio.files import AudioSource
from voxrt.audio.sources import named
from voxrt.text.formats import WRITERS, printable, to_json
from voxrt.text.words import Sentences
from voxrt_apps.commands.model_options import ensure_bundle, load_model, stream_options
from voxrt_apps.output import Output
from voxrt_apps.terminal import DONE, FAILED, note, report, stopping

_EVENT_NAMES = {Update: "text", Ready: "ready", Overload: "overload", DeviceLost: "device_lost"}
_MAX_WAITING_BLOCKS = 250


def from_microphone(arguments: argparse.Namespace, path: Path | None) -> int:
    options = stream_options(arguments)
    listener = voxrt.Listener(
        lambda: load_model(arguments), device=arguments.device, reconnect=False, **options
    )
    ensure_bundle(arguments.model)
    with Output(path) as output, listener, stopping(listener.stop):
        note(f"Listening to {listener.device_name}. Press Ctrl-C to finish.")
        started = time.monotonic()
        session = _Session(arguments, output if path else None, "mic")
        return session.run(listener, lambda: (listener.language, time.monotonic() - started))


def from_source(
    arguments: argparse.Namespace, open_source: Callable[[], AudioSource], path: Path | None
) -> int:
    options = stream_options(arguments)
    model = load_model(arguments)
    pipe = _Pipe(open_source, lambda rate: model.stream(sample_rate=rate, **options))
    with Output(path) as output, stopping(pipe.stop):
        return _Session(arguments, output if path else None, "-").run(pipe, pipe.summary)


class _Pipe:
    """Events for audio from a pipe. A full queue holds the writer back, so nothing is lost."""

    def __init__(
        self, open_source: Callable[[], AudioSource], open_stream: Callable[[int], voxrt.Stream]
    ) -> None:
        self._open_source, self._open_stream = open_source, open_stream
        self._blocks: queue.Queue[tuple[Array, int] | Exception | None]
        self._blocks = queue.Queue(_MAX_WAITING_BLOCKS)
        self._stream: voxrt.Stream | None = None
        self._read_s = 0.0
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True

    def summary(self) -> tuple[str | None, float]:
        return self._stream.language if self._stream else None, self._read_s

    def __iter__(self) -> Iterator[Event]:
        threading.Thread(target=self._read, daemon=True).start()
        yield Ready()
        ending: Exception | None = None
        ended = False
        while not ended:
            ended = self._stopped
            items = [self._blocks.get() for _ in range(self._blocks.qsize())]
            if items and not isinstance(last := items[-1], tuple):
                ending, ended = last, True
            if blocks := [item for item in items if isinstance(item, tuple)]:
                samples, rate = np.concatenate([block for block, _ in blocks]), blocks[0][1]
                self._stream = self._stream or self._open_stream(rate)
                self._read_s += len(samples) / rate
                yield from self._stream.feed(samples)
            elif not ended:
                time.sleep(0.02)
        if self._stream:
            yield from self._stream.finish()
        if ending:
            raise (
                named(ending, "standard input") if isinstance(ending, voxrt.AudioError) else ending
            )

    def _read(self) -> None:
        try:
            layout = None
            for block, rate in self._open_source().blocks:
                if (layout := layout or (rate, block.shape[1])) != (rate, block.shape[1]):
                    raise voxrt.AudioError("its rate or channels changed; leave out --live")
                self._blocks.put((block, rate))
            self._blocks.put(None)
        except Exception as error:
            self._blocks.put(error)


class _Session:
    """Sends events to standard output, and finished sentences to a file or a subtitle format."""

    def __init__(self, arguments: argparse.Namespace, file: Output | None, name: str) -> None:
        self._format = arguments.format
        self._output = file or Output(None)
        self._name = None if self._format == "text" else name
        streams = self._format == "jsonl" or (self._format == "text" and not arguments.word_times)
        self._echo = file is not None or streams
        self._writes_segments = file is not None or not streams
        self._sentences = Sentences(keep_words=arguments.word_times)
        self._line_open = False

    def run(self, events: Iterable[Event], summary: Callable[[], tuple[str | None, float]]) -> int:
        write = self._output.write if self._writes_segments else lambda _: None
        self._writer = WRITERS[self._format](write, self._name)
        status = DONE
        with ExitStack() as stack:
            show = self._choose_display(stack)
            try:
                for event in events:
                    if isinstance(event, Update):
                        self._keep(event, summary()[0])
                    show(event)
                    if isinstance(event, Overload) and event.dropped_s:
                        report(f"{event.dropped_s:.1f} s of audio was lost; use a faster model")
                        status = FAILED
                    elif isinstance(event, DeviceLost):
                        report(event.message)
                        status = FAILED
            finally:
                language, duration_s = summary()
                self._keep(Update("", "", final=True), language)
                self._writer.end(language, round(duration_s, 3))
        return status

    def _choose_display(self, stack: ExitStack) -> Callable[[Event], None]:
        if not self._echo:
            return lambda _: None
        if self._format == "jsonl":
            return _print_event
        if sys.stdout.isatty():
            from voxrt_apps.captions import Captions

            return stack.enter_context(Captions()).show
        return self._print_committed

    def _keep(self, update: Update, language: str | None) -> None:
        for segment in self._sentences.add(update):
            self._output.has_results = True
            self._writer.add(segment, language)

    def _print_committed(self, event: Event) -> None:
        if isinstance(event, Update):
            text = printable(event.committed if self._line_open else event.committed.lstrip())
            self._line_open = self._line_open or bool(text)
            end = "\n" if event.final and self._line_open else ""
            self._line_open = self._line_open and not event.final
            print(text, end=end, flush=True)


def _print_event(event: Event) -> None:
    if type(event) in _EVENT_NAMES:
        print(to_json({"event": _EVENT_NAMES[type(event)], **asdict(event)}), flush=True)
