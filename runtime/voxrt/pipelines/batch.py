"""Reads many windows of speech at once, each retried until it reads well."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from voxrt.audio.windows import Window
from voxrt.decoding.cursor import Cursor, Memory
from voxrt.decoding.loop import decode_steps
from voxrt.decoding.search import Search
from voxrt.pipelines.language import LanguageEvidence
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.reading import Reading, read
from voxrt.pipelines.recognizer import Recognizer
from voxrt.results import Segment, Word, join_text
from voxrt.text.words import group_segments, is_spoken

BATCH_ROWS = 8
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
MIN_SPLIT_S = 4.0  # with less speech than this, halves would lack context
MAX_SPLITS = 3


@dataclass(eq=False)
class Language:
    """A recording's. The first batch to need it settles it, on as many windows as that takes."""

    evidence: LanguageEvidence
    unheard: deque["Job"] = field(default_factory=deque)
    turn: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Job:
    window: Window
    language: Language
    splits: int = 0
    memory: Memory | None = None
    readings: list[Reading] = field(default_factory=list)
    halves: list["Job"] = field(default_factory=list)
    found: list[Segment] | None = None

    @property
    def segments(self) -> list[Segment] | None:
        """None until it is done."""
        if not self.halves:
            return self.found
        first, second = (half.segments for half in self.halves)
        return None if first is None or second is None else first + second


class Batch:
    """One decode loop, for one thread. A job's result does not depend on the others."""

    def __init__(self, recognizer: Recognizer, options: SpeechOptions) -> None:
        self._recognizer, self._options = recognizer, options
        self._context = recognizer.context(options.prompt)
        self._retries: deque[Job] = deque()
        self._running: dict[Search, Job] = {}

    def run(self, next_job: Callable[[], Job | None]) -> Iterator[bool]:
        """Until no job is running and `next_job` has none. After each step, it yields whether a
        job may have been finished."""

        def next_search(row: int) -> Search | None:
            job = self._retries.popleft() if self._retries else next_job()
            return self._start(job, cursor, row) if job else None

        beam_size = self._options.beam_size
        with self._recognizer.lent_cursor(max(BATCH_ROWS, beam_size)) as cursor:
            for finished in decode_steps(cursor, next_search, beam_size=beam_size):
                for search in finished:
                    self._judge(self._running.pop(search), search)
                yield bool(finished)

    def _encode(self, job: Job) -> Memory:
        if job.memory is None:
            log_mel = self._recognizer.front_end.log_mel(job.window.samples)
            full = self._options.full_window or bool(job.readings)
            job.memory = self._recognizer.encode(log_mel, full=full)
        return job.memory

    def _settle(self, language: Language, cursor: Cursor, row: int) -> str:
        with language.turn:
            while language.unheard and not language.evidence.settled:
                job = language.unheard.popleft()
                language.evidence = self._recognizer.weigh_language(
                    cursor,
                    self._encode(job),
                    job.window,
                    language.evidence,
                    self._options,
                    row=row,
                )
            language.unheard.clear()
            return language.evidence.best

    def _start(self, job: Job, cursor: Cursor, row: int) -> Search:
        options = self._options
        if (retry := len(job.readings)) >= 2:
            temperature = max(FALLBACK_TEMPERATURES[retry - 2], options.temperature)
            options = replace(
                options, temperature=temperature, beam_size=1, seed=options.seed + retry
            )
        search = self._recognizer.search(
            self._encode(job),
            self._settle(job.language, cursor, row),
            options,
            # A prompt can itself set off a loop, so the later retries go without.
            context=self._context if retry < 3 else (),
            allow_repeats=retry == 1,
        )
        self._running[search] = job
        return search

    def _judge(self, job: Job, search: Search) -> None:
        """Accept a reading, or try again: in halves, at the full window, then by sampling."""
        if self._recognizer.heard_no_speech(search, job.window):
            job.found = []
            return
        reading = read(self._recognizer, search, job.window)
        job.readings.append(reading)
        ended = reading.ended
        if ended and not reading.skipped(self._options.task):
            self._finish(job, reading)
        elif job.window.speech_s >= MIN_SPLIT_S and job.splits < MAX_SPLITS:
            job.halves = [Job(half, job.language, job.splits + 1) for half in job.window.halves()]
            self._retries.extendleft(reversed(job.halves))
        elif len(job.readings) == 1:
            job.memory = job.memory if self._options.full_window else None
            self._retries.appendleft(job)
        elif not ended and len(job.readings) < 2 + len(FALLBACK_TEMPERATURES):
            self._retries.appendleft(job)
        else:
            self._finish(job, max(job.readings, key=lambda reading: reading.merit))

    def _finish(self, job: Job, reading: Reading) -> None:
        job.memory, job.readings = None, []
        if not is_spoken(join_text(reading.words)):
            job.found = []
        elif self._options.timestamp_tokens:
            job.found = self._stamped_segments(reading, job.window)
        else:
            job.found = group_segments(reading.words, keep_words=self._options.word_times)

    def _stamped_segments(self, reading: Reading, window: Window) -> list[Segment]:
        """The segments that the model marked out with its timestamp tokens."""
        assert self._recognizer.ids.timestamps
        first = self._recognizer.ids.timestamps.first
        stamps = [
            (index, min((token - first) * self._recognizer.frame_s, window.duration_s))
            for index, token in enumerate(reading.tokens)
            if token >= first
        ]
        stamps.append((len(reading.tokens), window.duration_s))
        segments = []
        for (opens, start_s), (closes, end_s) in zip(stamps[::2], stamps[1::2], strict=False):
            start, end = round(window.start_s + start_s, 3), round(window.start_s + end_s, 3)
            words = tuple(
                _clipped(word, start, end)
                for word, span in zip(reading.words, reading.spans, strict=True)
                if opens < span.start < closes
            )
            if words:
                kept = words if self._options.word_times else ()
                segments.append(Segment(join_text(words), start, end, kept))
        return segments


def _clipped(word: Word, start: float, end: float) -> Word:
    return replace(word, start=min(max(word.start, start), end), end=min(max(word.end, start), end))
