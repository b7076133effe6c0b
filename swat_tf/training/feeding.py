"""Checks the data given to `fit` and `evaluate`, and turns arrays into batches."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from swat_tf.core import seeds
from swat_tf.data.examples import as_labels, dense, only_output
from swat_tf.data.packing import Packing
from swat_tf.data.sampling import comes_class_by_class, hold_out
from swat_tf.data.stream import Dataset, Examples, elements
from swat_tf.storage import fingerprint
from swat_tf.tf_compat.datasets import is_endless, is_from_generator
from swat_tf.training import named_streams

type Augment = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
type ClassWeight = Mapping[Any, float] | str | None


class Arrays(NamedTuple):
    """Checked examples. `y` keeps the form that the user's loss expects, and `labels` are class numbers."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    labels: np.ndarray

    @property
    def columns(self) -> list[np.ndarray]:
        """What Keras takes."""
        return [self.x, self.y] if self.weight is None else [self.x, self.y, self.weight]

    def rows(self, part: slice | np.ndarray) -> Arrays:
        weight = None if self.weight is None else self.weight[part]
        return Arrays(self.x[part], self.y[part], weight, self.labels[part])


@dataclasses.dataclass(frozen=True)
class Intake:
    """Checks what `fit` and its kin are given, before any step runs.

    Attributes:
        read: Fits the model to `(x, y)`, and returns them checked and packed.
        packing: Gives what the model knows of its inputs by now.
        on_text_labels: Called for a stream whose labels the step will have to look up.
    """

    strategy: tf.distribute.Strategy
    read: Callable[[Any, Any], Examples]
    packing: Callable[[], Packing]
    on_text_labels: Callable[[], None]

    def checked(self, x: Any, y: Any, weight: Any, steps: int | None = None) -> Any:
        """Valid `Arrays`, or a stream whose first batch is valid."""
        if not _is_stream(x):
            return self._arrays(x, y, weight)
        if y is not None or weight is not None:
            raise ValueError(
                "A dataset brings its own labels and weights. Leave out `y` and `sample_weight`."
            )
        if isinstance(x, tf.data.Dataset):
            if steps is None and is_endless(x):
                raise ValueError("The dataset is endless. Give the number of steps, or drop `repeat()`.")
            x = shared_by_example(x)
        stream, batch = _first_batch(x, self.strategy)
        self._arrays(*batch)
        if np.asarray(only_output(batch[1])).dtype.kind in "OSUT":
            self.on_text_labels()
        if self.packing().layout is None:
            return stream
        for x, y in named_streams.to_learn_from(stream, self.packing()):
            self.read(x, y)
        return named_streams.packed(stream, self.packing())

    def with_validation(self, train: Any, data: Any, split: float, steps: int | None) -> tuple[Any, Any]:
        """The training and the validation data."""
        if data is not None:
            x, y, weight = keras.utils.unpack_x_y_sample_weight((data,) if _is_stream(data) else data)
            return train, self.checked(x, y, weight, steps)
        if split and not isinstance(train, Arrays):
            raise ValueError("`validation_split` needs arrays. With a dataset, give `validation_data`.")
        return _divided(train, split) if split else (train, None)

    def _arrays(self, x: Any, y: Any, weight: Any) -> Arrays:
        x, labels, _ = self.read(x, y)
        y = np.asarray(dense(only_output(y)))
        y = labels if y.dtype.kind not in "fiub" else y.astype("float32" if y.dtype.kind == "f" else "int32")
        if weight is not None:
            weight = np.asarray(weight, "float32").reshape(-1)
            if len(weight) != len(x) or not np.all(np.isfinite(weight) & (weight >= 0)):
                raise ValueError(f"`sample_weight` must hold {len(x)} finite numbers that are not negative.")
        return Arrays(x, y, weight, labels)


def weighted_by_class(
    arrays: Arrays, class_weight: ClassWeight, names: Sequence[str] | None, num_classes: int
) -> Arrays:
    if not class_weight:
        return arrays
    if arrays.weight is not None:
        raise ValueError("Give `sample_weight` or `class_weight`, not both.")
    weights = np.ones(num_classes, "float32")
    if class_weight == "balanced":
        present, counts = np.unique(arrays.labels, return_counts=True)
        weights[present] = counts.mean() / counts
    elif isinstance(class_weight, Mapping) and all(0 <= each < np.inf for each in class_weight.values()):
        weights[as_labels(list(class_weight), len(class_weight), num_classes, names)] = [
            *class_weight.values()
        ]
    else:
        raise ValueError(
            f"`class_weight` must be 'balanced', or weights of 0 or more by class. Received: {class_weight}."
        )
    return arrays._replace(weight=weights[arrays.labels])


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
    columns = arrays.columns

    def gather(rows: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(column[rows]) for column in columns]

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


def fingerprint_of(data: Any) -> str:
    """Arrays in full, and the form of a stream. `digests` looks inside one."""
    if isinstance(data, Arrays):
        return fingerprint.of_arrays(data.columns)
    is_dataset = isinstance(data, tf.data.Dataset)
    return f"{data.element_spec}, {int(data.cardinality())} batches" if is_dataset else type(data).__name__


def digests(stream: Any, steps: int | None, epochs: int) -> dict[str, Any] | None:
    """Of a pass's examples and of its labels, in any order. None if reading might use it up."""
    if not isinstance(stream, Dataset) or (isinstance(stream, tf.data.Dataset) and is_from_generator(stream)):
        return None
    is_finite = (
        stream.num_batches or -1 if isinstance(stream, keras.utils.PyDataset) else stream.cardinality()
    ) >= 0
    most_batches = steps and steps * (epochs if is_finite else 1)
    batches, sums = iter(elements(stream)), {"examples": 0, "labels": 0}
    for batch in itertools.islice(batches, most_batches):
        columns = [np.asarray(column) for column in batch if column is not None]
        for row in zip(*columns, strict=True):
            sums["examples"] += int(fingerprint.of_arrays(row), 16)
            sums["labels"] += int(fingerprint.of_arrays(row[1:2]), 16)
    return {name: hex(total) for name, total in sums.items()} | {"is_whole": next(batches, None) is None}


def _divided(arrays: Arrays, split: float) -> tuple[Arrays, Arrays]:
    """Holds out the last examples, as Keras does, unless they come class by class, as image folders do."""
    labels, count = arrays.labels, len(arrays.labels)
    kept = int(count * (1 - split))
    if not 0 < kept < count:
        raise ValueError(f"A `validation_split` of {split} leaves one side of {count} examples empty.")
    if not comes_class_by_class(labels):
        return arrays.rows(slice(kept)), arrays.rows(slice(kept, None))
    (rest, _), (held, _) = hold_out((np.arange(count), labels), 1 - kept / count)
    return arrays.rows(rest), arrays.rows(held)


def _is_stream(x: Any) -> bool:
    streams = tf.data.Dataset | tf.distribute.DistributedDataset | keras.utils.PyDataset
    return isinstance(x, streams) or hasattr(x, "__next__")


def _first_batch(stream: Any, strategy: tf.distribute.Strategy) -> tuple[Any, tuple[Any, Any, Any]]:
    """The stream with nothing used up, and its first `(x, y, sample_weight)`."""
    batch = next(iter(elements(stream)), None)
    if batch is None:
        raise ValueError("There are no examples.")
    # Keras's older image loaders are iterators too, and never end as such.
    if hasattr(stream, "__next__") and not isinstance(stream, keras.utils.PyDataset):
        stream = _chained(batch, stream)
    elif isinstance(stream, tf.distribute.DistributedDataset):
        batch = strategy.experimental_local_results(batch)[0]
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError("A dataset must give batches of `(x, y)` or `(x, y, sample_weight)`.")
    if np.ndim(only_output(batch[1])) == 0:
        raise ValueError("The dataset gives single examples. Batch it: `dataset.batch(128)`.")
    return stream, keras.utils.unpack_x_y_sample_weight(batch)


def _chained(first: Any, rest: Iterator[Any]) -> Iterator[Any]:
    yield first
    yield from rest
