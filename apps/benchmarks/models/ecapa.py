"""ECAPA beside SpeechBrain's own modules."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import voxrt
from benchmarks.models.jobs import THREADS, apart, median_ms, use_torch
from benchmarks.references import make_importable
from benchmarks.speech import SAMPLE_RATE, recordings
from voxrt.arrays import Floats
from voxrt.bundle import Bundle

SECONDS = (0.5, 3, 30)
HEADER = [
    "engine",
    *(f"{s} s: ms (SpeechBrain / this)" for s in SECONDS),
    "worst log-probability error",
]


def speechbrain_modules(channels: int = 1024) -> tuple[Any, Any, Any]:
    """A function from samples [B, N] to scores and embeddings, and its two modules with weights."""
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
    from speechbrain.lobes.models.Xvector import Classifier
    from speechbrain.processing.features import InputNormalization

    torch, features = use_torch(), Fbank(n_mels=60, left_frames=0, right_frames=0, deltas=False)
    normalise = InputNormalization(norm_type="sentence", std_norm=False).eval()
    embedder = ECAPA_TDNN(60, channels=[channels] * 4 + [3 * channels], lin_neurons=256).eval()
    classifier = Classifier([None, None, 256], lin_neurons=512, out_neurons=107).eval()

    def run(samples: Any) -> tuple[Any, Any]:
        whole = torch.ones(len(samples))
        embedding = embedder(normalise(features(samples), whole), whole)
        return classifier(embedding)[:, 0], embedding[:, 0]

    return run, embedder, classifier


def _speechbrain(checkpoint: Path, clips: list[Floats]) -> list[tuple[float, Floats]]:
    make_importable()
    torch, (run, *parts) = use_torch(), speechbrain_modules()
    for part, name in zip(parts, ("embedding_model.ckpt", "classifier.ckpt"), strict=True):
        part.load_state_dict(torch.load(checkpoint / name, weights_only=True))
    return _timed(lambda clip: run(torch.from_numpy(clip[None]))[0].numpy(), clips)


def _own(bundle: Path, clips: list[Floats]) -> list[tuple[float, Floats]]:
    return _timed(voxrt.load(bundle, threads=THREADS)._scorer().logits, clips)


def _timed(score: Any, clips: list[Floats]) -> list[tuple[float, Floats]]:
    return [(median_ms(lambda clip=clip: score(clip)), score(clip)) for clip in clips]  # type: ignore[misc]


def run(checkpoint: Path, bundles: Sequence[Path], speech: Path) -> Iterator[list[str]]:
    samples = recordings(speech, "long")[0].samples()[2 * SAMPLE_RATE :]
    clips = [samples[: int(seconds * SAMPLE_RATE)] for seconds in SECONDS]
    theirs = apart(_speechbrain, checkpoint, clips)
    yield ["SpeechBrain", *(f"{ms:.1f}" for ms, _ in theirs), ""]
    for bundle in bundles:
        pairs, manifest = (
            list(zip(apart(_own, bundle, clips), theirs, strict=True)),
            Bundle.open(bundle).manifest,
        )
        times = (f"{ours[0]:.1f} ({other[0] / ours[0]:.1f})" for ours, other in pairs)
        worst = max(np.abs(ours[1] - other[1]).max() for ours, other in pairs)
        yield [f"{manifest.target} {manifest.precision}", *times, f"{worst:.2g}"]
