"""The boundary at which training and evaluation check their data, and read it a chunk at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from swat_tf.core.threat import Threat
from swat_tf.data import on_disk
from swat_tf.data.examples import as_inputs, as_labels
from swat_tf.data.sampling import comes_class_by_class, rank_in_class, stratified_order
from swat_tf.tf_compat.datasets import is_endless, one_pass

Dataset = tf.data.Dataset | keras.utils.PyDataset

_MOST_ROWS = 1024
_MOST_VALUES = 2**24


class Examples(NamedTuple):
    """Float32 inputs, their class indices, and their positions in the user's data."""

    x: np.ndarray
    labels: np.ndarray
    indices: np.ndarray

    def rows(self, which: Any) -> Examples:
        return Examples(*(values[which] for values in self))

    def read(self) -> Examples:
        """With inputs that are on disk brought into memory."""
        return self._replace(x=np.asarray(self.x))

    @classmethod
    def join(cls, parts: Iterable[Examples]) -> Examples:
        return cls(*(on_disk.concatenate(values) for values in zip(*parts, strict=True)))


class Source:
    """The user's examples, before the model has said how many classes there are.

    Args:
        input_shape: What the model declares, which helps to tell a batch from one example.
        limit: How many examples to take of an endless dataset that doesn't show where a pass ends.

    Attributes:
        example_shape: The shape of one example.
        in_memory: True for arrays and images on disk, which can be checked in full before any work.
    """

    def __init__(
        self, x: Any, y: Any, threat: Threat, input_shape: Any = None, limit: int | None = None
    ) -> None:
        threat.check_columns(x)
        self._threat = threat
        self.in_memory = not isinstance(x, Dataset)
        self._first_only = length = None
        if self.in_memory:
            if isinstance(x, Iterator):
                raise ValueError(
                    "A generator doesn't say whether it ends. Give arrays, a tf.data.Dataset or a PyDataset."
                )
            if y is None and isinstance(x, tuple):
                raise ValueError("Give the examples and the labels as two arguments: `*pair` unpacks a pair.")
            pairs: Iterator[tuple[Any, Any]] = iter([(x, y)])
        else:
            if y is not None:
                raise ValueError("A dataset holds its own labels: leave `y` out.")
            if is_endless(x):
                if limit is None:
                    raise ValueError(
                        "The dataset is endless. Remove its `repeat()`, `take` a part of it or, in an "
                        "evaluation, pass `max_examples`."
                    )
                length = one_pass(x)
                self._first_only = None if length else limit
            pairs = _batches(x, input_shape) if length is None else _first_pass(x, input_shape, length)
        first_x, first_y = next(pairs, ([], None))
        first_x = as_inputs(first_x)
        self.example_shape: tuple[int, ...] = first_x.shape[1:]
        self._pairs = itertools.chain([(first_x, first_y)], pairs)

    def read(self, num_classes: int, class_names: Sequence[str] | None) -> Iterator[Examples]:
        """The checked examples, in the batches they came in. An endless dataset stops after one pass.

        Where the length of a pass can't be told, it stops at the limit, and must be shuffled.
        """
        count, labels = 0, []
        for raw_x, y in self._pairs:
            x = as_inputs(raw_x)
            if x.shape[1:] != self.example_shape:
                raise ValueError(
                    f"The examples differ in shape: {self.example_shape} and {x.shape[1:]}. Resize them."
                )
            self._threat.check_inputs(x)
            chunk = Examples(
                x, as_labels(y, len(x), num_classes, class_names), np.arange(count, count + len(x))
            )
            if self._first_only is not None:
                labels.append(chunk.labels)
                if count + len(x) >= self._first_only:
                    _refuse_sorted(np.concatenate(labels)[: self._first_only])
                    yield chunk.rows(slice(self._first_only - count))
                    return
            count += len(x)
            yield chunk

    def read_all(self, num_classes: int, class_names: Sequence[str] | None) -> Examples:
        first, *others = self.read(num_classes, class_names)
        return Examples.join([first, *others]) if others else first


def _first_pass(dataset: Any, input_shape: Any, length: Fraction) -> Iterator[tuple[Any, Any]]:
    for number, (x, y) in enumerate(_batches(dataset.take(math.ceil(length)), input_shape)):
        # The last batch may run on into the second pass.
        rows = math.ceil(min(length - number, Fraction(1)) * len(x))
        yield x[:rows], y[:rows]


def _refuse_sorted(labels: np.ndarray) -> None:
    if comes_class_by_class(labels) and len(np.unique(labels)) < len(labels) / 4:
        raise ValueError(
            "The endless dataset begins class by class, so its first examples are no fair sample. Remove its "
            "`repeat()`, or `take` one whole pass."
        )


def elements(dataset: Any) -> Iterable[Any]:
    if not isinstance(dataset, keras.utils.PyDataset):
        return dataset
    # Iterating over one of Keras's older image loaders never ends.
    return map(dataset.__getitem__, itertools.islice(itertools.count(), dataset.num_batches))


def _batches(dataset: Any, input_shape: Any) -> Iterator[tuple[Any, Any]]:
    batched = None
    for pair in elements(dataset):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_is_dense, pair)):
            raise ValueError(
                "A dataset must give (inputs, labels) pairs of dense tensors, with no weights. `map` it to "
                f"those. This one gives {getattr(dataset, 'element_spec', 'something else')}."
            )
        x, y = pair
        x, y = np.asarray(x), np.asarray(y)
        if batched is None:
            is_example = input_shape is not None and tf.TensorShape(input_shape).is_compatible_with(x.shape)
            batched = x.ndim > 1 and y.ndim > 0 and len(x) == len(y) and not (is_example and y.ndim == 1)
        if not batched:
            yield x[None], y[None]
        elif len(x):
            yield x, y


def _is_dense(value: Any) -> bool:
    return not isinstance(value, dict | tuple | tf.SparseTensor | tf.RaggedTensor)


def rechunk(parts: Iterable[Examples], example_shape: tuple[int, ...]) -> Iterator[Examples]:
    """The same examples in chunks of one size, which bounds memory whatever the data's batches are."""
    size = max(1, min(_MOST_ROWS, _MOST_VALUES // math.prod(example_shape)))
    waiting: list[Examples] = []
    room = size
    for part in parts:
        while len(part.x) >= room:
            yield Examples.join([*waiting, part.rows(slice(room))])
            part, waiting, room = part.rows(slice(room, None)), [], size
        waiting.append(part)
        room -= len(part.x)
    if room < size:
        yield Examples.join(waiting)


def stratified_sample(chunks: Iterable[Examples], size: int, num_classes: int, seed: int) -> Examples:
    """`size` examples in their original order, with each class in proportion. Holds about twice that many."""
    rng = np.random.default_rng(seed)
    counts = np.zeros(num_classes, "int64")
    held: list[Examples] = []
    keys = np.empty(0)
    for chunk in chunks:
        counts += np.bincount(chunk.labels, minlength=num_classes)
        held, keys = [*held, chunk], np.concatenate([keys, rng.random(len(chunk.x))])
        if len(keys) > 2 * size + 32 * num_classes:
            # A class's sample is its lowest keys. The cut only falls as more data comes, so the rest can go.
            pool = Examples.join(held)
            keep = (keys < 1.5 * size / counts.sum()) | (rank_in_class(keys, pool.labels) < min(size, 32))
            held, keys = [pool.rows(keep)], keys[keep]
    pool = Examples.join(held)
    return pool.rows(np.sort(stratified_order(keys, pool.labels, counts)[:size]))
