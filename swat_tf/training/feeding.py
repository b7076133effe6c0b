"""Checks the data given to `fit`, and turns arrays into batches that are reshuffled every epoch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from swat_tf import seeds
from swat_tf.examples import as_inputs, as_labels, dense
from swat_tf.formats.metadata import Metadata

Augment = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Arrays(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None

    def rows(self, part: slice) -> Arrays:
        return Arrays(self.x[part], self.y[part], None if self.weight is None else self.weight[part])


def is_stream(x: Any) -> bool:
    streams = tf.data.Dataset | tf.distribute.DistributedDataset | keras.utils.PyDataset
    return isinstance(x, streams) or hasattr(x, "__next__")


def first_batch(stream: Any, strategy: tf.distribute.Strategy) -> tuple[Any, tuple[Any, Any, Any]]:
    """The stream with nothing used up, and its first `(x, y, sample_weight)`."""
    batch = next(iter(stream), None)
    if batch is None:
        raise ValueError("There are no examples.")
    if hasattr(stream, "__next__"):
        stream = _chained(batch, stream)
    elif isinstance(stream, tf.distribute.DistributedDataset):
        batch = strategy.experimental_local_results(batch)[0]
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError("A dataset must give batches of `(x, y)` or `(x, y, sample_weight)`.")
    if np.ndim(batch[1]) == 0:
        raise ValueError("The dataset gives single examples. Batch it: `dataset.batch(128)`.")
    return stream, keras.utils.unpack_x_y_sample_weight(batch)


def _chained(first: Any, rest: Any) -> Any:
    yield first
    yield from rest


def checked(x: Any, y: Any, weight: Any, metadata: Metadata, num_classes: int) -> Arrays:
    """Valid arrays. Numeric labels keep their form, which the user's loss and metrics expect."""
    x = as_inputs(x)
    assert metadata.threat is not None
    metadata.threat.check_inputs(x, slack=metadata.threat.rounding)
    labels = as_labels(y, len(x), num_classes, metadata.class_names)
    y = np.asarray(dense(y))
    y = labels if y.dtype.kind not in "fiub" else y.astype("float32" if y.dtype.kind == "f" else "int32")
    if weight is not None:
        weight = np.asarray(weight, "float32").reshape(-1)
        if len(weight) != len(x) or not np.all(np.isfinite(weight) & (weight >= 0)):
            raise ValueError(f"`sample_weight` must hold {len(x)} finite numbers that are not negative.")
    return Arrays(x, y, weight)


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


def split(arrays: Arrays, validation_split: float) -> tuple[Arrays, Arrays]:
    """Holds out the last examples, as Keras does."""
    kept = int(len(arrays.x) * (1 - validation_split))
    if not 0 < kept < len(arrays.x):
        raise ValueError(
            f"A `validation_split` of {validation_split} leaves one side of {len(arrays.x)} examples empty."
        )
    return arrays.rows(slice(kept)), arrays.rows(slice(kept, None))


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
