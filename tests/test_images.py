"""Images as people have them give the pixels that a clean one does."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from material import shared
from voxrt import ImageError
from voxrt.images import read_image
from voxrt_exporters.families.clip import _scene

CLEAN = _scene(3)
GREY = CLEAN.convert("L")


def saved(image, form, **options):
    file = io.BytesIO()
    if form == "HEIC":
        pillow_heif.from_pillow(image).save(file, quality=90, **options)
    else:
        image.save(file, form, **options)
    return io.BytesIO(file.getvalue())


def error(found, expected):
    assert found.mode == "RGB"
    return np.abs(np.asarray(found, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("image", "form", "expected"),
    [
        *((CLEAN, form, CLEAN) for form in ("JPEG", "WEBP", "HEIC", "AVIF", "BMP", "TIFF", "GIF")),
        (CLEAN.convert("CMYK"), "JPEG", CLEAN),
        (CLEAN.quantize(), "PNG", CLEAN),
        (CLEAN.convert("RGBA"), "PNG", CLEAN),
        *((GREY.convert(mode), "TIFF", GREY) for mode in "IF"),
        (Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF", GREY),
        (GREY.convert("LA"), "PNG", GREY),
        *(
            (Image.fromarray(np.asarray(GREY, np.uint16) * 257), form, GREY)
            for form in ("PNG", "TIFF")
        ),
    ],
)
def test_formats_and_modes(image, form, expected):
    assert error(read_image(saved(image, form)), expected) < 4


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "HEIC", "TIFF"])
def test_a_turned_photo_comes_upright(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(CLEAN.rotate(90, expand=True), form, exif=exif.tobytes())
    assert error(read_image(file), CLEAN) < 4


def test_every_exif_orientation():
    first, *others = map(read_image, sorted(shared("images/exif").glob("*.jpg")))
    assert len(others) == 7 and max(error(image, first) for image in others) < 8


def test_what_is_transparent_is_white_whatever_it_hides():
    hidden = CLEAN.convert("RGBA")
    hidden.putalpha(0)
    assert error(read_image(saved(hidden, "PNG")), Image.new("RGB", CLEAN.size, "white")) == 0


def claiming(width, height):
    data = bytearray(saved(Image.new("1", (8, 8)), "PNG").getvalue())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return io.BytesIO(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (claiming(100_000, 100_000), "over 170,000,000 pixels"),
        (claiming(13_200, 13_200), "over 170,000,000 pixels"),
        (claiming(1, 1_000_000), "over 500 times"),
        (io.BytesIO(saved(CLEAN, "JPEG").read(2000)), "damaged"),
        (io.BytesIO(b""), "not an image"),
        (saved(CLEAN, "EPS"), "not an image"),
        ("no/such.png", "no/such.png: No such file"),
        (np.zeros((4, 4)), "ndarray is not a path"),
    ],
)
def test_bad_images_are_named(source, cause):
    with pytest.raises(ImageError, match=cause):
        read_image(source)
