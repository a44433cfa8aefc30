"""CLIP beside open_clip, from a file or a text to its embedding."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import voxrt
from benchmarks.models.jobs import THREADS, apart, elapsed_ms, use_torch
from benchmarks.references import make_importable
from voxrt.arrays import Floats
from voxrt.bundle import Bundle

HEADER = ["engine", "ms an image", "ms a short text", "least cosine"]
TEXTS = [
    f"a photo of a {x}." for x in ("cat", "rocket", "cup of coffee", "red brick wall", "horse")
] * 4


def _timed(embed_image: Any, embed_text: Any, paths: list[Path]) -> tuple[float, float, Floats]:
    found: list[Any] = []

    def median_ms(embed: Any, items: Sequence[Any]) -> float:
        embed(items[0])
        return float(np.median([elapsed_ms(partial(keep, embed, item)) for item in items]))

    def keep(embed: Any, item: Any) -> None:
        found.append(embed(item))

    return median_ms(embed_image, paths), median_ms(embed_text, TEXTS), np.stack(found)


def _open_clip(checkpoint: Path, paths: list[Path]) -> tuple[float, float, Floats]:
    make_importable()
    import open_clip
    from PIL import Image

    use_torch()
    config = json.loads((checkpoint / "open_clip_config.json").read_bytes())["model_cfg"]
    model = open_clip.CLIP(**config).eval()
    open_clip.load_checkpoint(model, str(next(checkpoint.glob("open_clip_*model.*"))))
    prepare = open_clip.image_transform(config["vision_cfg"]["image_size"], is_train=False)
    tokenize = open_clip.SimpleTokenizer()
    return _timed(
        lambda path: model.encode_image(prepare(Image.open(path))[None], True)[0].numpy(),
        lambda text: model.encode_text(tokenize(text), True)[0].numpy(),
        paths,
    )


def _own(bundle: Path, paths: list[Path]) -> tuple[float, float, Floats]:
    model = voxrt.load(bundle, threads=THREADS)
    return _timed(model.embed_image, model.embed_text, paths)


def run(checkpoint: Path, bundles: Sequence[Path], images: Path) -> Iterator[list[str]]:
    paths = sorted(path for path in images.iterdir() if path.suffix in (".jpg", ".png"))
    *theirs_ms, expected = apart(_open_clip, checkpoint, paths)
    yield ["open_clip fp32", *(f"{ms:.0f}" for ms in theirs_ms), ""]
    for bundle in bundles:
        (*ours_ms, found), manifest = apart(_own, bundle, paths), Bundle.open(bundle).manifest
        times = (f"{a:.1f} ({b / a:.1f}x)" for a, b in zip(ours_ms, theirs_ms, strict=True))
        yield [
            f"{manifest.target} {manifest.precision}",
            *times,
            f"{(found * expected).sum(-1).min():.6f}",
        ]
