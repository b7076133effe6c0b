"""What the readers hand over, and what `load` returns."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

type Split = tuple[Any, np.ndarray]  # The inputs are an array, a DataFrame or `ImagesOnDisk`.

MAX_VALUES = 4_000_000_000  # In one split: 16 GB as float32.
_MOST_LISTED = 12
_ADVICE = "Use fewer or smaller examples, or a folder of images with `on_disk=True`, as the commands do."


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """A labelled data set.

    Attributes:
        train, test: `(x, y)` with float32 inputs and int32 class numbers, or None where the source lacks that
            part. A source that isn't divided is all `train`. For a table with text features, `x` is a
            DataFrame of float32 and str columns.
        class_names: The name of each class number, if the source or the caller gave names.
        bounds: The range of valid inputs for images; None for tables and sequences.
        feature_names: A table's columns, in the order of `x`.
        public: Whether this is a well-known public set, whose examples a report may show.
    """

    train: Split | None
    test: Split | None
    class_names: tuple[str, ...] | None = None
    bounds: tuple[float, float] | None = None
    feature_names: tuple[str, ...] | None = None
    public: bool = False

    @property
    def evaluation(self) -> Split:
        """The examples to evaluate on: the test part, or else all there is."""
        return self._splits[-1]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.evaluation[0].shape[1:]

    @property
    def num_classes(self) -> int:
        return len(self.class_names or ()) or 1 + max(int(y.max()) for _, y in self._splits)

    def __str__(self) -> str:
        """What was read: each part's size, and its examples in each class."""
        lines = []
        for part, split in (("training", self.train), ("test", self.test)):
            if split is not None:
                found, counts = np.unique(split[1], return_counts=True)
                names = self.class_names or range(self.num_classes)
                classes = [f"{names[label]} {count:,}" for label, count in zip(found, counts, strict=True)]
                more = len(classes) - _MOST_LISTED
                part = f"{part} " * (self.test is not None)
                lines.append(
                    f"{len(split[1]):,} {part}examples of {'×'.join(map(str, self.input_shape))} values: "
                    f"{', '.join(classes[:_MOST_LISTED])}{f' and {more:,} more classes' * (more > 0)}."
                )
        return "\n".join(lines)

    @property
    def _splits(self) -> list[Split]:
        return [split for split in (self.train, self.test) if split is not None]


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A source as it is stored: "train" and "test" parts of any type, with labels as numbers or text."""

    splits: dict[str, Split]
    class_names: Sequence[str] | None = None
    feature_names: tuple[str, ...] | None = None


def check_size(shape: Sequence[int], source: object) -> None:
    """Refuse, before reading them, examples that are too many to hold in memory."""
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"{source} holds {' × '.join(f'{size:,}' for size in shape)} values, over the limit of "
            f"{MAX_VALUES:,}. {_ADVICE}"
        )


@contextlib.contextmanager
def fitting_in_memory(source: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ValueError(f"{source} doesn't fit in this machine's memory. {_ADVICE}") from None
