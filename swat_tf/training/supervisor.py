"""The part of training that runs between steps: the warm-up's plan, the shuffle, faults and warnings."""

from typing import Any

import keras
import tensorflow as tf

CHECK_EVERY = 25


class Supervisor(keras.callbacks.Callback):
    """Comes first among the callbacks, so that no checkpoint is written after a fault."""

    def __init__(self) -> None:
        super().__init__()
        with tf.device("CPU"):
            self.epoch_seed = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self._warned = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not in `on_train_begin`, which comes before `BackupAndRestore` has loaded its state.
        progress = self.model.progress
        progress.plan_warmup(self.model.method.warmup, self.params["epochs"] - epoch, self.params["steps"])
        self.epoch_seed.assign([progress.seed.numpy(), progress.step.numpy()])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % CHECK_EVERY == 0:
            self.model.faults.raise_if_any()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.faults.raise_if_any()
        self._warned = self._warned or self.model.guard.warn_if_collapsed()
        if self.params["steps"] is None and epoch + 1 < self.params["epochs"]:
            self.model.progress.end_warmup()
