"""Training on several machines: only the chief writes, and nobody leaves early."""

from typing import Any

import keras
import tensorflow as tf

_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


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


def wait_for_all(strategy: tf.distribute.Strategy) -> None:
    """A worker that exits breaks the others' pending collectives."""
    if are_several(strategy):
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None)
