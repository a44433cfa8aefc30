"""Turns samples as callers have them into mono float32 at the model's rate."""

import numpy as np
import soxr
from numpy.typing import ArrayLike

from voxrt.arrays import Array, Floats
from voxrt.errors import AudioError
from voxrt.timing import stage

MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 2.0**32  # float audio saved at the scale of int32 is still audio
_OPPOSED = -0.5  # channels less correlated than this would cancel in a plain mean
_PHASE_MEMORY_S = 10.0


def check_rate(rate: int) -> int:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise AudioError(f"the sample rate must be {MIN_RATE} to {MAX_RATE} Hz, not {rate!r}")
    return rate


def check_layout(audio: ArrayLike) -> Array:
    """The same samples as [N, channels], without converting them."""
    array = np.asarray(audio)
    if array.dtype.kind != "f" and array.dtype.str[1:] not in ("i2", "i4", "u1"):
        raise AudioError(f"samples must be float, int16, int32 or uint8, not {array.dtype}")
    if array.ndim == 1:
        return array[:, None]
    if array.ndim != 2 or not 1 <= array.shape[1] <= MAX_CHANNELS:
        raise AudioError(
            f"samples must be [N] or [N, channels] with at most {MAX_CHANNELS} channels, "
            f"not {list(array.shape)}; transpose an array that has its channels first"
        )
    return array


def to_float(array: Array) -> Floats:
    if array.dtype.kind == "f":
        peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        if not peak <= MAX_AMPLITUDE:
            found = "NaN" if np.isnan(peak) else f"a value of {peak:g}"
            raise AudioError(f"the audio contains {found}; samples must be finite, within -1..1")
        return array.astype(np.float32, copy=False)
    full_scale = 2.0 ** (8 * array.dtype.itemsize - 1)
    scaled: Floats = array.astype(np.float32) / np.float32(full_scale)
    return scaled - np.float32(1) if array.dtype.kind == "u" else scaled


class Converter:
    """Converts, mixes down and resamples one stream, block by block."""

    def __init__(self, rate: int, target_rate: int) -> None:
        self._rate = check_rate(rate)
        self._covariance: Array = np.zeros((1, 1))
        self._resampler = None if rate == target_rate else soxr.ResampleStream(rate, target_rate, 1)

    def push(self, audio: ArrayLike) -> Floats:
        """audio: [N] or [N, channels], float (-1..1) or integer PCM. Returns [N'] float32."""
        with stage("resample"):
            return self._resample(self._mix(to_float(check_layout(audio))), last=False)

    def finish(self) -> Floats:
        """The samples that the resampler's filter still holds."""
        return self._resample(np.zeros(0, np.float32), last=True)

    def _resample(self, mono: Floats, *, last: bool) -> Floats:
        if self._resampler is None:
            return mono
        resampled: Floats = self._resampler.resample_chunk(mono, last=last)
        return resampled

    def _mix(self, block: Floats) -> Floats:
        """The mean of the channels, after turning over any that is wired in opposite phase."""
        channels = block.shape[1]
        if channels == 1:
            return block[:, 0].copy()  # callers reuse their buffers
        if len(self._covariance) != channels:
            self._covariance = np.zeros((channels, channels))
        # einsum, not @: BLAS would start threads that spin against the engine's.
        planes = np.ascontiguousarray(block.T)
        self._covariance *= np.exp(-len(block) / (self._rate * _PHASE_MEMORY_S))
        self._covariance += np.einsum("in,jn->ij", planes, planes)
        power = self._covariance.diagonal()
        lead = int(np.argmax(power >= power.max() / 2))  # the first loud one, so it stays put
        opposed = self._covariance[lead] < _OPPOSED * np.sqrt(power[lead] * power)
        weights = (np.where(opposed, -1, 1) / channels).astype(np.float32)
        mono: Floats = np.einsum("i,in->n", weights, planes)
        return mono
