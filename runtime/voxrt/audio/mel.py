"""The mel front end. It streams raw log-mel frames; normalising them is a separate step."""

from pathlib import Path

import numpy as np

from voxrt._native import MelStream as MelEnergies
from voxrt.arrays import Floats
from voxrt.manifest import FrontEndInfo
from voxrt.timing import stage


class MelStream:
    """Gives the same [F, M] log-mel frames however the audio is split."""

    def __init__(self, energies: MelEnergies, info: FrontEndInfo, n_fft: int) -> None:
        self._energies, self._info = energies, info
        self._last = np.zeros(1, np.float32)
        # The native stream reflects its start, which makes no difference to enough zeros.
        self._skip = n_fft // 2 // info.hop_samples + 1 if info.edges == "zeros" else 0
        self._lead = np.zeros(self._skip * info.hop_samples, np.float32)

    def push(self, samples: Floats) -> Floats:
        """samples: [N] float32, mono, -1..1. Returns the frames that they complete."""
        return self.push_emphasised(self.emphasised(samples))

    def finish(self) -> Floats:
        """The last frames that overlap the audio, as if silence followed it."""
        return self._log(self._energies.finish())

    def emphasised(self, samples: Floats) -> Floats:
        if not (self._info.preemphasis and len(samples)):
            return samples
        before, self._last = np.concatenate([self._last, samples[:-1]]), samples[-1:].copy()
        return samples - np.float32(self._info.preemphasis) * before

    def push_emphasised(self, samples: Floats) -> Floats:
        if len(self._lead):
            samples, self._lead = np.concatenate([self._lead, samples]), self._lead[:0]
        return self._log(self._energies.push(samples))

    def _log(self, mel: Floats) -> Floats:
        mel, self._skip = mel[self._skip :], max(self._skip - len(mel), 0)
        mel += self._info.guard
        np.maximum(mel, self._info.floor, out=mel)
        np.log10(mel, out=mel)
        return mel


class FrontEnd:
    def __init__(self, info: FrontEndInfo, arrays_path: Path) -> None:
        self.info = info
        with np.load(arrays_path) as arrays:
            self._window, self._filters = arrays["window"], arrays["filters"]
        self.n_mels = len(self._filters)
        self.stream()  # refuses arrays and settings that do not fit each other

    def stream(self) -> MelStream:
        energies = MelEnergies(self._window, self._filters, self.info.hop_samples)
        return MelStream(energies, self.info, len(self._window))

    def log_mel(self, samples: Floats) -> Floats:
        """The frames [F, M] of a whole clip."""
        info = self.info
        with stage("mel"):
            if (missing := info.shortest_samples - len(samples)) > 0:
                samples = np.pad(samples, (missing // 2, missing - missing // 2))
            stream, count = self.stream(), len(samples) // info.hop_samples
            signal = stream.emphasised(samples)
            if info.edges == "reflected":
                signal, count = np.pad(signal, (0, len(self._window) // 2), "reflect"), count + 1
            frames = np.concatenate([stream.push_emphasised(signal), stream.finish()])
            return frames if info.edges == "silence follows" else frames[:count]

    def features(self, log_mel: Floats, n_frames: int) -> Floats:
        """Normalise, and cut or pad to [n_frames, M]: with silence, or with each bin's mean."""
        info = self.info
        log_mel = log_mel[:n_frames]
        padding = np.log10(max(info.floor, info.guard))
        if info.bin_epsilon is not None:
            padding, count = 0.0, len(log_mel)
            centred = log_mel - log_mel.sum(axis=0, dtype=np.float64) / max(count, 1)
            deviation = np.sqrt(np.square(centred).sum(axis=0) / max(count - 1, 1))
            log_mel = centred / (deviation + info.bin_epsilon)
        features = np.full((n_frames, self.n_mels), padding, np.float32)
        features[: len(log_mel)] = log_mel
        gain = 0.0
        if info.peak:
            peak = float(log_mel.max(initial=padding))
            gain = float(np.clip(peak, *info.peak.usual)) - peak
            np.maximum(features, peak - info.peak.dynamic_range, out=features)
        features += gain + info.offset
        features *= info.scale
        return features
