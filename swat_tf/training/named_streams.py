"""Streams whose batches hold named columns or several inputs, as streams of packed rows."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.data.examples import only_output
from swat_tf.data.packing import Packing
from swat_tf.data.stream import Dataset, elements, joined
from swat_tf.tf_compat.datasets import is_endless, one_pass

# Batches are read in groups of about this many values, since each reading also tries the model.
_VALUES_AT_ONCE = 2**22


def to_learn_from(stream: Any, packing: Packing) -> Iterator[tuple[Any, Any]]:
    """One pass as `(x, y)` pairs, if packing needs to have met every text, whole number or category."""
    assert packing.layout
    if not packing.categories and packing.layout.is_real.all():
        return
    length = one_pass(stream) if isinstance(stream, Dataset) and is_endless(stream) else None
    if not isinstance(stream, Dataset) or (is_endless(stream) and not length):
        raise ValueError(
            "Text, whole numbers and categories among the inputs must all be read before training. Give "
            "arrays, or a tf.data.Dataset or PyDataset that has an end."
        )
    batches = itertools.islice(elements(stream), math.ceil(length) if length else None)
    waiting, count = [], 0
    for x, y, *_ in batches:
        waiting.append((dict(x.items()) if hasattr(x, "items") else x, only_output(y)))
        count += len(only_output(y))
        if count * math.prod(packing.layout.shape) >= _VALUES_AT_ONCE:
            yield joined(waiting)
            waiting, count = [], 0
    if waiting:
        yield joined(waiting)


def packed(stream: Any, packing: Packing) -> Any:
    assert packing.layout
    if packing.layout.form == "array":
        return stream
    shape = [None, *packing.layout.shape]

    def in_graph(x: Any, *others: Any) -> tuple[Any, ...]:
        def pack(*leaves: np.ndarray) -> np.ndarray:
            return packing.pack(tf.nest.pack_sequence_as(structure, leaves))

        structure = tf.nest.map_structure(lambda _: None, x)
        rows = tf.numpy_function(pack, tf.nest.flatten(x), tf.float32, stateful=False)
        return tf.ensure_shape(rows, shape), *others

    if isinstance(stream, tf.data.Dataset):
        return stream.map(tf.autograph.experimental.do_not_convert(in_graph))
    if isinstance(stream, keras.utils.PyDataset):
        return _PackedBatches(stream, packing)
    if isinstance(stream, tf.distribute.DistributedDataset):
        raise ValueError("With several inputs, give the dataset itself: `fit` distributes it.")
    return ((packing.pack(x), *others) for x, *others in stream)


class _PackedBatches(keras.utils.PyDataset):
    def __init__(self, batches: keras.utils.PyDataset, packing: Packing) -> None:
        super().__init__(batches.workers, batches.use_multiprocessing, batches.max_queue_size)
        self._batches, self._packing = batches, packing
        self.on_epoch_begin, self.on_epoch_end = batches.on_epoch_begin, batches.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._batches.num_batches

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        x, *others = self._batches[index]
        return self._packing.pack(x), *others
