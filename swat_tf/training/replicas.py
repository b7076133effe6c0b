"""Makes the replicas and the machines of a distribution strategy act as one."""

import copy
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


# A value that needs the other replicas. Calling it sends all that is waiting in one collective call.
type Later[Value] = Callable[[], Value]


class _Exchange:
    """Packs the sums that a step needs into as few calls as their order allows."""

    def __init__(self, context: tf.distribute.ReplicaContext) -> None:
        self._context = context
        self._values: list[tf.Tensor] = []
        self._sums: list[tf.Tensor] = []

    def sum(self, value: tf.Tensor) -> Later[tf.Tensor]:
        place = len(self._values)
        self._values.append(value)

        def result() -> tf.Tensor:
            if place >= len(self._sums):
                self._sums += self._send(self._values[len(self._sums) :])
            # Every replica goes on to the same loss, so the gradient needs no call of its own.
            own = tf.where(tf.math.is_finite(value), value, 0.0)
            return self._sums[place] + self._context.num_replicas_in_sync * (own - tf.stop_gradient(own))

        return result

    def _send(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        packed = tf.stop_gradient(tf.concat([tf.reshape(value, [-1]) for value in values], 0))
        parts = tf.split(self._context.all_reduce("SUM", packed), tf.stack(list(map(tf.size, values))))
        return [
            tf.ensure_shape(tf.reshape(part, tf.shape(value)), value.shape)
            for part, value in zip(parts, values, strict=True)
        ]


class Replicas:
    """This replica's view of one global batch. On a single device, nothing here costs anything.

    Attributes:
        columns: Those given. An empty shard gets the batch's first row, as BatchNorm makes NaN of no rows.
        size: The number of real examples on this replica, which may be zero.
        total: The number in the global batch.
        offset: The place of this replica's first example in the global batch.
    """

    def __init__(self, columns: list[tf.Tensor]) -> None:
        self._context = tf.distribute.get_replica_context()
        self._exchange = _Exchange(self._context)
        self.count = self._context.num_replicas_in_sync
        self.index = self._context.replica_id_in_sync_group
        self.columns, self.offset = columns, 0
        self.size = self.total = tf.shape(columns[0])[0]
        if self.count == 1:
            return
        firsts = [tf.reduce_sum(tf.cast(rows[:1], tf.float32), axis=0) for rows in columns]
        shared = [self._by_replica(value) for value in (tf.cast(self.size, tf.float32), *firsts)]
        sizes, *firsts = (each() for each in shared)
        self.total, self.offset = (tf.cast(tf.reduce_sum(n), tf.int32) for n in (sizes, sizes[: self.index]))
        holder = tf.argmax(tf.sign(sizes))
        filled = (
            tf.concat([rows, tf.cast(first[holder][None], rows.dtype)], 0)
            for rows, first in zip(columns, firsts, strict=True)
        )
        self.columns = [
            tf.ensure_shape(longer[: tf.maximum(self.size, 1)], [None, *rows.shape[1:]])
            for longer, rows in zip(filled, columns, strict=True)
        ]

    def _by_replica(self, value: tf.Tensor) -> Later[tf.Tensor]:
        own = [tf.where(self.index == place, value, 0.0) for place in range(self.count)]
        return self._exchange.sum(tf.stack(own))

    def leading(self, wanted: tf.Tensor) -> Replicas:
        """The view of the global batch's first examples."""
        part = copy.copy(self)
        part.size = tf.clip_by_value(wanted - self.offset, 0, self.size)
        part.total, part.offset = tf.minimum(wanted, self.total), tf.minimum(wanted, self.offset)
        part.columns = [rows[: tf.maximum(part.size, 1)] for rows in self.columns]
        return part

    def real(self, rows: tf.Tensor) -> tf.Tensor:
        """Without the row that an empty shard was given."""
        return rows if self.count == 1 else rows[: self.size]

    def gather(self, rows: tf.Tensor) -> Later[tf.Tensor]:
        """The real rows of all replicas, in order. Differentiable."""
        if self.count == 1:
            return lambda: rows
        around = [[self.offset, self.total - self.offset - self.size], *[[0, 0]] * (rows.shape.rank - 1)]
        joined = self._exchange.sum(tf.pad(tf.cast(self.real(rows), tf.float32), around))
        return lambda: tf.ensure_shape(tf.cast(joined(), rows.dtype), [None, *rows.shape[1:]])

    def sum(self, value: tf.Tensor) -> Later[tf.Tensor]:
        """Of a float32 tensor over the replicas. Differentiable."""
        return (lambda: value) if self.count == 1 else self._exchange.sum(value)

    def share(self) -> tf.Tensor:
        """This replica's fraction of the global batch."""
        return tf.cast(self.size / self.total, tf.float32)

    def run_if(self, condition: tf.Tensor, function: Callable[..., None], *args: Any) -> None:
        """Calls `function(*args)` on all replicas or on none. `condition` must be the same on all."""

        # An optimizer joins the replicas, which it can't do from inside one replica's conditional.
        def decide(strategy: tf.distribute.Strategy, condition: Any, *args: Any) -> None:
            def run() -> None:
                strategy.extended.call_for_each_replica(function, args)

            tf.cond(strategy.experimental_local_results(condition)[0], run, lambda: None)

        self._context.merge_call(decide, (condition, *args))


def are_several(strategy: tf.distribute.Strategy) -> bool:
    return (
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
        if strategy.cluster_resolver
        else False
    )


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return not are_several(strategy) or strategy.extended.should_checkpoint


def callbacks_for(strategy: tf.distribute.Strategy, callbacks: list[Any]) -> list[Any]:
    """Keras's callbacks know of no chief, so every worker would write the same files."""
    if is_chief(strategy):
        return callbacks
    kept = [callback for callback in callbacks if not isinstance(callback, _WRITERS)]
    return [_RestoreOnly(c) if isinstance(c, keras.callbacks.BackupAndRestore) else c for c in kept]


class _RestoreOnly(keras.callbacks.Callback):
    def __init__(self, backup: keras.callbacks.BackupAndRestore) -> None:
        super().__init__()
        self._backup = backup

    def on_train_begin(self, logs: Any = None) -> None:
        self._backup.set_model(self.model)
        self._backup.on_train_begin(logs)


def reducible(strategy: tf.distribute.Strategy, logs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Keras averages the workers' logs along an axis that scalars lack."""
    return {name: tf.expand_dims(value, 0) for name, value in logs.items()} if are_several(strategy) else logs


def wait_for_all(strategy: tf.distribute.Strategy) -> None:
    """A worker that exits breaks the others' pending collectives."""
    if are_several(strategy):
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None)
