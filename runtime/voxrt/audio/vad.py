"""Voice activity: how likely each frame of a stream is to be speech."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxrt.arrays import Array, Floats, Tensors
from voxrt.manifest import VadInfo
from voxrt.timing import stage

VadGraph: TypeAlias = Callable[[Tensors], Tensors]

SPEECH_STARTS, SPEECH_ENDS = 0.5, 0.3

# The detector misses very quiet speech, so each frame is scaled until the recent peak lies in
# this range. The peak falls by half every _PEAK_HALF_LIFE frames.
_PEAK_RANGE = (0.1, 1.0)
_QUIETEST_PEAK = 1e-3
_PEAK_HALF_LIFE = 64


@dataclass(frozen=True, slots=True)
class Frames:
    """Audio in the detector's frames, with its verdicts."""

    samples: Floats
    """[frames, frame_samples]"""
    probability: Floats
    speech: Array
    """[frames] bool"""

    def __len__(self) -> int:
        return len(self.speech)

    def __getitem__(self, part: slice) -> "Frames":
        return Frames(self.samples[part], self.probability[part], self.speech[part])

    def __add__(self, later: "Frames") -> "Frames":
        return Frames(
            np.concatenate([self.samples, later.samples]),
            np.concatenate([self.probability, later.probability]),
            np.concatenate([self.speech, later.speech]),
        )


class VoiceDetector:
    """The state of one stream. With no graph, every frame counts as speech."""

    def __init__(self, info: VadInfo, graph: VadGraph | None) -> None:
        self._info = info
        self._graph = graph
        self._pending = np.zeros(info.context_samples, np.float32)
        zeros = np.zeros((1, 1, info.state_size), np.float32)
        self._state: Tensors = {"h": zeros, "c": zeros}
        self._log_peak = np.log2(_QUIETEST_PEAK)
        self._speaking = False

    def no_frames(self) -> Frames:
        empty = np.zeros(0, np.float32)
        return Frames(empty.reshape(0, self._info.frame_samples), empty, np.zeros(0, bool))

    def push(self, samples: Floats) -> Frames:
        """The whole frames that these samples complete."""
        size, context = self._info.frame_samples, self._info.context_samples
        audio = np.concatenate([self._pending, samples])
        count = (len(audio) - context) // size
        self._pending = audio[count * size :]
        if count == 0:
            return self.no_frames()
        with stage("vad"):
            windows = sliding_window_view(audio, context + size)[::size]
            probability = self._probability(windows)
            frames = audio[context : context + count * size].reshape(count, size)
            return Frames(frames, probability, self._hysteresis(probability))

    def finish(self) -> Frames:
        """The last, partial frame, padded with zeros."""
        missing = (self._info.context_samples - len(self._pending)) % self._info.frame_samples
        return self.push(np.zeros(missing, np.float32))

    def _probability(self, windows: Floats) -> Floats:
        if self._graph is None:
            return np.ones(len(windows), np.float32)
        outputs = self._graph({"input": windows * self._gain(windows)[:, None], **self._state})
        self._state = {"h": outputs["hn"], "c": outputs["cn"]}
        return outputs["speech_probs"]

    def _gain(self, windows: Floats) -> Floats:
        fall = np.arange(1, len(windows) + 1) / _PEAK_HALF_LIFE
        own = np.log2(np.maximum(np.abs(windows).max(axis=1), _QUIETEST_PEAK))
        log_peak = np.maximum(np.maximum.accumulate(own + fall), self._log_peak) - fall
        self._log_peak = log_peak[-1]
        peak = np.exp2(log_peak)
        gain: Floats = (np.clip(peak, *_PEAK_RANGE) / peak).astype(np.float32)
        return gain

    def _hysteresis(self, probability: Floats) -> Array:
        """A frame between the two thresholds keeps the verdict of the last one outside them."""
        verdict = np.append(self._speaking, probability >= SPEECH_STARTS)
        decided = np.append(True, verdict[1:] | (probability < SPEECH_ENDS))
        speech: Array = verdict[np.maximum.accumulate(np.arange(len(verdict)) * decided)][1:]
        self._speaking = bool(speech[-1])
        return speech
