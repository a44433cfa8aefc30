"""Spoken language identification: a model's opinions of stretches of speech, pooled."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

import voxrt.cancelling as cancelling
from voxrt.arrays import Floats, Tensors, log_softmax
from voxrt.audio.sources import Recording
from voxrt.audio.vad import VadGraph, VoiceDetector
from voxrt.audio.windows import Window, WindowCutter
from voxrt.backends import Backend
from voxrt.errors import OptionError
from voxrt.manifest import LanguageIdentification, VadInfo
from voxrt.pipelines.language import allowed_languages, iso_code
from voxrt.results import LanguageGuess, LanguageSpan, SpokenLanguage
from voxrt.timing import stage

if TYPE_CHECKING:
    from voxrt.pipelines.transcription import Progress

WINDOW_S, TIMELINE_WINDOW_S = 15.0, 8.0
MAX_WINDOWS = 8
"""Of a long recording, between half this many and this many are judged, evenly spread."""
_PAD_S = 1.0  # around speech; with half as much, more close calls on short clips go wrong
_SURE_S = 0.3  # of unmistakable speech, or half of a single word, tells a window from music
_SURE = 0.9  # in a timeline, one window less sure than this does not interrupt another language


class LanguageScorer(ABC):
    def __init__(
        self, names: Mapping[str, str], sample_rate: int, vad: VadInfo, graph: VadGraph
    ) -> None:
        """names: each language's English name, by its code, in the order of `logits`."""
        self.names = {iso_code(code): name for code, name in names.items()}
        self.languages, self.sample_rate = list(self.names), sample_rate
        self._vad = vad, graph

    @abstractmethod
    def logits(self, samples: Floats) -> Floats:
        """For each language, of a window of speech."""

    def cutter(self, longest_s: float) -> WindowCutter:
        return WindowCutter(VoiceDetector(*self._vad), self.sample_rate, longest_s, _PAD_S)


class ClassifierScorer(LanguageScorer):
    """A graph from samples straight to scores."""

    def __init__(self, info: LanguageIdentification, backend: Backend, vad: VadGraph) -> None:
        super().__init__(info.languages, info.sample_rate, info.vad, vad)
        self._info, self._backend = info, backend

    def logits(self, samples: Floats) -> Floats:
        info = self._info
        length = min(max(len(samples), info.shortest_samples), info.longest_samples)
        audio = np.zeros((1, length + -length % info.hop_samples), np.float32)
        audio[0, : min(len(samples), length)] = samples[:length]
        with stage("language"):
            inputs: Tensors = {"audio": audio, "lengths": np.array([length], np.int64)}
            scores: Floats = self._backend.run("classifier", inputs)["log_probabilities"][0]
            return scores


class LanguageStream:
    """Takes mono samples at the scorer's rate. Its memory does not grow, but for a timeline's."""

    def __init__(
        self,
        scorer: LanguageScorer,
        allowed: str | Sequence[str] | None,
        top: int,
        *,
        timeline: bool,
    ) -> None:
        if top < 1:
            raise OptionError(f"top must be at least 1, not {top}")
        names = {name.lower(): code for code, name in scorer.names.items()}
        self._codes = allowed_languages(scorer.languages, names, allowed)
        self._places = [scorer.languages.index(code) for code in self._codes]
        self._scorer, self._top, self._timeline = scorer, top, timeline
        self._cutter = scorer.cutter(TIMELINE_WINDOW_S if timeline else WINDOW_S)
        self._sample: list[Window] = []  # every `_stride`th window after the first, still to judge
        self._stride, self._count, self._speech_s = 1, 0, 0.0
        self._weighted = np.zeros(len(self._codes))
        self.spans: list[LanguageSpan] = []
        """For a timeline: one for each window so far."""

    def hear(self, samples: Floats) -> None:
        self._take(self._cutter.hear(samples))

    def finish(self) -> None:
        self._take(self._cutter.finish())
        while self._sample:
            self._judge(self._sample.pop())

    def result(self) -> SpokenLanguage:
        if not (total := self._weighted.sum()):
            return SpokenLanguage((), (), 0.0)
        best = np.argsort(-self._weighted, kind="stable")[: self._top]
        guesses = tuple(self._guess(index, self._weighted[index] / total) for index in best)
        return SpokenLanguage(guesses, tuple(_joined(self.spans)), round(self._speech_s, 3))

    def _take(self, windows: Iterator[Window]) -> None:
        for window in windows:
            if window.sure_s < min(_SURE_S, window.speech_s / 2) or not window.surely_speech:
                continue
            self._speech_s += window.speech_s
            if self._timeline or not self._count:  # the first at once, in case of a cancel
                self._judge(window)
            elif self._count % self._stride == 0:
                self._sample.append(window)
                if len(self._sample) >= MAX_WINDOWS:
                    self._sample, self._stride = self._sample[1::2], 2 * self._stride
            self._count += 1

    def _judge(self, window: Window) -> None:
        probabilities = np.exp(log_softmax(self._scorer.logits(window.samples)[self._places]))
        self._weighted += window.speech_s * probabilities
        if self._timeline:
            best, spoken = int(probabilities.argmax()), np.flatnonzero(window.frames.speech)
            start, end = (
                round(float(window.start_s + f * window.frame_s), 3)
                for f in (spoken[0], spoken[-1] + 1)
            )
            guess = self._guess(best, probabilities[best])
            self.spans.append(
                LanguageSpan(start, end, guess.language, guess.name, guess.probability)
            )

    def _guess(self, index: int, probability: float) -> LanguageGuess:
        code = self._codes[index]
        return LanguageGuess(code, self._scorer.names[code], round(float(probability), 4))


def _joined(spans: Sequence[LanguageSpan]) -> list[LanguageSpan]:
    joined: list[LanguageSpan] = []
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        last = joined[-1] if joined else None
        if last and last.language == span.language:
            own, more = last.end - last.start, span.end - span.start
            mean = (last.probability * own + span.probability * more) / (own + more)
            joined[-1] = replace(last, end=span.end, probability=round(mean, 4))
        elif not (
            last and following and last.language == following.language and span.probability < _SURE
        ):
            joined.append(span)
    return joined


def identify(
    stream: LanguageStream,
    recording: Recording,
    progress: "Progress | None",
    cancel: cancelling.Cancel | None,
) -> SpokenLanguage:
    """If cancelled, the verdict on the windows that were judged by then."""

    def work() -> Iterator[None]:
        for block in recording:
            stream.hear(block)
            yield
        stream.finish()

    with recording.closing():
        for _ in cancelling.until(cancel, work()):
            if progress:
                progress(recording.read_s, recording.expected_s)
    if recording.damage:
        raise recording.damage
    return replace(stream.result(), cancelled=bool(cancel and cancel.is_set()))
