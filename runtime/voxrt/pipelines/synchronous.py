"""Frame-synchronous recognition: one token for each step of audio, a fixed delay behind it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from voxrt.arrays import Floats, Tensors, log_softmax
from voxrt.audio.mel import FrontEnd
from voxrt.backends import Backend
from voxrt.decoding.ring import Ring
from voxrt.errors import OptionError
from voxrt.manifest import FrameSynchronousSpeech
from voxrt.text.vocabulary import Vocabulary
from voxrt.timing import stage

GRAPHS = ("chunk_encoder", "embedding", "decoder")
TAILS = ("feature_tail", "hidden_tail")
"""Inputs of the chunk encoder's convolutions, which it also returns, with `next_` before them."""
DRAFT_STEPS = (3, 12)
"""Most tokens are pads, and come in runs. When audio is waiting, this many are checked at once: at
first, and at most."""


class FrameModel:
    """Immutable, and shared by every stream of a model."""

    def __init__(
        self, info: FrameSynchronousSpeech, backend: Backend, path_of: Callable[[str], Path]
    ) -> None:
        self.info, self.backend = info, backend
        self.front_end = FrontEnd(info.front_end, path_of(info.front_end.file))
        self.vocabulary = Vocabulary(path_of(info.vocabulary_file))
        with np.load(path_of(info.constants_file)) as arrays:
            self.scales = dict(zip(info.delays, arrays["scales"], strict=True))
            self.first_tails = {name: arrays[name] for name in TAILS}
        self.step_samples = info.mel_frames_per_step * info.front_end.hop_samples
        self.step_s = self.step_samples / info.front_end.sample_rate

    def delay_steps(self, delay_ms: int | None) -> int:
        choices = {round(steps * self.step_s * 1e3): steps for steps in self.info.delays}
        if delay_ms is not None and delay_ms not in choices:
            offered = ", ".join(map(str, sorted(choices)))
            raise OptionError(f"the delay cannot be {delay_ms} ms; choose from {offered}")
        return self.info.delays[0] if delay_ms is None else choices[delay_ms]

    def prompt(self, delay: int) -> list[int]:
        return [self.info.start, *[self.info.pad] * (self.info.lead_steps + delay)]

    def lead(self) -> Floats:
        return np.zeros(self.info.lead_steps * self.step_samples, np.float32)

    def flush(self, n_samples: int, delay: int) -> Floats:
        """The silence after which the text of `n_samples` is all out."""
        steps = delay + self.info.flush_steps
        return np.zeros(-n_samples % self.step_samples + steps * self.step_samples, np.float32)


class Caches:
    """One stream's place in the encoder and the decoder."""

    def __init__(self, model: FrameModel, delay: int) -> None:
        self._model, self._scales = model, model.scales[delay]
        state = model.backend.new_state(1)
        self._encoder = Ring(state, "chunk_encoder", model.info.encoder)
        self.decoder = Ring(state, "decoder", model.info.decoder)
        self._tails: Tensors = model.first_tails

    def encode(self, features: Floats) -> Floats:
        """Whole steps of features [F, M], to the audio [steps, W] that the decoder takes."""
        info = self._model.info
        frames = len(features) // info.mel_frames_per_step * info.frames_per_step
        outputs = self._encoder.run(frames, {"features": features[None], **self._tails})
        self._encoder.keep(frames)
        self._tails = {name: outputs[f"next_{name}"] for name in TAILS}
        audio: Floats = outputs["audio"][0]
        return audio

    def decode(self, tokens: Sequence[int], audio: Floats, wanted: Sequence[int]) -> Floats:
        """The logits [wanted, V] that follow each token and its audio. Then call `decoder.keep`."""
        embedded = self._model.backend.run("embedding", {"tokens": np.array([tokens], np.int64)})
        inputs = {
            "embeddings": embedded["embeddings"] + audio,
            "scales": self._scales,
            "wanted": np.array(wanted, np.int64),
        }
        logits: Floats = self.decoder.run(len(tokens), inputs)["logits"][0]
        return logits


class Tokens:
    """Turns one stream's samples into tokens. They do not depend on how the samples were split."""

    def __init__(self, model: FrameModel, delay: int) -> None:
        self._model, self._delay = model, delay
        self._caches = Caches(model, delay)
        self._mel = model.front_end.stream()
        self._log_mel = self._mel.push(model.lead())
        self._n_samples = 0
        self._next = model.prompt(delay)  # known, and not fed yet
        self._draft = DRAFT_STEPS[0]

    def push(self, samples: Floats) -> list[tuple[int, float]]:
        """The new tokens, each with its log-probability."""
        info = self._model.info
        self._n_samples += len(samples)
        with stage("mel"):
            self._log_mel = np.concatenate([self._log_mel, self._mel.push(samples)])
        chosen = []
        # All the steps that are waiting go through the encoder together.
        most = info.encoder.longest_step // info.frames_per_step
        while steps := min(len(self._log_mel) // info.mel_frames_per_step, most):
            log_mel, self._log_mel = np.split(self._log_mel, [steps * info.mel_frames_per_step])
            with stage("encode"):
                audio = self._caches.encode(self._model.front_end.features(log_mel, len(log_mel)))
            while len(audio):
                used, new = self._prefill(audio) if len(self._next) > 1 else self._step(audio)
                audio = audio[used:]
                chosen += new
        return chosen

    def finish(self) -> list[tuple[int, float]]:
        return self.push(self._model.flush(self._n_samples, self._delay))

    def _prefill(self, audio: Floats) -> tuple[int, list[tuple[int, float]]]:
        count = min(len(self._next) - 1, len(audio), self._model.info.decoder.longest_step)
        with stage("prefill", tokens=count):
            self._caches.decode(self._next[:count], audio[:count], [0])
            self._caches.decoder.keep(count)
        self._next = self._next[count:]
        return count, []

    def _step(self, audio: Floats) -> tuple[int, list[tuple[int, float]]]:
        info = self._model.info
        guessing = self._next == [info.pad]
        count = min(len(audio), self._draft, info.decoder.longest_step) if guessing else 1
        chosen = []
        with stage("step", tokens=count):
            for logits in self._caches.decode(self._next * count, audio[:count], range(count)):
                token = int(logits.argmax())
                # The model may think that the speech is over, but only the caller knows.
                token = info.pad if token == info.end else token
                chosen.append((token, float(log_softmax(logits)[token])))
                if token != info.pad:
                    break
            self._caches.decoder.keep(len(chosen))
        self._next = [token]
        self._draft = min(2 * count + 1, DRAFT_STEPS[1]) if token == info.pad else DRAFT_STEPS[0]
        return len(chosen), chosen
