"""Turns one image into 8-bit pixels of a wanted size."""

import contextlib
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

_JPEG = (".jfif", ".jpe", ".jpeg", ".jpg")
SUFFIXES = (*_JPEG, ".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A model must be tested on the pixels that it was trained on, so each way of reading keeps its number.
FIRST_READING, LATEST_READING = 1, 2


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) < 2 or min(shape) < 1 or tuple(shape[2:]) not in ((), (1,), (3,)):
        raise ValueError(f"`image_shape` must be (height, width) or (height, width, 1 or 3), not {shape}.")


def decode(path: Path, shape: Sequence[int] | None, reading: int) -> np.ndarray:
    """Unless `shape` says otherwise, a grey file gives one channel."""
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            opened.load()  # It turns a TIFF upright, and drops that tag.
            image = _in_8_bits(opened, path)
            channels = 1 if image.mode in ("1", "L", "LA") else 3
            if reading > FIRST_READING:
                turn = _turn_of(opened)
                image = _on_white(image if turn is None else image.transpose(turn))
            return conform(image, (*(shape or image.size[::-1]), channels)[:3], reading)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} can't be read as an image ({error}). Replace or remove it.") from None


def conform(image: Image.Image, shape: Sequence[int], reading: int) -> np.ndarray:
    """The image as uint8 (height, width, channels), stretched if need be."""
    mode, size = "L" if shape[2] == 1 else "RGB", (shape[1], shape[0])
    image = image if image.mode == mode else image.convert(mode)  # `convert` would copy it.
    if reading == FIRST_READING or image.size == size:
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR)).reshape(shape)
    import tensorflow as tf  # It takes seconds, and no other reader needs it.

    # As `keras.utils.image_dataset_from_directory` does. Pillow would blur the image first.
    with tf.device("CPU"):
        return np.rint(tf.image.resize(np.atleast_3d(np.asarray(image)), shape[:2])).astype(np.uint8)


def _in_8_bits(image: Image.Image, path: Path) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        levels = np.asarray(image)
        if 0 < levels.max() < 2**12:
            warnings.warn(
                "Some 16-bit images use 12 bits or fewer, and are read as almost black. If all do, scale "
                "them to the range from 0 to 1, and save an .npz.",
                stacklevel=1,
            )
        return Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError(f"{path} has 32 bits a pixel, and so no set range. Scale it, and save an .npz.")
    return image


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on those that cameras mistype."""
    with contextlib.suppress(SyntaxError, struct.error):  # A viewer ignores damaged tags.
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if shown.getcolors(1) and not image.getcolors(1):
        warnings.warn(
            "Some images are white on a transparent background, and are read as all white. Save them on a "
            "dark background.",
            stacklevel=1,
        )
    return shown
