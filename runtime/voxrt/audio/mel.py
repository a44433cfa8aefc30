"""The mel front end. It streams raw log-mel frames; normalising them is a separate step."""

from pathlib import Path

import numpy as np

from voxrt._native import MelStream as MelEnergies
from voxrt.arrays import Floats
from voxrt.manifest import FrontEndInfo
from voxrt.timing import stage


class MelStream:
    """Gives the same [F, M] log-mel frames however the audio is split."""

    def __init__(self, energies: MelEnergies, floor: float) -> None:
        self._energies = energies
        self._floor = floor

    def push(self, samples: Floats) -> Floats:
        """samples: [N] float32, mono, -1..1. Returns the frames that they complete."""
        return self._log(self._energies.push(samples))

    def finish(self) -> Floats:
        """The last frames that overlap the audio, as if silence followed it."""
        return self._log(self._energies.finish())

    def _log(self, mel: Floats) -> Floats:
        np.maximum(mel, self._floor, out=mel)
        np.log10(mel, out=mel)
        return mel


class FrontEnd:
    def __init__(self, info: FrontEndInfo, arrays_path: Path) -> None:
        self.info = info
        with np.load(arrays_path) as arrays:
            self._window, self._filters = arrays["window"], arrays["filters"]
        self.n_mels = len(self._filters)

    def stream(self) -> MelStream:
        energies = MelEnergies(self._window, self._filters, self.info.hop_samples)
        return MelStream(energies, self.info.floor)

    def log_mel(self, samples: Floats) -> Floats:
        """Every frame that overlaps `samples`: [F, M]."""
        with stage("mel"):
            stream = self.stream()
            return np.concatenate([stream.push(samples), stream.finish()])

    def features(self, log_mel: Floats, n_frames: int) -> Floats:
        """Normalise, and cut or pad with silence to [n_frames, M]."""
        info = self.info
        log_mel = log_mel[:n_frames]
        silence = np.log10(info.floor)
        peak = float(log_mel.max(initial=silence))
        gain = float(np.clip(peak, *info.usual_peak)) - peak
        features = np.full((n_frames, self.n_mels), silence, np.float32)
        features[: len(log_mel)] = log_mel
        np.maximum(features, peak - info.dynamic_range, out=features)
        features += gain + info.offset
        features *= info.scale
        return features
