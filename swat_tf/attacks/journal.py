"""Keeps each finished batch in a folder, so that interrupted work goes on where it stopped."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.formats import atomic, fingerprint

type Arrays = tuple[np.ndarray, ...]


class Journal:
    """Answers are filed under a digest of the question, so none can be mistaken for another's."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def check_chunk(self, arrays: Sequence[np.ndarray], first_index: int) -> None:
        """Refuses a dataset that gives other examples than it did in the first run."""
        path, digest = self._folder / "data" / str(first_index), fingerprint.of_arrays(arrays).encode()
        if not path.exists():
            atomic.write_bytes(path, digest)
        elif path.read_bytes() != digest:
            raise ValueError(
                f"{self._folder} holds work on other data. Use the same examples in the same order "
                "(without shuffling) to go on with it, or give a new folder."
            )

    def recall(self, question: Sequence[Any], compute: Callable[[], Arrays]) -> Arrays:
        path = self._folder / "batches" / f"{fingerprint.of_arrays(question)}.npz"
        if path.exists():
            with np.load(path, allow_pickle=False) as stored:
                return tuple(stored.values())
        answer = compute()
        with atomic.replacing(path) as scratch:
            np.savez(scratch, *answer)
        return answer
