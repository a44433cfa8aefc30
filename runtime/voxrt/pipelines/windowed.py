"""The encoder-decoder speech pipeline: audio is cut into windows where the speaker pauses."""

import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.audio.vad import VadGraph, VoiceDetector
from voxrt.audio.windows import Window, WindowCutter
from voxrt.backends import Backend
from voxrt.pipelines.identification import LanguageScorer
from voxrt.pipelines.live import RereadingStream
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.recorded import RecordedTranscriber, transcribers
from voxrt.pipelines.transcription import SpeechPipeline

_CLOSE_CALL = 0.5  # below this probability, a short window could tip the choice of language


class WindowedSpeech(SpeechPipeline):
    def __init__(
        self,
        recognizer: Recognizer,
        vad: VadGraph | None,
        open_for_lanes: Callable[[], Backend] | None = None,
    ) -> None:
        """open_for_lanes: loads the graphs again, with threads to spare for the lanes' own."""
        self.recognizer, self._vad = recognizer, vad
        self._open_for_lanes, self._opening = open_for_lanes, threading.Lock()
        self._for_lanes: Recognizer | None = None
        self.languages = list(recognizer.ids.languages)
        self.sample_rate = recognizer.info.front_end.sample_rate

    def check(self, options: SpeechOptions) -> None:
        self.recognizer.check(options)

    def transcribers(
        self, recordings: Iterable[Iterable[Floats]], options: SpeechOptions
    ) -> Iterator[RecordedTranscriber]:
        windows = (self._windows(samples, options.vad) for samples in recordings)
        lanes = self._lane_recognizer if self._open_for_lanes else None
        return transcribers(self.recognizer, windows, options, lanes)

    def stream(self, rate: int, options: SpeechOptions) -> RereadingStream:
        return RereadingStream(self.recognizer, self._detector(True), rate, options)

    def _lane_recognizer(self) -> Recognizer:
        assert self._open_for_lanes
        with self._opening:
            self._for_lanes = self._for_lanes or self.recognizer.on(self._open_for_lanes())
            return self._for_lanes

    def _windows(self, samples: Iterable[Floats], vad: bool) -> Iterator[Window]:
        cutter = WindowCutter(self._detector(vad), self.sample_rate, self.recognizer.window_s)
        for block in samples:
            yield from cutter.hear(block)
        yield from cutter.finish()

    def _detector(self, enabled: bool) -> VoiceDetector:
        return VoiceDetector(self.recognizer.info.vad, self._vad if enabled else None)


class PromptedScorer(LanguageScorer):
    """The language that a recognizer would put in its own prompt."""

    def __init__(self, recognizer: Recognizer, vad: VadGraph) -> None:
        ids, info = recognizer.ids, recognizer.info
        # A code's usual name comes before its others.
        names = {code: name.title() for name, code in reversed(ids.language_names.items())}
        languages = {code: names.get(code, code) for code in ids.languages}
        super().__init__(languages, info.front_end.sample_rate, info.vad, vad)
        self._recognizer, self._tokens = recognizer, np.array(list(ids.languages.values()))

    def logits(self, samples: Floats) -> Floats:
        log_mel = self._recognizer.front_end.log_mel(samples)
        logits = self._logits(log_mel, full=False)
        close = np.exp(log_softmax(logits).max()) < _CLOSE_CALL
        return (
            self._logits(log_mel, full=True)
            if close and self._recognizer.info.window.padding
            else logits
        )

    def _logits(self, log_mel: Floats, *, full: bool) -> Floats:
        memory = self._recognizer.encode(log_mel, full=full)
        with self._recognizer.lent_cursor(1) as cursor:
            logits: Floats = self._recognizer.language_logits(cursor, memory)[self._tokens]
        return logits
