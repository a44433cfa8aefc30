"""Voxtral Realtime: its protocol, and how its export is checked."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.decoding.ring import window_inputs
from voxrt.errors import ExportError
from voxrt.manifest import FrameSynchronousSpeech, FrontEndInfo, RingInfo
from voxrt.pipelines.synchronous import Caches, FrameModel
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families.files import write_front_end, write_vocabulary
from voxrt_exporters.families.voxtral_checkpoint import Tekken, load_source
from voxrt_exporters.families.voxtral_graphs import build_graphs
from voxrt_exporters.spec import ExportOptions, Family
from voxrt_exporters.speech import forced

LANGUAGES = {
    "ar": "Arabic",
    "de": "German",
    "en": "English",
    "es": "Spanish",
    "fr": "French",
    "hi": "Hindi",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "nl": "Dutch",
    "pt": "Portuguese",
    "ru": "Russian",
    "zh": "Chinese",
}
DELAYS = (*range(1, 16), 30)  # in steps; it was trained on these
LEAD_STEPS, FLUSH_STEPS = 32, 11
STEPS_AT_ONCE = 64
CALIBRATION_CLIPS = slice(0, 10, 3)
# What `probe` runs at once, in steps. Whatever is left over comes last.
_PROBE_RUNS = (39, *[1] * 4, 5)


class Voxtral(Family):
    pipeline: FrameSynchronousSpeech
    options = ("context", "audio_context")
    parity_method = (
        "next-token distributions on synthetic speech, with its text forced: streamed in runs of "
        "1 to 39 steps, then through the offline encoder"
    )

    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        self._bundle, self._model = bundle, load_source(checkpoint)
        config = self._model.config
        audio, text, frames_per_step = (
            config.audio_config,
            config.text_config,
            config.downsample_factor,
        )
        self._tekken = tekken = Tekken(checkpoint, text.vocab_size)
        extractor: Any = transformers.VoxtralRealtimeFeatureExtractor(audio.num_mel_bins)
        self._extractor, window = extractor, torch.hann_window(extractor.n_fft).numpy()
        self.pipeline = info = FrameSynchronousSpeech(
            front_end=FrontEndInfo(
                write_front_end(bundle, window, extractor.mel_filters.T),
                extractor.sampling_rate,
                extractor.hop_length,
                floor=10 ** (extractor.global_log_mel_max - 8),
                offset=4.0,
                scale=0.25,
            ),
            mel_frames_per_step=config.audio_length_per_tok,
            frames_per_step=frames_per_step,
            encoder=_ring(audio, "audio_context", options.audio_context, frames_per_step),
            decoder=_ring(text, "context", options.context, 1),
            lead_steps=tekken.audio.get("streaming_n_left_pad_tokens") or LEAD_STEPS,
            flush_steps=FLUSH_STEPS,
            delays=list(dict.fromkeys([config.default_num_delay_tokens, *DELAYS])),
            constants_file="constants.npz",
            vocabulary_file=write_vocabulary(bundle, tekken.pieces),
            start=tekken.control("<s>"),
            end=tekken.control("</s>"),
            pad=tekken.control("[STREAMING_PAD]"),
            word=tekken.control("[STREAMING_WORD]"),
            languages=LANGUAGES,
        )
        source = self._model.model
        delays = torch.stack([source.time_embedding(torch.tensor([float(d)])) for d in info.delays])
        scales = [1 + layer.ada_rms_norm(delays) for layer in source.language_model.layers]
        np.savez(
            bundle / info.constants_file,
            scales=torch.stack(scales, dim=1).numpy(),
            feature_tail=np.zeros((1, 2, audio.num_mel_bins), np.float32),
            hidden_tail=np.zeros((1, 1, audio.hidden_size), np.float32),
        )
        self.graphs = build_graphs(self._model, info)

    def calibrate(self, backend: Backend) -> None:
        model = self._frame_model(backend)
        for samples, tokens in [*self._clips(model, "calibration")][CALIBRATION_CLIPS]:
            self._force(model, samples, tokens, ())

    def probe(self, backend: Backend) -> Floats:
        model = self._frame_model(backend)
        samples, tokens = next(self._clips(model, "parity"))
        streamed = self._force(model, samples, tokens, _PROBE_RUNS)
        return np.concatenate([streamed, self._force(model, samples, tokens, (), offline=True)])

    def reference(self) -> Floats:
        info, config = self.pipeline, self._model.config
        samples, tokens = next(self._clips(self._frame_model(EagerBackend(self.graphs)), "parity"))
        config.audio_config.sliding_window = info.encoder.window
        config.text_config.sliding_window = info.decoder.window
        batch = self._extractor(samples, sampling_rate=forced.SAMPLE_RATE, return_tensors="pt")
        output = self._model(
            torch.tensor([tokens]),
            batch.input_features,
            num_delay_tokens=info.delays[0],
            use_cache=False,
        )
        del self._model  # the graphs keep what they need of it
        return np.concatenate([output.logits[0].numpy()] * 2)

    def _frame_model(self, backend: Backend) -> FrameModel:
        return FrameModel(self.pipeline, backend, self._bundle.joinpath)

    def _clips(self, model: FrameModel, use: str) -> Iterator[tuple[Floats, list[int]]]:
        """Padded audio, and a token for each step: its words, spread evenly among pads."""
        info, delay = self.pipeline, self.pipeline.delays[0]
        for row, speech in forced.read_clips(use):
            samples = np.concatenate([model.lead(), speech, model.flush(len(speech), delay)])
            tokens, words = model.prompt(delay), row["text"].split()
            first, steps = len(tokens), len(speech) // model.step_samples
            for index, word in enumerate(words, 1):
                tokens += [info.pad] * (first + steps * index // len(words) - len(tokens))
                tokens += [info.word, *self._tekken.spell(f" {word}")]
            count = len(samples) // model.step_samples
            yield samples, (tokens + [info.pad] * count)[:count]

    def _force(
        self,
        model: FrameModel,
        samples: Floats,
        tokens: list[int],
        runs: tuple[int, ...],
        *,
        offline: bool = False,
    ) -> Floats:
        info, per_step = self.pipeline, self.pipeline.mel_frames_per_step
        features = model.front_end.features(
            model.front_end.log_mel(samples), len(tokens) * per_step
        )
        whole = encode_offline(model, features) if offline else None
        caches, logits, start, counts = Caches(model, info.delays[0]), [], 0, iter(runs)
        while start < len(tokens):
            stop = min(start + next(counts, STEPS_AT_ONCE), len(tokens))
            part = features[start * per_step : stop * per_step]
            audio = caches.encode(part) if whole is None else whole[start:stop]
            logits.append(caches.decode(tokens[start:stop], audio, range(stop - start)))
            caches.decoder.keep(stop - start)
            start = stop
        return np.concatenate(logits)


def encode_offline(model: FrameModel, features: Floats) -> Floats:
    """Whole steps of features [F, M], to audio [steps, W], with no cache."""
    info = model.info
    frames = np.arange(len(features) // info.mel_frames_per_step * info.frames_per_step)
    inputs = {"features": features[None], **window_inputs(info.encoder, frames[:0], frames)}
    audio: Floats = model.backend.run("encoder", inputs)["audio"][0]
    return audio


def _ring(config: Any, option: str, wanted: int | None, per_step: int) -> RingInfo:
    if wanted is not None and not 2 <= wanted <= config.sliding_window:
        raise ExportError(
            f"the {option.replace('_', ' ')} must be 2 to {config.sliding_window}, not {wanted}"
        )
    theta = float(config.rope_parameters["rope_theta"])
    return RingInfo(
        wanted or config.sliding_window, STEPS_AT_ONCE * per_step, config.head_dim, theta
    )
