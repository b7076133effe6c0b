"""Reads arrays or a dataset once, a chunk at a time, and draws a stratified sample on the way."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from swat_tf.data.examples import as_inputs
from swat_tf.data.sampling import rank_in_class, stratified_order

Dataset = tf.data.Dataset | keras.utils.PyDataset

_MOST_ROWS = 1024
_MOST_VALUES = 2**24
# Words in the names of the dataset operations that can end although an input doesn't.
_MAY_END = ("Take", "Zip", "Directed")
_BATCHES = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")
_ONE_FOR_ONE = (
    "_MapDataset",
    "_ParallelMapDataset",
    "_PrefetchDataset",
    "_ShuffleDataset",
    "_OptionsDataset",
)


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
                length = _one_pass(x)
                self._first_only = None if length else limit
            pairs = _batches(x, input_shape) if length is None else _first_pass(x, input_shape, length)
        first_x, first_y = next(pairs, ([], None))
        first_x = as_inputs(first_x)
        self.example_shape: tuple[int, ...] = first_x.shape[1:]
        self._pairs = itertools.chain([(first_x, first_y)], pairs)

    def read(self, labels_of: Callable[[Any, int], np.ndarray]) -> Iterator[Chunk]:
        """The examples, in the batches they came in. An endless dataset stops after one pass.

        Where the length of a pass can't be told, it stops at the limit, and must be shuffled.
        """
        count, labels = 0, []
        for raw_x, y in self._pairs:
            x = as_inputs(raw_x)
            if x.shape[1:] != self.example_shape:
                raise ValueError(
                    f"The examples differ in shape: {self.example_shape} and {x.shape[1:]}. Resize them."
                )
            chunk = Chunk(x, labels_of(y, len(x)), np.arange(count, count + len(x)))
            if self._first_only is not None:
                labels.append(chunk.labels)
                if count + len(x) >= self._first_only:
                    _refuse_sorted(np.concatenate(labels)[: self._first_only])
                    yield chunk.rows(slice(self._first_only - count))
                    return
            count += len(x)
            yield chunk


def is_endless(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` or a `PyDataset` is known never to end."""
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches is None
    size = dataset.cardinality()
    if size != tf.data.UNKNOWN_CARDINALITY or any(word in type(dataset).__name__ for word in _MAY_END):
        return bool(size == tf.data.INFINITE_CARDINALITY)
    # A `filter` or an `interleave` hides the `repeat` before it, and there is no public way to look past one.
    return any(map(is_endless, dataset._inputs()))


def _one_pass(dataset: Any) -> Fraction | None:
    """How many elements an endless dataset gives before it repeats, if its steps show that."""
    if isinstance(dataset, keras.utils.PyDataset) or len(dataset._inputs()) != 1:
        return None
    (source,), name = dataset._inputs(), type(dataset).__name__
    if "Repeat" in name and not is_endless(source):
        return Fraction(int(source.cardinality())) if source.cardinality() > 0 else None
    length = _one_pass(source)
    if length and name in _BATCHES:
        return length / int(dataset._batch_size)
    return length if name in _ONE_FOR_ONE else None


def _first_pass(dataset: Any, input_shape: Any, length: Fraction) -> Iterator[tuple[Any, Any]]:
    for number, (x, y) in enumerate(_batches(dataset.take(math.ceil(length)), input_shape)):
        # The last batch may run on into the second pass.
        rows = math.ceil(min(length - number, Fraction(1)) * len(x))
        yield x[:rows], y[:rows]


def _refuse_sorted(labels: np.ndarray) -> None:
    if np.count_nonzero(np.diff(labels)) < len(np.unique(labels)) < len(labels) / 4:
        raise ValueError(
            "The endless dataset begins class by class, so its first examples are no fair sample. Remove its "
            "`repeat()`, or `take` one whole pass."
        )


def _elements(dataset: Any) -> Iterable[Any]:
    if not isinstance(dataset, keras.utils.PyDataset):
        return dataset
    # Iterating over one of Keras's older image loaders never ends.
    return map(dataset.__getitem__, itertools.islice(itertools.count(), dataset.num_batches))


def _batches(dataset: Any, input_shape: Any) -> Iterator[tuple[Any, Any]]:
    batched = None
    for pair in _elements(dataset):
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
            keep = (keys < 1.5 * size / counts.sum()) | (rank_in_class(keys, pool.labels) < min(size, 32))
            held, keys = [pool.rows(keep)], keys[keep]
    pool = Chunk.join(held)
    return pool.rows(np.sort(stratified_order(keys, pool.labels, counts)[:size]))
