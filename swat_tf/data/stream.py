"""The boundary at which training and evaluation check their data, and read it a chunk at a time."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from swat_tf.core.threat import Threat
from swat_tf.data import binding, on_disk, sequences
from swat_tf.data.examples import as_inputs, as_labels, count_of, only_output
from swat_tf.data.packing import Packing
from swat_tf.data.sampling import comes_class_by_class, rank_in_class, stratified_order, take
from swat_tf.tf_compat.datasets import is_endless, one_pass

Dataset = tf.data.Dataset | keras.utils.PyDataset

# How many examples a model is tried on before the work begins.
SAMPLES = 7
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
        packing: What is known of the model's inputs so far.

    Attributes:
        packing: The same, with this data's layout and a few of its examples.
        threat: Over the rows that `read` gives.
        example_shape: The shape of one of those.
        in_memory: True for arrays and images on disk, which can be checked in full before any work.
        sequences: The examples, if they differ in length. `read` then needs `filler` to pad them with.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        threat: Threat,
        input_shape: Any = None,
        limit: int | None = None,
        packing: Packing | None = None,
    ) -> None:
        self.in_memory, packing = not isinstance(x, Dataset), packing or Packing()
        self._first_only: int | None = None
        pairs = self._pairs_of(x, y, input_shape, limit)
        first_x, first_y = next(pairs, ([], None))
        if not self.in_memory and first_y is not None and _is_read_whole(x, first_x, threat, input_shape):
            first_x, first_y = joined(itertools.chain([(first_x, first_y)], pairs), self._first_only)
            pairs = iter(())
        first_y = only_output(first_y)
        packing = packing.including(first_x, threat, None if first_y is None else count_of(first_y))
        self.sequences = None if packing.layout else sequences.as_list(first_x)
        self.filler: float | None = None
        if self.sequences:
            longest = max(map(len, self.sequences))
            first_x = [each for each in self.sequences if len(each) == longest]
        first_x = as_inputs(packing.pack(first_x))
        few = np.asarray(first_x[np.linspace(0, len(first_x) - 1, SAMPLES).astype(int)])
        self.packing, self.threat = copy.replace(packing, samples=few), packing.bind(threat)
        self.example_shape: tuple[int, ...] = first_x.shape[1:]
        self._pairs = itertools.chain([(first_x, first_y)], pairs)

    def _pairs_of(self, x: Any, y: Any, input_shape: Any, limit: int | None) -> Iterator[tuple[Any, Any]]:
        if self.in_memory:
            if isinstance(x, Iterator):
                raise ValueError(
                    "A generator doesn't say whether it ends. Give arrays, a tf.data.Dataset or a PyDataset."
                )
            if y is None and isinstance(x, tuple):
                raise ValueError("Give the examples and the labels as two arguments: `*pair` unpacks a pair.")
            return iter([(x, y)])
        if y is not None:
            raise ValueError("A dataset holds its own labels: leave `y` out.")
        if is_endless(x):
            if limit is None:
                raise ValueError(
                    "The dataset is endless. Remove its `repeat()`, `take` a part of it or, in an "
                    "evaluation, pass `max_examples`."
                )
            if length := one_pass(x):
                return _first_pass(x, input_shape, length)
            self._first_only = limit
        return _batches(x, input_shape)

    def read(
        self, num_classes: int, class_names: Sequence[str] | None, lowest_label: float | None = None
    ) -> Iterator[Examples]:
        """The checked examples, in the batches they came in. An endless dataset stops after one pass.

        Where the length of a pass can't be told, it stops at the limit, and must be shuffled.
        """
        count, labels = 0, []
        for raw_x, y in self._pairs:
            x = self._checked(raw_x)
            numbers = as_labels(y, len(x), num_classes, class_names, lowest_label)
            chunk = Examples(x, numbers, np.arange(count, count + len(x)))
            if self._first_only is not None:
                labels.append(chunk.labels)
                if count + len(x) >= self._first_only:
                    _refuse_sorted(np.concatenate(labels)[: self._first_only])
                    yield chunk.rows(slice(self._first_only - count))
                    return
            count += len(x)
            yield chunk

    def read_all(
        self, num_classes: int, class_names: Sequence[str] | None, lowest_label: float | None = None
    ) -> Examples:
        first, *others = self.read(num_classes, class_names, lowest_label)
        return Examples.join([first, *others]) if others else first

    def _checked(self, raw_x: Any) -> Any:
        if self.sequences and self.filler is None:
            raise ValueError(
                "The sequences differ in length. To train on them, give `fit` a dataset whose batches each "
                "have one length, as from `padded_batch` or `bucket_by_sequence_length`."
            )
        x = as_inputs(raw_x) if self.filler is None else sequences.padded(self.sequences or (), self.filler)
        if x.shape[1:] != self.example_shape:
            raise ValueError(
                f"The examples differ in shape: {self.example_shape} and {x.shape[1:]}. Resize them."
            )
        if self.packing.layout:
            binding.check(x, self.packing.layout, self.threat)
        # A filler may lie outside the bounds.
        self.threat.check_inputs(np.concatenate(self.sequences)[:, None] if self.sequences else x)
        return x


def _is_read_whole(dataset: Any, first: Any, threat: Threat, input_shape: Any) -> bool:
    """Packing needs every text and category, and padding needs the longest sequence."""
    if threat.is_named or not isinstance(first, np.ndarray):
        return True
    spec = dataset.element_spec[0].shape if isinstance(dataset, tf.data.Dataset) else tf.TensorShape(None)
    takes_any_length = input_shape is None or (len(input_shape) == 2 and input_shape[0] is None)
    return first.ndim == 3 and takes_any_length and not spec[-2:].is_fully_defined()


def joined(pairs: Iterable[tuple[Any, Any]], limit: int | None = None) -> tuple[Any, np.ndarray]:
    """Batches as one. Those of a single array become a list of examples, whose lengths may differ."""
    inputs, labels, count = [], [], 0
    for x, y in pairs:
        inputs.append(x)
        labels.append(y)
        if limit and (count := count + len(y)) >= limit:
            break
    if isinstance(inputs[0], np.ndarray):
        return list(itertools.chain.from_iterable(inputs)), np.concatenate(labels)
    try:
        return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *inputs), np.concatenate(labels)
    except ValueError as error:
        raise ValueError(f"Each of several inputs must have one shape in all batches: {error}") from None


def _first_pass(dataset: Any, input_shape: Any, length: Fraction) -> Iterator[tuple[Any, Any]]:
    for number, (x, y) in enumerate(_batches(dataset.take(math.ceil(length)), input_shape)):
        # The last batch may run on into the second pass.
        rows = slice(math.ceil(min(length - number, Fraction(1)) * len(y)))
        yield take(x, rows, len(y)), y[rows]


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
        if (
            not isinstance(pair, tuple | list)
            or len(pair) != 2
            or not _is_dense(pair[0], only_output(pair[1]))
        ):
            raise ValueError(
                "A dataset must give (inputs, labels) pairs of dense tensors, with no weights. `map` it to "
                f"those. This one gives {getattr(dataset, 'element_spec', 'something else')}."
            )
        x, y = pair[0], np.asarray(only_output(pair[1]))
        is_several = isinstance(x, Mapping | tuple)
        x = tf.nest.map_structure(np.asarray, x) if is_several else np.asarray(x)
        if batched is None:
            batched = y.ndim > 0 and all(each.shape[:1] == y.shape[:1] for each in tf.nest.flatten(x))
            if not is_several:
                fits = input_shape is not None and tf.TensorShape(input_shape).is_compatible_with(x.shape)
                batched = batched and x.ndim > 1 and not (fits and y.ndim == 1)
        if not batched:
            yield tf.nest.map_structure(lambda each: each[None], x), y[None]
        elif len(y):
            yield x, y


def _is_dense(x: Any, y: Any) -> bool:
    leaves = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple) else [x]
    return not any(
        isinstance(each, dict | tuple | tf.SparseTensor | tf.RaggedTensor) for each in (*leaves, y)
    )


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
