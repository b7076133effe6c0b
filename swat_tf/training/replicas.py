"""Makes the replicas and the machines of a distribution strategy act as one."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


class Replicas:
    """This replica's view of one global batch. On a single device, nothing here costs anything.

    Attributes:
        size: The number of real examples on this replica, which may be zero.
        total: The number in the global batch.
        offset: The place of this replica's first example in the global batch.
    """

    def __init__(self, x: tf.Tensor) -> None:
        self._context = tf.distribute.get_replica_context()
        self.count = self._context.num_replicas_in_sync
        self.index = self._context.replica_id_in_sync_group
        self.size = self.total = tf.shape(x)[0]
        self.offset = 0
        if self.count > 1:
            sizes = self._context.all_gather(self.size[None], axis=0)
            self.total, self.offset = tf.reduce_sum(sizes), tf.reduce_sum(sizes[: self.index])

    def fill(self, rows: tf.Tensor) -> tf.Tensor:
        """Gives an empty shard a copy of the batch's first row, as BatchNorm makes NaN of no rows."""
        if self.count == 1:
            return rows
        first = self._context.all_gather(rows[:1], axis=0)[:1]
        return tf.ensure_shape(
            tf.concat([rows, first], 0)[: tf.maximum(self.size, 1)], [None, *rows.shape[1:]]
        )

    def real(self, rows: tf.Tensor) -> tf.Tensor:
        """Undoes `fill`."""
        return rows if self.count == 1 else rows[: self.size]

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        """The real rows of all replicas, in order. Differentiable."""
        if self.count == 1:
            return rows
        return tf.ensure_shape(self._context.all_gather(self.real(rows), axis=0), [None, *rows.shape[1:]])

    def sum(self, values: Any) -> Any:
        """The sum over replicas of a tensor or a list of them. Differentiable."""
        return values if self.count == 1 else self._context.all_reduce("SUM", values)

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
