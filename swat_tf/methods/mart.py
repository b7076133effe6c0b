"""Misclassification-aware adversarial training."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf.attacks.objectives import logit_of, rival_logits
from swat_tf.methods.base import Method, not_negative
from swat_tf.methods.batch import Batch
from swat_tf.methods.trades import NearStartPGD, kl_divergence


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class MART(Method):
    """Misclassification-aware adversarial training (Wang et al. 2020).

    With clean and adversarial probabilities p and q, the loss is the adversarial loss, plus
    `-log(1.0001 - largest wrong q)`, plus `weight * (1 - true class's p) * KL(p, q)`.
    """

    default_attack = NearStartPGD()
    attacks_in_training_mode = False

    def __init__(self, weight: float = 5.0, **options: Any) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        clean, adversarial = batch.clean.logits, batch.adversarial.logits
        rival = tf.reduce_max(rival_logits(tf.nn.softmax(adversarial), batch.labels), axis=1)
        doubt = 1 - logit_of(tf.nn.softmax(clean), batch.labels)
        return {
            "adversarial": batch.adversarial.loss,
            "margin": batch.mean(-tf.math.log(1.0001 - rival)),
            "divergence": self.weight * batch.mean(doubt * kl_divergence(clean, adversarial)),
        }
