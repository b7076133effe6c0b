"""Adversarial logit pairing."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf.methods.base import Method, not_negative
from swat_tf.methods.batch import Batch
from swat_tf.methods.madry import seven_step_pgd


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class ALP(Method):
    """Adversarial logit pairing (Kannan et al. 2018), with PGD-7.

    The loss is the mean of the clean and adversarial losses, plus `weight` times the mean squared difference
    between each clean logit and its adversarial one.
    """

    default_attack = seven_step_pgd()
    attacks_in_training_mode = False
    joint_pass = True

    def __init__(self, weight: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        squared = tf.reduce_mean(tf.square(batch.clean.logits - batch.adversarial.logits), axis=1)
        return {
            "clean": 0.5 * batch.clean.loss,
            "adversarial": 0.5 * batch.adversarial.loss,
            "pairing": self.weight * batch.mean(squared),
        }
