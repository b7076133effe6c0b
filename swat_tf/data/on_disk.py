"""Decoded images in a temporary file, so that a folder of any size takes the same memory."""

import array
import copy
import dataclasses
import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_BLOCK_VALUES = 2**21


class _Store:
    """8-bit images of one height and width, end to end. The file has no name, and goes with the process."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self._ends, self.shape = array.array("q", [0]), (0, 0, 0)
        self.darkest, self.lightest = 255, 0
        try:
            for image in images:
                self._ends.append(self._ends[-1] + self._file.write(image.tobytes()))
                self.shape = max(self.shape, image.shape)  # One colour image makes them all colour.
                self.darkest, self.lightest = min(self.darkest, image.min()), max(self.lightest, image.max())
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"The decoded images can't be kept in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR "
                "to a folder with a byte free for each of their values."
            ) from None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def read(self, number: int) -> np.ndarray:
        # A memory map would count every page that it has touched toward the process's memory.
        with self._lock:
            self._file.seek(self._ends[number])
            stored = self._file.read(self._ends[number + 1] - self._ends[number])
        return np.frombuffer(stored, np.uint8).reshape(*self.shape[:2], -1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImagesOnDisk:
    """Stands in for an array of images. A slice, a mask or a list picks rows, and `np.asarray` reads them.

    `fit`, `evaluate` and their kin take it as `x`, and read a batch at a time.
    """

    _store: _Store
    _rows: np.ndarray
    _levels: np.ndarray  # What each of the 256 stored values becomes, in rising order.

    ndim = 4

    @classmethod
    def of(cls, images: Iterable[np.ndarray]) -> ImagesOnDisk:
        store = _Store(images)
        return cls(store, np.arange(len(store)), np.arange(256, dtype=np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._store.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._levels.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"ImagesOnDisk(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return np.asarray(self[[rows]])[0]
        if isinstance(rows, tuple):
            raise IndexError("Images on disk are picked by row only. Read them first, with `np.asarray`.")
        return copy.replace(self, _rows=self._rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        images = np.empty(self.shape, self.dtype)
        for image, number in zip(images, self._rows.tolist(), strict=True):
            image[...] = self._levels.take(self._store.read(number))
        return images if dtype is None else images.astype(dtype, copy=False)

    def in_blocks(self) -> Iterator[np.ndarray]:
        size = max(1, _BLOCK_VALUES // math.prod(self.shape[1:]))
        return (np.asarray(self[start : start + size]) for start in range(0, len(self), size))

    def min(self, axis: int | None = None) -> Any:
        """A bound that needs no reading: the lowest value in any stored image, picked or not."""
        return self._levels[self._store.darkest]

    def max(self, axis: int | None = None) -> Any:
        return self._levels[self._store.lightest]

    def scaled(self, levels: np.ndarray) -> ImagesOnDisk:
        return copy.replace(self, _levels=levels)


def as_rows(values: Any) -> Any:
    """An array, or images that stay on disk."""
    return values if isinstance(values, ImagesOnDisk) else np.asarray(values)


def concatenate(parts: Sequence[Any]) -> Any:
    """Joins rows that were picked from one source."""
    if not isinstance(parts[0], ImagesOnDisk):
        return np.concatenate(parts)
    return copy.replace(parts[0], _rows=np.concatenate([part._rows for part in parts]))
