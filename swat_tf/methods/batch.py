"""What the training step shows a method."""

import dataclasses
import functools
from collections.abc import Callable

import tensorflow as tf

from swat_tf.attacks import Task


@dataclasses.dataclass(frozen=True)
class Shard:
    """This replica's part of the batch, for `Method.perturb`. On one device it is the whole batch.

    Attributes:
        task: The examples, their labels, the budget at this point of the warm-up, and the model.
        attack: Runs the attack in force on a task: the method's own, the user's or the guard's.
        positions: Each example's place in the global batch.
        gather: Joins one row per example from all replicas.
        previous: The last replay of this batch, if any.
    """

    task: Task
    attack: Callable[[Task], tf.Tensor]
    positions: tf.Tensor
    gather: Callable[[tf.Tensor], tf.Tensor]
    previous: Batch | None = None


@dataclasses.dataclass(frozen=True)
class Pass:
    """A forward pass in training mode, joined over all replicas.

    Attributes:
        loss: The compiled loss (cross-entropy by default), with sample weights.
        logits: Shape (examples, classes).
        features: One flat tensor for each of the method's `hidden_features`.
    """

    loss: tf.Tensor
    logits: tf.Tensor
    features: list[tf.Tensor]


@dataclasses.dataclass
class Batch:
    """The global batch, for `Method.loss` and `Method.update`. A pass runs only if the method reads it.

    Attributes:
        labels: The class indices.
        seed: A stateless seed, new in each step and the same on all replicas.
        perturbed: What `Method.perturb` returned on this replica.
        input_gradient: The loss's gradient at `perturbed`, after the backward pass of a method with replays.
    """

    labels: tf.Tensor
    sample_weight: tf.Tensor | None
    seed: tf.Tensor
    shard: Shard
    perturbed: tf.Tensor
    run_pass: Callable[[str], Pass]
    input_gradient: tf.Tensor | None = None

    @functools.cached_property
    def clean(self) -> Pass:
        return self.run_pass("clean")

    @functools.cached_property
    def adversarial(self) -> Pass:
        return self.run_pass("adversarial")

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """The mean of one value per example, weighted as Keras weights a loss."""
        return tf.reduce_mean(values if self.sample_weight is None else values * self.sample_weight)

    def distance(self, layer: Callable[..., tf.Tensor], by_label: bool = False) -> tf.Tensor:
        """A `swat_tf.layers` distance between the clean and the adversarial logits.

        Examples of weight zero add nothing, and the distance is scaled by the mean weight of the others.
        """
        adversarial, clean = self.adversarial.logits, self.clean.logits
        if self.sample_weight is None:
            return layer(clean, adversarial, labels=self.labels if by_label else None, seed=self.seed)
        counts = self.sample_weight > 0
        groups = tf.where(counts, self.labels if by_label else 0, clean.shape[-1])
        clean, adversarial = (tf.where(counts[:, None], logits, 0.0) for logits in (clean, adversarial))
        scale = tf.math.divide_no_nan(self.mean(1.0), tf.reduce_mean(tf.cast(counts, tf.float32)))
        return scale * layer(clean, adversarial, labels=groups, seed=self.seed)
