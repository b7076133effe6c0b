"""Turns one image into 8-bit pixels of a wanted size."""

import contextlib
import dataclasses
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from swat_tf.data.containers import check_size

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
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "area", "lanczos3", "lanczos5")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How an image becomes pixels. `load` describes each setting."""

    shape: Sequence[int] | None
    version: int
    crop: float | None
    interpolation: str

    def __post_init__(self) -> None:
        if self.version not in range(FIRST_READING, LATEST_READING + 1):
            raise ValueError(f"`image_reading` must be 1 or 2. Received: {self.version!r}.")
        shape = (1, 1) if self.shape is None else self.shape
        if len(shape) < 2 or min(shape) < 1 or tuple(shape[2:]) not in ((), (1,), (3,)):
            raise ValueError(
                f"`image_shape` must be (height, width) or (height, width, 1 or 3), not {shape}."
            )
        check_size(shape, "An image of `image_shape`")
        if not 0 <= (self.crop or 0) <= 1:
            raise ValueError(f"`crop` is the share of each image to keep, up to 1. Received: {self.crop!r}.")
        if self.interpolation not in _INTERPOLATIONS:
            raise ValueError(f"`interpolation` must be one of: {', '.join(_INTERPOLATIONS)}.")


def decode(path: Path, reading: Reading) -> np.ndarray:
    """Unless the reading says otherwise, a grey file gives one channel."""
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            opened.load()  # It turns a TIFF upright, and drops that tag.
            image = _in_8_bits(opened, path)
            channels = 1 if image.mode in ("1", "L", "LA") else 3
            if reading.version > FIRST_READING:
                turn = _turn_of(opened)
                image = _on_white(image if turn is None else image.transpose(turn))
            return conform(image, (*(reading.shape or image.size[::-1]), channels)[:3], reading)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} can't be read as an image ({error}). Replace or remove it.") from None


def conform(image: Image.Image, shape: Sequence[int], reading: Reading) -> np.ndarray:
    """The image as uint8 (height, width, channels), cropped or stretched if need be."""
    mode, size = "L" if shape[2] == 1 else "RGB", (shape[1], shape[0])
    image = _centre(image, size, reading.crop) if reading.crop else image
    image = image if image.mode == mode else image.convert(mode)  # `convert` would copy it.
    if reading.version == FIRST_READING or image.size == size:
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR)).reshape(shape)
    import tensorflow as tf  # It takes seconds, and no other reader needs it.

    # As `keras.utils.image_dataset_from_directory` does. Pillow would blur the image first.
    with tf.device("CPU"):
        resized = tf.image.resize(np.atleast_3d(np.asarray(image)), shape[:2], reading.interpolation)
    return np.rint(resized).clip(0, 255).astype(np.uint8)


def _centre(image: Image.Image, size: tuple[int, int], share: float) -> Image.Image:
    """This share of the largest centred box with the proportions of `size`, rounded as Keras does."""
    largest = (image.height * size[0] // size[1], image.width * size[1] // size[0])
    width, height = (max(int(share * min(pair)), 1) for pair in zip(image.size, largest, strict=True))
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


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
