"""What `compile()` does when it is given no optimizer, and how `fit` then drives that."""

from typing import Any

import keras

from swat_tf.classifiers.live import all_layers
from swat_tf.optimizers import ScheduledMuon
from swat_tf.storage.workspace import Workspace
from swat_tf.tf_compat.datasets import draws_at_random
from swat_tf.tf_compat.keras_hooks import is_random_state
from swat_tf.training.feeding import Arrays

KERAS_BATCH_SIZE = 32
# A run that shows the network fewer examples than this gains from more and smaller steps.
_SHORT_RUN = 250_000
# How many forms an input is taken to have under augmentation that doesn't say: a flip and 5×5 shifts.
_USUAL_VARIANTS = 50


def default_optimizer() -> keras.optimizers.Optimizer:
    optimizer = ScheduledMuon(name="scheduled_muon")
    today = keras.optimizers.serialize(optimizer)

    def as_begun_in(workspace: Workspace) -> keras.optimizers.Optimizer | None:
        begun = workspace.default("optimizer", today)
        return None if begun == today else keras.optimizers.get(begun)

    optimizer.as_begun_in = as_begun_in
    return optimizer


def unwrapped(optimizer: keras.optimizers.Optimizer) -> Any:
    """Without loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def default_batch_size(
    optimizer: keras.optimizers.Optimizer, data: Any, epochs: int, workspace: Workspace | None
) -> int:
    if not (isinstance(unwrapped(optimizer), ScheduledMuon) and isinstance(data, Arrays)):
        return KERAS_BATCH_SIZE
    size = 64 if epochs * len(data.x) < _SHORT_RUN else 128
    return workspace.default("batch_size", size) if workspace else size


def variants(classifier: keras.Model, data: Any, augment: Any, steps_per_epoch: int | None) -> int:
    """How many epochs go by before the network meets the very same input again."""
    in_model = any(
        ".preprocessing." in type(layer).__module__ and any(map(is_random_state, layer.variables))
        for layer in all_layers(classifier)
    )
    # An epoch of so many steps may be any part of a pass.
    in_data = not isinstance(data, Arrays) and (steps_per_epoch is not None or draws_at_random(data))
    if in_model or in_data:
        return _USUAL_VARIANTS
    return getattr(augment, "variants", _USUAL_VARIANTS) if augment else 1


class Schedule(keras.callbacks.Callback):
    """Tells a `ScheduledMuon` where each epoch lies in the run, and shows its average between epochs.

    It comes before the user's callbacks, so that they validate and save the average.
    """

    def __init__(self, variants: int) -> None:
        super().__init__()
        self._variants = variants

    @property
    def _optimizer(self) -> ScheduledMuon | None:
        optimizer = unwrapped(self.model.optimizer)  # A callback may have compiled the model again.
        return optimizer if isinstance(optimizer, ScheduledMuon) else None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not (optimizer := self._optimizer):
            return
        optimizer.build(self.model.trainable_variables)
        if epoch == 0:
            optimizer.forget_average()
            optimizer.plan(0, None)
        optimizer.show_average(False)
        self._first_step = int(self.model.progress.step.numpy())
        if self.params["steps"]:
            self._plan(optimizer, epoch, self.params["steps"])

    def on_test_begin(self, logs: Any = None) -> None:
        if optimizer := self._optimizer:
            optimizer.show_average(True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if optimizer := self._optimizer:
            optimizer.show_average(True)
            # By now a stream has shown its length.
            if batches := self.params["steps"] or int(self.model.progress.step.numpy()) - self._first_step:
                self._plan(optimizer, epoch + 1, batches)
                optimizer.count_pass(batches * self._variants)

    def _plan(self, optimizer: ScheduledMuon, epoch: int, batches: int) -> None:
        steps = batches * (self.model.method.replays or 1)
        optimizer.plan(epoch * steps, max(self.params["epochs"], self.model.progress.least_epochs) * steps)
