"""Turns arrays into batches that are reshuffled every epoch."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf import seeds
from swat_tf.examples import as_labels

type Augment = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Arrays(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None

    def rows(self, part: slice | np.ndarray) -> Arrays:
        return Arrays(self.x[part], self.y[part], None if self.weight is None else self.weight[part])


def weighted_by_class(
    arrays: Arrays, class_weight: Mapping[Any, float] | None, names: Sequence[str] | None, num_classes: int
) -> Arrays:
    if not class_weight:
        return arrays
    if arrays.weight is not None:
        raise ValueError("Give `sample_weight` or `class_weight`, not both.")
    weights = np.ones(num_classes, "float32")
    weights[as_labels(list(class_weight), len(class_weight), num_classes, names)] = list(
        class_weight.values()
    )
    return arrays._replace(weight=weights[as_labels(arrays.y, len(arrays.y), num_classes)])


def batches(
    arrays: Arrays,
    batch_size: int,
    epoch_seed: tf.Variable | None = None,
    shuffle: bool = False,
    augment: Augment | None = None,
) -> tf.data.Dataset:
    """One pass over the arrays. Its order and augmentation follow from the value of `epoch_seed`."""
    count = len(arrays.x)
    steps = -(-count // batch_size)
    columns = [column for column in arrays if column is not None]

    def gather(rows: np.ndarray) -> list[np.ndarray]:
        return [column[rows] for column in columns]

    def order(_: tf.Tensor) -> tf.data.Dataset:
        rows = tf.range(count)
        if shuffle:
            rows = tf.argsort(tf.random.stateless_uniform([count], epoch_seed, dtype=tf.float64))
        return tf.data.Dataset.from_tensors(rows).repeat()

    def take(number: tf.Tensor, order: tf.Tensor) -> tuple[tf.Tensor, ...]:
        rows = order[number * batch_size : (number + 1) * batch_size]
        # In NumPy, because tf.data would keep up to three copies of the arrays.
        taken = tf.numpy_function(gather, [rows], [column.dtype for column in columns], stateful=False)
        x, *others = (tf.ensure_shape(t, [None, *c.shape[1:]]) for t, c in zip(taken, columns, strict=True))
        return (augment(x, seeds.fold(tf.cast(epoch_seed, tf.int32), number)) if augment else x, *others)

    orders = tf.data.Dataset.range(1).flat_map(order)
    dataset = tf.data.Dataset.zip(tf.data.Dataset.range(steps), orders).map(take)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    options = tf.data.Options()
    options.autotune.enabled = False  # There is nothing to tune, and its thread is slow to stop.
    dataset = shared_by_example(dataset.with_options(options)).prefetch(2)
    # The graph that holds `gather` would keep the arrays until Python next collects cycles.
    weakref.finalize(dataset, columns.clear)
    return dataset


def shared_by_example(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Lets workers split each batch, unless the user chose otherwise. Splitting by file needs many files."""
    policies = tf.data.experimental.AutoShardPolicy
    if dataset.options().experimental_distribute.auto_shard_policy != policies.AUTO:
        return dataset
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policies.DATA
    return dataset.with_options(options)
