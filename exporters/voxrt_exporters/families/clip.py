"""CLIP: its image encoder, its text encoder, or both."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.errors import ExportError
from voxrt.images import pixels, read_image
from voxrt.manifest import Embedding
from voxrt.pipelines.embedding import Embedder
from voxrt_exporters.distances import COSINE
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families.clip_checkpoint import load_source, write_tokenizer
from voxrt_exporters.families.clip_graphs import image_graph, text_graph
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import ExportOptions, Family
from voxrt_exporters.speech import forced

CALIBRATION_IMAGES, PARITY_IMAGES, LEAST_PHOTOGRAPHS = 8, 2, 6
_CALIBRATION_CAPTIONS = ("a photo of a dog.", "a diagram", "an old red bus in the rain", "food")
_PARITY_CAPTIONS = ("a photo of a cat.", "two people on a beach at sunset, seen from far away", "")


class Clip(Family):
    options = ("tower", "calibration")
    float_by_default = True
    distance = COSINE
    parity_method = "embeddings of two images, and of texts of several lengths in one batch"

    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        if options.tower not in (None, "image", "text"):
            raise ExportError(f"there is no tower {options.tower!r}; choose image or text")
        self._bundle, (self._model, image) = bundle, load_source(checkpoint)
        config, self.graphs, text = self._model.config, {}, None
        if options.tower != "text":
            self.graphs["image_encoder"] = image_graph(self._model)
        if options.tower != "image":
            self.graphs["text_encoder"] = text_graph(self._model)
            text = write_tokenizer(checkpoint, config.text_config, bundle)
        scale = float(self._model.logit_scale.exp())
        self._info = Embedding(
            config.projection_dim, scale, image if options.tower != "text" else None, text
        )
        self.pipeline = self._info
        # The user's own images come first. Those for parity are kept out of calibration.
        own = [
            read_image(path)
            for path in (options.calibration or ())[: CALIBRATION_IMAGES + PARITY_IMAGES]
        ]
        self._photographs = len(own)
        images = [*own, *map(_scene, range(len(own), CALIBRATION_IMAGES + PARITY_IMAGES))]
        self._images = {"parity": images[:PARITY_IMAGES], "calibration": images[PARITY_IMAGES:]}

    def accept(self, scheme: Scheme) -> None:
        # With these, a real ViT loses several points of cosine on photographs, and parity on drawn
        # images would not show it.
        unseen_loss = scheme.bits == 4 or scheme.activations == "calibrated"
        if unseen_loss and self._info.image and self._photographs < LEAST_PHOTOGRAPHS:
            raise ExportError(
                f"quantizing the image encoder this way needs {LEAST_PHOTOGRAPHS} or more typical "
                "photographs; give them with --calibration, or choose a higher precision"
            )

    def calibrate(self, backend: Backend) -> None:
        self._embed(backend, "calibration")

    def probe(self, backend: Backend) -> Floats:
        return self._embed(backend, "parity")

    def reference(self) -> Floats:
        found, info, model = [], self._info, self._model
        if info.image:
            batch = np.stack([pixels(image, info.image) for image in self._images["parity"]])
            found.append(model.get_image_features(torch.from_numpy(batch)).pooler_output)
        if info.text:
            tokenizer = Embedder(info, EagerBackend(self.graphs), self._bundle.joinpath).tokenizer
            rows = [tokenizer.encode(text) for text in _texts("parity")]
            padded = torch.tensor([row + [0] * (info.text.context - len(row)) for row in rows])
            found.append(model.get_text_features(padded).pooler_output)
        del self._model  # the graphs keep what they need of it
        return np.concatenate(found)

    def _embed(self, backend: Backend, use: str) -> Floats:
        embedder, found = Embedder(self._info, backend, self._bundle.joinpath), []
        if self._info.image:
            found.append(embedder.embed_image(self._images[use]))
        if self._info.text:
            found.append(embedder.embed_text(_texts(use)))
        return np.concatenate(found)


def _texts(use: str) -> Iterator[str]:
    yield from _PARITY_CAPTIONS if use == "parity" else _CALIBRATION_CAPTIONS
    yield from (row["text"] for row, _ in forced.read_clips(use))


def _scene(seed: int) -> Image.Image:
    """Shapes of all sizes that hide one another, which have the statistics of a photograph."""
    random, image = np.random.default_rng(seed), Image.new("RGB", (320, 256), "grey")
    draw, palette = ImageDraw.Draw(image), random.uniform(0, 255, (4, 3))
    for index in range(600):
        centre, reach = random.uniform(0, 320, 2), random.uniform(20, 300, 2) / (1 + index) ** 0.6
        colour = random.dirichlet([0.3] * 4) @ palette * random.uniform(0.5, 1)
        shape = draw.ellipse if index % 2 else draw.rectangle
        shape([*(centre - reach), *(centre + reach)], tuple(map(int, colour)))
    return image.filter(ImageFilter.GaussianBlur(0.4 * (seed % 4)))
