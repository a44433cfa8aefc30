"""Transcribes recorded speech: many windows at once, each retried until it reads well."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from voxrt.audio.windows import Window
from voxrt.decoding.cursor import Memory
from voxrt.decoding.loop import decode
from voxrt.decoding.search import Search
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.reading import Reading, read
from voxrt.pipelines.recognizer import Recognizer
from voxrt.results import Segment, Word, join_text
from voxrt.text.words import group_segments, is_spoken

BATCH_ROWS = 8
LANGUAGE_WINDOWS = 8  # at most this many are heard before a language is chosen
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
MIN_SPLIT_S = 4.0  # with less speech than this, halves would lack context
MAX_SPLITS = 3


@dataclass(eq=False)
class _Job:
    window: Window
    splits: int = 0
    memory: Memory | None = None
    readings: list[Reading] = field(default_factory=list)
    segments: list[Segment] | None = None
    """Set when the job is done."""


class RecordedTranscriber:
    """Iterating yields each window's segments, in order, with the time reached."""

    def __init__(
        self, recognizer: Recognizer, windows: Iterator[Window], options: SpeechOptions
    ) -> None:
        self._recognizer = recognizer
        self._windows = windows
        self._options = options
        self.evidence = recognizer.check(options)
        self._context = recognizer.context(options.prompt)
        self._cursor = recognizer.new_cursor(max(BATCH_ROWS, options.beam_size))
        self._jobs: deque[_Job] = deque()  # in the order of the audio, until given out
        self._waiting: deque[_Job] = deque()
        self._running: dict[Search, _Job] = {}

    @property
    def language(self) -> str | None:
        return self.evidence.result

    def __iter__(self) -> Iterator[tuple[list[Segment], float]]:
        self._detect_language()
        for search in decode(self._cursor, self._next_search, beam_size=self._options.beam_size):
            self._judge(self._running.pop(search), search)
            while self._jobs and (segments := self._jobs[0].segments) is not None:
                window = self._jobs.popleft().window
                yield segments, window.start_s + window.duration_s

    def _detect_language(self) -> None:
        while not self.evidence.settled and len(self._jobs) < LANGUAGE_WINDOWS:
            if (job := self._take_window()) is None:
                return
            self.evidence = self._recognizer.weigh_language(
                self._cursor, self._encode(job), job.window, self.evidence, self._options
            )

    def _take_window(self) -> _Job | None:
        if (window := next(self._windows, None)) is None:
            return None
        job = _Job(window)
        self._jobs.append(job)
        self._waiting.append(job)
        return job

    def _encode(self, job: _Job) -> Memory:
        if job.memory is None:
            log_mel = self._recognizer.front_end.log_mel(job.window.samples)
            full = self._options.full_window or bool(job.readings)
            job.memory = self._recognizer.encode(log_mel, full=full)
        return job.memory

    def _next_search(self) -> Search | None:
        if not self._waiting and self._take_window() is None:
            return None
        job, options = self._waiting.popleft(), self._options
        if (retry := len(job.readings)) >= 2:
            temperature = max(FALLBACK_TEMPERATURES[retry - 2], options.temperature)
            options = replace(
                options, temperature=temperature, beam_size=1, seed=options.seed + retry
            )
        search = self._recognizer.search(
            self._encode(job),
            self.evidence.best,
            options,
            # A prompt can itself set off a loop, so the later retries go without.
            context=self._context if retry < 3 else (),
            allow_repeats=retry == 1,
        )
        self._running[search] = job
        return search

    def _judge(self, job: _Job, search: Search) -> None:
        """Accept a reading, or try again: in halves, at the full window, then by sampling."""
        if self._recognizer.heard_no_speech(search, job.window):
            job.segments = []
            return
        reading = read(self._recognizer, search, job.window)
        job.readings.append(reading)
        ended = reading.ended
        if ended and not reading.skipped(self._options.task):
            self._finish(job, reading)
        elif job.window.speech_s >= MIN_SPLIT_S and job.splits < MAX_SPLITS:
            halves = [_Job(half, job.splits + 1) for half in job.window.halves()]
            place = self._jobs.index(job)
            self._jobs[place] = halves[1]
            self._jobs.insert(place, halves[0])
            self._waiting.extendleft(reversed(halves))
        elif len(job.readings) == 1:
            job.memory = job.memory if self._options.full_window else None
            self._waiting.appendleft(job)
        elif not ended and len(job.readings) < 2 + len(FALLBACK_TEMPERATURES):
            self._waiting.appendleft(job)
        else:
            self._finish(job, max(job.readings, key=lambda reading: reading.merit))

    def _finish(self, job: _Job, reading: Reading) -> None:
        if not is_spoken(join_text(reading.words)):
            job.segments = []
        elif self._options.timestamp_tokens:
            job.segments = self._stamped_segments(reading, job.window)
        else:
            job.segments = group_segments(reading.words, keep_words=self._options.word_times)
        job.memory, job.readings = None, []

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
