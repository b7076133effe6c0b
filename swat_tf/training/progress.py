"""How far training has come. It is saved with the model, and every random draw follows from it."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from swat_tf.core import seeds
from swat_tf.training.faults import FaultRecord
from swat_tf.training.guard import CollapseGuard

# A run that is planned long and stopped early must still have trained at the full epsilon.
LONGEST_WARMUP_EPOCHS, LONGEST_WARMUP_STEPS = 5, 500
WARMUP_STEPS_IF_LENGTH_UNKNOWN = 200
CHECK_EVERY = 25
_UNPLANNED = -1


class Progress(keras.layers.Layer):
    def __init__(self, seed: int | None) -> None:
        super().__init__(dtype="float32", name="progress")
        # As a variable, a seed drawn at random is the chief's on every worker.
        self.seed = self._integer("seed", seeds.resolve(seed))
        self.step = self._integer("step", 0)
        self.warmup_steps = self._integer("warmup_steps", _UNPLANNED)
        self.least_epochs = 0
        self.built = True

    def _integer(self, name: str, value: int) -> keras.Variable:
        # TensorFlow keeps int32 variables off the GPU, where XLA can't reach them.
        initializer = keras.initializers.Constant(value)
        return self.add_weight(shape=(), dtype="int64", initializer=initializer, trainable=False, name=name)

    def step_seed(self) -> tf.Tensor:
        return tf.cast(tf.stack([self.seed.value, self.step.value]), tf.int32)

    def epsilon_fraction(self) -> tf.Tensor:
        return tf.cast(
            tf.minimum((self.step.value + 1) / tf.maximum(self.warmup_steps.value, 1), 1.0), tf.float32
        )

    def plan_run(self, warmup: float, epochs: int, steps_per_epoch: int) -> None:
        """For a run that several calls to `fit` share: its warm-up and its schedule span them all."""
        self.least_epochs = epochs
        self.plan_warmup(warmup, epochs, steps_per_epoch)

    def plan_warmup(self, fraction: float, epochs: int, steps_per_epoch: int | None) -> None:
        """Fixes the warm-up's length. Only the first plan counts: a later `fit` goes on at full strength."""
        if self.warmup_steps.numpy() != _UNPLANNED:
            return
        if steps_per_epoch is None:
            self.warmup_steps.assign(WARMUP_STEPS_IF_LENGTH_UNKNOWN if fraction else 0)
        else:
            steps = round(min(fraction * epochs, LONGEST_WARMUP_EPOCHS) * steps_per_epoch)
            self.warmup_steps.assign(min(steps, LONGEST_WARMUP_STEPS))

    def end_warmup(self) -> None:
        self.warmup_steps.assign(min(self.step.numpy(), self.warmup_steps.numpy()))

    def is_warming_up(self) -> bool:
        return bool(self.step.numpy() < self.warmup_steps.numpy())


class BetweenSteps(keras.callbacks.Callback):
    """Plans the warm-up, seeds each epoch's shuffle, and raises what the steps have found.

    It comes first among the callbacks, so that no checkpoint is written after a fault.
    """

    def __init__(self, progress: Progress, warmup: float, faults: FaultRecord, guard: CollapseGuard) -> None:
        super().__init__()
        self._progress, self._warmup, self._faults, self._guard = progress, warmup, faults, guard
        with tf.device("CPU"):
            self.epoch_seed = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self._warned = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not in `on_train_begin`, which comes before `BackupAndRestore` has loaded its state.
        self._progress.plan_warmup(self._warmup, self.params["epochs"] - epoch, self.params["steps"])
        self.epoch_seed.assign([self._progress.seed.numpy(), self._progress.step.numpy()])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % CHECK_EVERY == 0:
            self._faults.raise_if_any()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._faults.raise_if_any()
        self._warned = self._warned or self._guard.warn_if_collapsed()
        if self.params["steps"] is None and epoch + 1 < self.params["epochs"]:
            self._progress.end_warmup()


class Reporter(keras.callbacks.Callback):
    """Tells `report` the share of the run that is done, after each step."""

    async_safe = True

    def __init__(self, report: Callable[[float], None]) -> None:
        super().__init__()
        self._report = report

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._report((self._epoch + (batch + 1) / self.params["steps"]) / self.params["epochs"])
