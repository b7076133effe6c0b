"""The collapse guard: notices when a network defeats its training attack and nothing stronger."""

import math
import warnings

import keras
import tensorflow as tf

from swat_tf.attacks import Task
from swat_tf.attacks.descent import descend
from swat_tf.core.objectives import is_correct
from swat_tf.methods.base import Updates
from swat_tf.training.replicas import Later, Replicas

# In epsilons, for attacks of 1, 2, 3... steps.
STEP_SIZES = (1.25, 0.9, 0.55, 0.45)
PROBE_EVERY = 50
PROBE_STEPS = 10
PROBE_STEP_SIZE = 0.25
# The gap is a running mean over about this many examples, so that small batches don't make it noisier.
GAP_EXAMPLES = 400
# The gap at which an attack of 1, 2 or 3 steps gains another. Two sound steps leave a gap of about two
# points, and a short run has no time to wait for one step to fall far behind.
ADD_STEP_ABOVE = (0.02, 0.03, 0.04, math.inf)
WARN_ABOVE = 0.10


class CollapseWarning(UserWarning):
    """The model resists its training attack far better than a multi-step attack."""


class CollapseGuard(keras.layers.Layer):
    """Probes the training attack with PGD every few dozen batches, and is itself an attack that can grow.

    The gap is accuracy under the training attack, less accuracy under the probe, on the same batch.
    """

    def __init__(self, adapts: bool) -> None:
        super().__init__(dtype="float32", name="guard")
        self.adapts = adapts
        self.steps = self.add_weight(shape=(), initializer="ones", trainable=False, name="steps")
        self.gap = self.add_weight(shape=(), initializer="zeros", trainable=False, name="gap")
        self.built = True

    def perturb(self, task: Task) -> tf.Tensor:
        steps = tf.cast(self.steps.value, tf.int32)
        return descend(task, task.random_start(), steps, tf.gather(STEP_SIZES, steps - 1))

    def probe(self, task: Task, perturbed: tf.Tensor, step: tf.Tensor, replicas: Replicas) -> Later[Updates]:
        """The guard's next state, given what the training attack made of `task`."""

        def missed_examples() -> tf.Tensor:
            probed = descend(task, task.random_start(), PROBE_STEPS, PROBE_STEP_SIZE)
            trained, tested = (
                tf.cast(is_correct(task.logits(x), task.labels), tf.float32) for x in (perturbed, probed)
            )
            return tf.reduce_sum(replicas.real(trained - tested))

        due = step % PROBE_EVERY == PROBE_EVERY - 1
        missed = replicas.sum(tf.cond(due, missed_examples, lambda: 0.0))
        return lambda: self._after(due, missed(), tf.cast(replicas.total, tf.float32))

    def _after(self, due: tf.Tensor, missed: tf.Tensor, examples: tf.Tensor) -> Updates:
        rate = tf.cast(due, tf.float32) * tf.minimum(examples / GAP_EXAMPLES, 1.0)
        gap = self.gap.value + rate * (missed / examples - self.gap.value)
        if not self.adapts:
            return [(self.gap, gap)]
        grows = gap > tf.gather(ADD_STEP_ABOVE, tf.cast(self.steps.value, tf.int32) - 1)
        # The old gap says nothing about the longer attack.
        return [
            (self.gap, tf.where(grows, 0.0, gap)),
            (self.steps, self.steps.value + tf.cast(grows, tf.float32)),
        ]

    def warn_if_collapsed(self) -> bool:
        gap = float(self.gap.numpy())
        if gap <= WARN_ABOVE:
            return False
        advice = (
            "Name a longer attack, such as PGD(steps=10)."
            if self.adapts
            else "Use method='swat', or attack='guarded'."
        )
        warnings.warn(
            f"Robustness has collapsed: accuracy under the training attack is {100 * gap:.0f} points above "
            f"accuracy under PGD-{PROBE_STEPS}. The model defeats its training attack, not attacks in "
            f"general. {advice}",
            CollapseWarning,
            stacklevel=2,
        )
        return True
