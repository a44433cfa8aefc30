"""SpeechBrain's ECAPA-TDNN language identifier."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.errors import ExportError
from voxrt.manifest import BATCH_AXIS, LanguageIdentification, TensorInfo
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families.ecapa_checkpoint import load_part, read_dilations, read_languages
from voxrt_exporters.families.ecapa_graph import HOP, SAMPLE_RATE, Classifier
from voxrt_exporters.spec import Axis, ExportOptions, Family, GraphSpec, Input
from voxrt_exporters.speech import forced
from voxrt_exporters.vad import write_vad

SHORTEST_SAMPLES = 640  # a reflection needs more frames than it pads with
SIZES_S = {"short": 5, "usual": 16, "long": 60}
MAX_BATCH = 16


class Ecapa(Family):
    options = ("calibration",)
    float_by_default = True
    parity_method = (
        "language distributions on synthetic speech of three lengths in one padded batch; the "
        "source model is the unquantized graph in torch, on each clip alone"
    )

    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        dilations, languages = read_dilations(checkpoint), read_languages(checkpoint)
        source, head = (
            load_part(checkpoint, f"{x}.ckpt") for x in ("embedding_model", "classifier")
        )
        if len(languages) != head.out.w.out_features:
            raise ExportError(
                f"label_encoder.txt has {len(languages)} languages and the classifier "
                f"{head.out.w.out_features}; give the checkpoint's own"
            )
        self._calibration, longest = options.calibration, SIZES_S["long"] * SAMPLE_RATE
        self.pipeline = LanguageIdentification(
            write_vad(bundle), SAMPLE_RATE, HOP, SHORTEST_SAMPLES, longest, languages
        )
        listed = {
            i: {"code": code, "name": name} for i, (code, name) in enumerate(languages.items())
        }
        (bundle / "lang_map.json").write_text(json.dumps(listed, indent=1))
        rows, hops = Axis(BATCH_AXIS, 2, MAX_BATCH), Axis("hops", 11, longest // HOP, multiple=HOP)
        graph = GraphSpec(
            Classifier(source, head, dilations),
            {
                "audio": Input.of(torch.float32, rows, hops),
                "lengths": Input.of(torch.int64, rows, below=longest + 1),
            },
            {
                "log_probabilities": TensorInfo("float32", [BATCH_AXIS, len(languages)]),
                "embedding": TensorInfo("float32", [BATCH_AXIS, source.fc.conv.out_channels]),
            },
            sizes={
                name: {"hops": seconds * SAMPLE_RATE // HOP} for name, seconds in SIZES_S.items()
            },
            spectral=True,
        )
        self.graphs = {"classifier": graph}

    def calibrate(self, backend: Backend) -> None:
        for samples in forced.calibration_audio(self._calibration):
            _scores(backend, [samples])

    def probe(self, backend: Backend) -> Floats:
        return _scores(backend, [samples for _, samples in forced.read_clips("parity")])

    def reference(self) -> Floats:
        alone = (_scores(EagerBackend(self.graphs), [x]) for _, x in forced.read_clips("parity"))
        return np.concatenate(list(alone))


def _scores(backend: Backend, clips: Sequence[Floats]) -> Floats:
    lengths = np.array([max(len(clip), SHORTEST_SAMPLES) for clip in clips], np.int64)
    width = lengths.max() + -lengths.max() % HOP
    audio = np.stack([np.pad(clip, (0, width - len(clip))) for clip in clips])
    return backend.run("classifier", {"audio": audio, "lengths": lengths})["log_probabilities"]
