"""Folders of image files, one subfolder per class."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from swat_tf.data.containers import Stored, check_size

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_PARTS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
# Smaller files take longer to open than to decode, and opening holds Python's lock.
_THREADS_FROM_BYTES = 8000
_MOST_THREADS = 8


def read(folder: Path, shape: Sequence[int] | None, test_only: bool) -> Stored:
    classes = {part: _subfolders(root) for part, root in _parts(folder).items()}
    # Alphabetical, as in Keras's own loader.
    names = sorted({path.name for paths in classes.values() for path in paths})
    files = {part: [(f, c.name) for c in paths for f in _image_files(c)] for part, paths in classes.items()}
    for part, found in files.items():
        if not found:
            raise ValueError(
                f"{folder} has no {part} data. Expected images in one subfolder per class (optionally under "
                "train/ and test/), IDX files, or train.csv and test.csv."
            )
    if test_only and "test" in files:
        files = {"test": files["test"]}
    x = _decode_all([path for found in files.values() for path, _ in found], shape, folder)
    inputs = np.split(x, [len(files["train"])]) if len(files) == 2 else [x]
    labels = [np.array([name for _, name in found]) for found in files.values()]
    return Stored(dict(zip(files, zip(inputs, labels, strict=True), strict=True)), names)


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) < 2 or min(shape) < 1 or tuple(shape[2:]) not in ((), (1,), (3,)):
        raise ValueError(f"`image_shape` must be (height, width) or (height, width, 1 or 3), not {shape}.")


def conform(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """The image as uint8 (height, width, channels), stretched if need be."""
    mode = "L" if shape[2] == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)  # `convert` would copy it.
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)).reshape(shape)


def _parts(folder: Path) -> dict[str, Path]:
    children = {path.name.lower(): path for path in _subfolders(folder)}
    parts = {
        part: children[name] for part, names in _PARTS.items() for name in names[::-1] if name in children
    }
    # "train" is also a class, in a set of vehicles: a part has subfolders or only other parts beside it.
    only_parts = set(children) <= {name for names in _PARTS.values() for name in names}
    return parts if parts and (only_parts or any(map(_subfolders, parts.values()))) else {"train": folder}


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _visible(path.name) and path.is_dir())


def _image_files(folder: Path) -> list[Path]:
    found = []
    for parent, children, names in os.walk(folder):
        children[:] = filter(_visible, children)
        found += [Path(parent, name) for name in names if _visible(name) and name.lower().endswith(_SUFFIXES)]
    return sorted(found, key=str)


def _decode_all(paths: list[Path], shape: Sequence[int] | None, folder: Path) -> np.ndarray:
    """The images as one uint8 array. Unless `shape` says otherwise, it has one channel if all are grey."""
    if shape is not None:
        check_shape(shape)
        check_size((len(paths), *shape), folder)
    first = _decode(paths[0], shape)
    check_size((len(paths), *first.shape), folder)
    x = np.empty((len(paths), *first.shape), np.uint8)
    with _decoding(paths, shape) as decoded:
        for row, (path, pixels) in enumerate(zip(paths, decoded, strict=True)):
            if pixels.shape[:2] != first.shape[:2]:
                sizes = [f"{p} is {a.shape[0]}×{a.shape[1]}" for p, a in ((paths[0], first), (path, pixels))]
                raise ValueError(
                    f"The images differ in size: {' but '.join(sizes)}. Give `image_shape` to resize."
                )
            if pixels.shape[2] > x.shape[3]:
                check_size((len(paths), *pixels.shape), folder)
                x = x.repeat(3, axis=3)
            x[row] = pixels
    return x


@contextlib.contextmanager
def _decoding(paths: list[Path], shape: Sequence[int] | None) -> Iterator[Iterator[np.ndarray]]:
    """Yields the images in order. Large files are decoded on several threads."""
    decode = functools.partial(_decode, shape=shape)
    if paths[0].stat().st_size < _THREADS_FROM_BYTES:
        yield map(decode, paths)
        return
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        yield pool.map(decode, paths)
    finally:
        pool.shutdown(cancel_futures=True)


def _decode(path: Path, shape: Sequence[int] | None) -> np.ndarray:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError(f"{path} has more than 8 bits a pixel. Scale such images, and save an .npz.")
            channels = 1 if image.mode in ("1", "L", "LA") else 3
            return conform(image, (*(shape or image.size[::-1]), channels)[:3])
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} can't be read as an image ({error}). Replace or remove it.") from None
