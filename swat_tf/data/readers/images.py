"""Folders of image files, one subfolder per class."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from swat_tf.data.containers import Stored, check_size
from swat_tf.data.readers import layout, pixels

# Smaller files take longer to open than to decode, and opening holds Python's lock.
_THREADS_FROM_BYTES = 8000
_MOST_THREADS = 8


def read(
    folder: Path,
    shape: Sequence[int] | None,
    test_only: bool,
    class_names: Sequence[str] | None,
    reading: int,
) -> Stored:
    files = layout.find(folder, class_names)
    # Alphabetical, as in Keras's own loader.
    names = sorted({name for found in files.values() for _, name in found})
    if test_only and "test" in files:
        files = {"test": files["test"]}
    x = _decode_all([path for found in files.values() for path, _ in found], shape, reading, folder)
    inputs = np.split(x, [len(files["train"])]) if len(files) == 2 else [x]
    labels = [np.array([name for _, name in found]) for found in files.values()]
    return Stored(dict(zip(files, zip(inputs, labels, strict=True), strict=True)), names)


def _decode_all(paths: list[Path], shape: Sequence[int] | None, reading: int, folder: Path) -> np.ndarray:
    """The images as one uint8 array. Unless `shape` says otherwise, it has one channel if all are grey."""
    if shape is not None:
        pixels.check_shape(shape)
        check_size((len(paths), *shape), folder)
    decode = functools.partial(pixels.decode, shape=shape, reading=reading)
    first = decode(paths[0])
    check_size((len(paths), *first.shape), folder)
    x = np.empty((len(paths), *first.shape), np.uint8)
    with _decoding(paths, decode) as decoded:
        for row, (path, image) in enumerate(zip(paths, decoded, strict=True)):
            if image.shape[:2] != first.shape[:2]:
                sizes = [f"{p} is {a.shape[0]}×{a.shape[1]}" for p, a in ((paths[0], first), (path, image))]
                raise ValueError(
                    f"The images differ in size: {' but '.join(sizes)}. Give `image_shape` to resize."
                )
            if image.shape[2] > x.shape[3]:
                check_size((len(paths), *image.shape), folder)
                x = x.repeat(3, axis=3)
            x[row] = image
    return x


@contextlib.contextmanager
def _decoding(paths: list[Path], decode: Callable[[Path], np.ndarray]) -> Iterator[Iterator[np.ndarray]]:
    """Yields the images in order. Large files are decoded on several threads."""
    if paths[0].stat().st_size < _THREADS_FROM_BYTES:
        yield map(decode, paths)
        return
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        yield pool.map(decode, paths)
    finally:
        pool.shutdown(cancel_futures=True)
