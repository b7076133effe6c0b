"""Folders of image files, one subfolder per class."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageMode

from swat_tf.data.containers import Stored, check_size

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_PARTS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}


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
    if shape is not None:
        check_shape(shape)
    if shape is None or len(shape) == 2:
        shape = _common_shape([path for found in files.values() for path, _ in found], shape)
    splits = {}
    for part, found in files.items():
        check_size((len(found), *shape), folder)
        x = np.empty((len(found), *shape), np.uint8)
        for row, (path, _) in enumerate(found):
            x[row] = _decode(path, shape)
        splits[part] = x, np.array([name for _, name in found])
    return Stored(splits, names)


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) < 2 or min(shape) < 1 or tuple(shape[2:]) not in ((), (1,), (3,)):
        raise ValueError(f"`image_shape` must be (height, width) or (height, width, 1 or 3), not {shape}.")


def conform(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """The image as uint8 (height, width, channels), stretched if need be."""
    image = image.convert("L" if shape[2] == 1 else "RGB")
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
    return sorted(found)


def _common_shape(paths: list[Path], size: Sequence[int] | None) -> tuple[int, ...]:
    """The files' one size, unless it is given, and one channel if all are grey. Reads only headers."""
    sizes: dict[tuple[int, ...], Path] = {}
    channels = 1
    for path in paths:
        with _open(path) as image:
            sizes.setdefault(tuple(size or image.size[::-1]), path)
            channels = channels if image.mode in ("1", "L", "LA") else 3
        if len(sizes) > 1:
            found = " but ".join(f"{path} is {height}×{width}" for (height, width), path in sizes.items())
            raise ValueError(f"The images differ in size: {found}. Give `image_shape` to resize them.")
    return (*next(iter(sizes)), channels)


def _open(path: Path) -> Image.Image:
    try:
        image = Image.open(path, formats=_FORMATS)
    except (OSError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from None
    if np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:
        image.close()
        raise ValueError(f"{path} has more than 8 bits a pixel. Scale such images, and save them as .npz.")
    return image


def _decode(path: Path, shape: Sequence[int]) -> np.ndarray:
    with _open(path) as image:
        try:
            return conform(image, shape)
        except (OSError, SyntaxError) as error:
            raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} can't be read as an image ({error}). Replace or remove it.")
