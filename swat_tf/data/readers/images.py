"""Folders of image files, one subfolder per class."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from swat_tf.core.progress import Progress
from swat_tf.data.containers import Stored
from swat_tf.data.on_disk import ImagesOnDisk
from swat_tf.data.readers import layout, pixels

# Smaller files take longer to open than to decode, and opening holds Python's lock.
_THREADS_FROM_BYTES = 8000
_MOST_THREADS = 8


def read(
    folder: Path,
    reading: pixels.Reading,
    test_only: bool,
    class_names: Sequence[str] | None,
    progress: Progress,
) -> Stored:
    """Decodes each file once, so a corrupt one is named now, and an epoch doesn't wait for a decoder."""
    files = layout.find(folder, class_names)
    # Alphabetical, as in Keras's own loader.
    names = sorted({name for found in files.values() for _, name in found})
    if test_only and "test" in files:
        files = {"test": files["test"]}
    x = ImagesOnDisk.of(_decoded([path for found in files.values() for path, _ in found], reading, progress))
    splits = {}
    for part, found in files.items():
        splits[part], x = (x[: len(found)], np.array([name for _, name in found])), x[len(found) :]
    return Stored(splits, names)


def _decoded(paths: list[Path], reading: pixels.Reading, progress: Progress) -> Iterator[np.ndarray]:
    first = None
    with _decoding(paths, functools.partial(pixels.decode, reading=reading)) as decoded:
        for done, (path, image) in enumerate(zip(paths, decoded, strict=True), 1):
            first = image if first is None else first
            if image.shape[:2] != first.shape[:2]:
                sizes = [f"{p} is {a.shape[0]}×{a.shape[1]}" for p, a in ((paths[0], first), (path, image))]
                raise ValueError(
                    f"The images differ in size: {' but '.join(sizes)}. Give `image_shape` to resize."
                )
            progress(done, len(paths), "Reading images")
            yield image


@contextlib.contextmanager
def _decoding(paths: list[Path], decode: Callable[[Path], np.ndarray]) -> Iterator[Iterator[np.ndarray]]:
    """Yields the images in order. Large files are decoded on several threads."""
    if paths[0].stat().st_size < _THREADS_FROM_BYTES:
        yield map(decode, paths)
        return
    threads = min(os.process_cpu_count() or 1, _MOST_THREADS)
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        yield pool.map(decode, paths, buffersize=4 * threads)
    finally:
        pool.shutdown(cancel_futures=True)
