"""Cuts a stream of audio into windows of speech, at pauses, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from voxrt.arrays import Array, Floats
from voxrt.audio.vad import Frames, VoiceDetector

PAD_S = 0.5  # kept on both sides of speech, for the soft edges that the detector misses
LONG_PAUSE_S = 2.0  # always ends a window, so that the model never dwells on non-speech
# Attention grows with the square of a window and each token reads all of it, while accuracy
# needs a sentence or two of context. So unbroken speech is cut within this range.
CUT_RANGE_S = (10.0, 20.0)
SHORTEST_TAIL_S = 5.0  # speech that would leave less than this after the range stays whole
_SURE, _SURE_FOR_S = 0.95, 0.1


@dataclass(frozen=True, slots=True)
class Window:
    frames: Frames
    start_s: float
    frame_s: float
    """The length of one of the detector's frames."""

    @property
    def samples(self) -> Floats:
        return self.frames.samples.reshape(-1)

    @property
    def duration_s(self) -> float:
        return len(self.frames) * self.frame_s

    @property
    def speech_s(self) -> float:
        return float(self.frames.speech.sum()) * self.frame_s

    @property
    def sure_s(self) -> float:
        """Music and birdsong cross the detector's threshold now and then, but seldom this one."""
        return float((self.frames.probability > _SURE).sum()) * self.frame_s

    @property
    def surely_speech(self) -> bool:
        return self.count(self.sure_s) >= self.count(_SURE_FOR_S)

    def part(self, start: int, stop: int | None = None) -> "Window":
        return Window(self.frames[start:stop], self.start_s + start * self.frame_s, self.frame_s)

    def extended(self, frames: Frames) -> "Window":
        return Window(self.frames + frames, self.start_s, self.frame_s)

    def levels_db(self) -> Floats:
        """[frames] relative to full scale."""
        levels: Floats = 10 * np.log10(np.square(self.frames.samples).mean(axis=1) + 1e-10)
        return levels

    def count(self, seconds: float) -> int:
        """How many frames last this long."""
        return round(seconds / self.frame_s)

    def speech_runs(self, min_pause_s: float) -> Array:
        """[runs, 2] first and past-the-end frames of speech, joined across shorter pauses."""
        spoken = np.flatnonzero(self.frames.speech)
        if len(spoken) == 0:
            return np.zeros((0, 2), int)
        breaks = np.flatnonzero(np.diff(spoken) > self.count(min_pause_s))
        return np.stack([spoken[np.append(0, breaks + 1)], spoken[np.append(breaks, -1)] + 1], 1)

    def best_cut(self, first: int, last: int) -> int:
        """The frame in first..last that lies deepest in a pause, or else between two words."""
        probability = self.frames.probability
        cost = self._smooth(probability, 0.7) + self._smooth(probability, 0.2)
        cost += 0.01 * self._smooth(self.levels_db(), 0.15)
        return first + int(np.argmin(cost[first : last + 1]))

    def halves(self) -> tuple["Window", "Window"]:
        """Split at the best pause with about a quarter or more of the speech on each side."""
        spoken = np.flatnonzero(self.frames.speech)
        cut = self.best_cut(spoken[len(spoken) // 4], spoken[len(spoken) * 3 // 4])
        return self.part(0, cut), self.part(cut)

    def _smooth(self, values: Floats, seconds: float) -> Array:
        reach = self.count(seconds / 2)
        kernel = np.bartlett(2 * reach + 3)[1:-1]
        return np.convolve(np.pad(values, reach, mode="edge"), kernel / kernel.sum(), "valid")


class WindowCutter:
    """The windows do not depend on how the frames were split between calls."""

    def __init__(
        self, detector: VoiceDetector, rate: int, longest_s: float, pad_s: float = PAD_S
    ) -> None:
        self._detector, empty = detector, detector.no_frames()
        self._held = Window(empty, 0.0, empty.samples.shape[1] / rate)
        self._pad_s = pad_s
        self._longest_s = min(longest_s, CUT_RANGE_S[1] + SHORTEST_TAIL_S)

    def hear(self, samples: Floats) -> Iterator[Window]:
        return self.push(self._detector.push(samples))

    def finish(self) -> Iterator[Window]:
        return self.push(self._detector.finish(), last=True)

    def push(self, frames: Frames, *, last: bool = False) -> Iterator[Window]:
        self._held = self._held.extended(frames)
        while (stop := self._next_stop(last)) is not None:
            window, self._held = self._held.part(0, stop), self._held.part(stop)
            yield window

    def _next_stop(self, last: bool) -> int | None:
        """Drop leading non-speech. Then give the end of the first window, if it is known."""
        pad, longest = self._held.count(self._pad_s), self._held.count(self._longest_s)
        runs = self._held.speech_runs(LONG_PAUSE_S)
        skipped = max(int(runs[0, 0] if len(runs) else len(self._held.frames)) - pad, 0)
        held = self._held = self._held.part(skipped)
        if len(runs) == 0:
            return None
        speech_end = int(runs[0, 1]) - skipped
        if speech_end + pad > longest and len(held.frames) > longest:
            share = self._longest_s / (CUT_RANGE_S[1] + SHORTEST_TAIL_S)
            first, final = (held.count(seconds * share) for seconds in CUT_RANGE_S)
            return held.part(0, longest).best_cut(first, final)
        if last or len(held.frames) - speech_end >= held.count(LONG_PAUSE_S):
            return min(speech_end + pad, len(held.frames))
        return None
