"""Adversarial training with domain adaptation."""

import copy
from typing import Unpack

import keras
import tensorflow as tf

from swat_tf import layers
from swat_tf.attacks import FGSM
from swat_tf.core.objectives import logit_of
from swat_tf.methods.base import Batch, Method, MethodOptions, Shard, Updates, not_negative

CENTER_RATE = 0.1


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class ATDA(Method):
    """Adversarial training with domain adaptation (Song et al. 2019).

    The loss is `clean loss + adversarial loss + weight * (CORAL + MMD + margin)` on the logits. The margin
    term draws logits to a running centre of their class; `margin=False` leaves it out, as the SAT paper does.
    The default attack is plain FGSM against the predicted class. CORAL grows with the batch size, and the
    authors use batches of 32.
    """

    default_attack = FGSM()

    def __init__(self, weight: float = 1 / 3, margin: bool = True, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)
        self.margin = margin
        self.coral = layers.Coral()
        self.mmd = layers.MMD()

    def build_state(self, example_shape: tuple[int, ...], num_classes: int, feature_sizes: list[int]) -> None:
        self.centers = self.add_state("centers", (num_classes, num_classes))

    def perturb(self, shard: Shard) -> tf.Tensor:
        task = shard.task
        if self.attack is None:
            task = copy.replace(task, labels=tf.argmax(task.logits(task.ball.center), 1, tf.int32))
        return shard.attack(task)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        parts = {
            "clean": batch.clean.loss,
            "adversarial": batch.adversarial.loss,
            "coral": self.weight * batch.distance(self.coral),
            "mmd": self.weight * batch.distance(self.mmd),
        }
        if self.margin:
            margins = [self._margin(each.logits, batch.labels) for each in (batch.clean, batch.adversarial)]
            parts["margin"] = self.weight * batch.mean(tf.add_n(margins) / 2)
        return parts

    def _margin(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        classes = logits.shape[-1]
        to_centers = tf.reduce_sum(tf.abs(logits[:, None] - self.centers.value), axis=2)
        penalties = tf.nn.softplus(logit_of(to_centers, labels)[:, None] - to_centers)
        return tf.reduce_sum(penalties * (1 - tf.one_hot(labels, classes)), axis=1) / (classes - 1)

    def update(self, batch: Batch) -> Updates:
        members = tf.transpose(tf.one_hot(batch.labels, self.centers.shape[0]))
        counts = 2 * tf.reduce_sum(members, axis=1, keepdims=True)
        sums = members @ (batch.clean.logits + batch.adversarial.logits)
        centers = self.centers.value
        return [(self.centers, centers - CENTER_RATE * (counts * centers - sums) / (1 + counts))]
