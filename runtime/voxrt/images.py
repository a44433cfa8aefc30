"""Images as people have them, to the pixels that an image encoder takes."""

from __future__ import annotations

import io
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, Union

import numpy as np

from voxrt.arrays import Floats
from voxrt.errors import ImageError, one_line
from voxrt.manifest import ImageInfo

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = Union[str, os.PathLike[str], BinaryIO, "Image"]

MAX_PIXELS = 170_000_000  # just under what Pillow itself refuses
MAX_ASPECT = 500
# Not every format that Pillow knows: it hands EPS to Ghostscript, for one.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".jp2"),
)
_HINT = "give a JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF file"


def read_image(source: ImageSource) -> Image:
    """Upright, in 8-bit RGB, and on white where it was transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    name = f"{os.fspath(source)}: " if isinstance(source, str | os.PathLike) else ""
    try:
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                source = stack.enter_context(Path(source).open("rb"))
            image = source if isinstance(source, Image.Image) else _open(source)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT * min(image.size) or not image.width:
                raise ImageError(f"{name}one side is over {MAX_ASPECT} times the other; crop it")
            return _to_rgb(ImageOps.exif_transpose(image))
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name}it has over {MAX_PIXELS:,} pixels; shrink it first") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"{name}this is not an image in a known format; {_HINT}") from error
    except Exception as error:  # each decoder raises its own types
        cause = getattr(error, "strerror", None) or f"it is damaged ({one_line(error)})"
        raise ImageError(f"{name}{cause}; check the file") from error


def _open(file: BinaryIO) -> Image:
    from PIL import Image, UnidentifiedImageError

    if not hasattr(file, "read"):
        raise ImageError(f"{type(file).__name__} is not a path, an open file or a Pillow image")
    file = file if file.seekable() else io.BytesIO(file.read())
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        import pillow_heif

        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
        image: Image.Image = pillow_heif.HeifImageFile(file)  # registering it would change Pillow
        return image


def _to_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        levels = np.nan_to_num(np.asarray(image, np.float32))
        # Only 16 bits have a fixed white. In 32, it is the first usual one that holds the picture.
        whites = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
        peak = float(levels.max())
        levels *= 255 / next((white for white in whites if peak <= 1.1 * white), peak)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pixels(image: Image, info: ImageInfo) -> Floats:
    """[3, S, S]: the short side resized to S and the middle cropped, as torchvision would."""
    from PIL import Image

    size = info.size
    width, height = (int(size * side / min(image.size)) for side in image.size)
    resized = image.resize((width, height), Image.Resampling[info.resampling.upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    levels = np.asarray(resized.crop((left, top, left + size, top + size)), np.float32) / 255
    normalised = (levels - np.array(info.mean, np.float32)) / np.array(info.deviation, np.float32)
    return np.ascontiguousarray(normalised.transpose(2, 0, 1), np.float32)
