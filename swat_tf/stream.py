"""Reads arrays or a dataset once, a chunk at a time, and draws a stratified sample on the way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf.examples import as_inputs

_MOST_ROWS = 1024
_MOST_VALUES = 2**24


class Chunk(NamedTuple):
    """Float32 inputs, their class indices, and their positions in the user's data."""

    x: np.ndarray
    labels: np.ndarray
    indices: np.ndarray

    def rows(self, which: Any) -> Chunk:
        return Chunk(*(values[which] for values in self))

    @classmethod
    def join(cls, parts: Iterable[Chunk]) -> Chunk:
        return cls(*(np.concatenate(values) for values in zip(*parts, strict=True)))


class Source:
    """The user's examples, before the model has said how many classes there are.

    Attributes:
        example_shape: The shape of one example.
        in_memory: True for arrays, which can be checked in full before any work.
    """

    def __init__(self, x: Any, y: Any, input_shape: tuple[int | None, ...] | None, limit: int | None) -> None:
        self.in_memory = not isinstance(x, tf.data.Dataset)
        self._first_only = None
        if self.in_memory:
            pairs: Iterator[tuple[Any, Any]] = iter([(x, y)])
        else:
            if y is not None:
                raise ValueError("A dataset holds its own labels: leave `y` out.")
            if x.cardinality() == tf.data.INFINITE_CARDINALITY:
                if limit is None:
                    raise ValueError("The dataset is endless. Remove its `repeat()`, or pass `max_examples`.")
                self._first_only = limit
            pairs = _batches(x, input_shape)
        first_x, first_y = next(pairs, ([], None))
        first_x = as_inputs(first_x)
        self.example_shape: tuple[int, ...] = first_x.shape[1:]
        self._pairs = itertools.chain([(first_x, first_y)], pairs)

    def read(self, labels_of: Callable[[Any, int], np.ndarray]) -> Iterator[Chunk]:
        """The examples, in the batches they came in. An endless dataset stops at the limit."""
        count = 0
        for raw_x, y in self._pairs:
            x = as_inputs(raw_x)
            if x.shape[1:] != self.example_shape:
                raise ValueError(
                    f"The examples differ in shape: {self.example_shape} and {x.shape[1:]}. Resize them."
                )
            chunk = Chunk(x, labels_of(y, len(x)), np.arange(count, count + len(x)))
            if self._first_only is not None and count + len(x) >= self._first_only:
                yield chunk.rows(slice(self._first_only - count))
                return
            count += len(x)
            yield chunk


def _batches(dataset: tf.data.Dataset, input_shape: Any) -> Iterator[tuple[Any, Any]]:
    spec = dataset.element_spec
    if not (isinstance(spec, tuple) and len(spec) == 2 and all(isinstance(s, tf.TensorSpec) for s in spec)):
        raise ValueError(f"A dataset must give (inputs, labels) pairs of tensors. This one gives {spec}.")
    batched = None
    for x, y in dataset:
        x, y = np.asarray(x), np.asarray(y)
        if batched is None:
            is_example = input_shape is not None and tf.TensorShape(input_shape).is_compatible_with(x.shape)
            batched = x.ndim > 1 and y.ndim > 0 and len(x) == len(y) and not (is_example and y.ndim == 1)
        if not batched:
            yield x[None], y[None]
        elif len(x):
            yield x, y


def rechunk(parts: Iterable[Chunk], example_shape: tuple[int, ...]) -> Iterator[Chunk]:
    """The same examples in chunks of one size, which bounds memory whatever the data's batches are."""
    size = max(1, min(_MOST_ROWS, _MOST_VALUES // math.prod(example_shape)))
    waiting: list[Chunk] = []
    room = size
    for part in parts:
        while len(part.x) >= room:
            yield Chunk.join([*waiting, part.rows(slice(room))])
            part, waiting, room = part.rows(slice(room, None)), [], size
        waiting.append(part)
        room -= len(part.x)
    if room < size:
        yield Chunk.join(waiting)


def stratified_sample(chunks: Iterable[Chunk], size: int, num_classes: int, seed: int) -> Chunk:
    """`size` examples in their original order, with each class in proportion. Holds about twice that many."""
    rng = np.random.default_rng(seed)
    counts = np.zeros(num_classes, "int64")
    held: list[Chunk] = []
    keys = np.empty(0)
    for chunk in chunks:
        counts += np.bincount(chunk.labels, minlength=num_classes)
        held, keys = [*held, chunk], np.concatenate([keys, rng.random(len(chunk.x))])
        if len(keys) > 2 * size + 32 * num_classes:
            # A class's sample is its lowest keys. The cut only falls as more data comes, so the rest can go.
            pool = Chunk.join(held)
            keep = (keys < 1.5 * size / counts.sum()) | (_rank_in_class(keys, pool.labels) < min(size, 32))
            held, keys = [pool.rows(keep)], keys[keep]
    pool = Chunk.join(held)
    # Taking the least (rank + 1/2) / count shares out the places by the Sainte-Lague method.
    priority = (_rank_in_class(keys, pool.labels) + 0.5) / counts[pool.labels]
    return pool.rows(np.sort(np.lexsort((keys, priority))[:size]))


def _rank_in_class(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, labels))
    ranks = np.empty(len(keys), "int64")
    ranks[order] = np.arange(len(keys)) - np.searchsorted(labels[order], labels[order])
    return ranks
