"""Images and text as vectors in one space, and labels for an image from how near they lie."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from voxrt.arrays import Floats, Tensors, log_softmax
from voxrt.backends import Backend
from voxrt.errors import OptionError
from voxrt.images import ImageSource, pixels, read_image
from voxrt.manifest import Embedding
from voxrt.results import Label
from voxrt.text.clip import ClipTokenizer
from voxrt.timing import stage

DEFAULT_TEMPLATE = "a photo of a {}."
MAX_BATCH = 32
Tower = TypeVar("Tower")


class Embedder:
    def __init__(self, info: Embedding, backend: Backend, path_of: Callable[[str], Path]) -> None:
        self._info, self._backend, self._path_of = info, backend, path_of

    @cached_property
    def tokenizer(self) -> ClipTokenizer:
        text = _tower(self._info.text, "text")
        return ClipTokenizer(text, self._path_of(text.tokenizer_file))

    def embed_image(self, images: ImageSource | Iterable[ImageSource]) -> Floats:
        info = _tower(self._info.image, "image")
        if (
            isinstance(images, str | bytes | np.ndarray)
            or hasattr(images, "read")
            or not isinstance(images, Iterable)
        ):
            return np.asarray(self.embed_image([images])[0])  # type: ignore[list-item]
        found = [np.zeros((0, self._info.size), np.float32)]
        for image in images:  # one at a time: on a CPU, a batch only overflows the cache
            with stage("read"):
                batch = pixels(read_image(image), info)[None]
            found.append(self._run("image_encoder", {"pixels": batch}))
        return np.concatenate(found)

    def embed_text(self, texts: str | Iterable[str]) -> Floats:
        if isinstance(texts, str):
            return np.asarray(self.embed_text([texts])[0])
        with stage("tokenize"):
            rows = [self.tokenizer.encode(text) for text in texts]
        return self.embed_tokens(rows)

    def embed_tokens(self, rows: Sequence[Sequence[int]]) -> Floats:
        """The encoder is causal and is read at the first end token, so nothing after that is
        computed. Texts of like length go together."""
        end = _tower(self._info.text, "text").end
        lengths = np.array([row.index(end) + 1 for row in rows], np.int64)
        found, order = np.zeros((len(rows), self._info.size), np.float32), np.argsort(lengths)
        for first in range(0, len(rows), MAX_BATCH):
            chosen = order[first : first + MAX_BATCH]
            tokens = np.zeros((len(chosen), lengths[chosen].max()), np.int64)
            for line, index in zip(tokens, chosen, strict=True):
                line[: lengths[index]] = rows[index][: lengths[index]]
            found[chosen] = self._run(
                "text_encoder", {"tokens": tokens, "lengths": lengths[chosen]}
            )
        return found

    def classifier(
        self, labels: Sequence[str], template: str
    ) -> Callable[[ImageSource], list[Label]]:
        _tower(self._info.image, "image")
        if isinstance(labels, str) or not labels or not all(label.strip() for label in labels):
            raise OptionError("give a list of one or more labels, none of them empty")
        if "{}" not in template:
            raise OptionError(
                f"the template needs a {{}} for the label, as in {DEFAULT_TEMPLATE!r}"
            )
        names = list(dict.fromkeys(labels))
        captions = self.embed_text([template.replace("{}", name) for name in names])

        def classify(image: ImageSource) -> list[Label]:
            similarity = captions @ self.embed_image([image])[0]
            probability = np.exp(log_softmax(self._info.logit_scale * similarity))
            return [
                Label(names[i], round(float(probability[i]), 4), round(float(similarity[i]), 4))
                for i in np.argsort(-similarity, kind="stable")
            ]

        return classify

    def _run(self, graph: str, inputs: Tensors) -> Floats:
        with stage(graph):
            vectors = self._backend.run(graph, inputs)["embedding"]
        unit: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
        return unit


def _tower(info: Tower | None, name: str) -> Tower:
    if info is None:
        raise OptionError(f"this bundle has no {name} encoder; export it again without --tower")
    return info
