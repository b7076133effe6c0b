"""Training on clean and adversarial examples together."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf.attacks import FGSM
from swat_tf.methods.base import Method, not_negative
from swat_tf.methods.batch import Batch


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Mixed(Method):
    """`weight * (clean loss + adversarial loss)`, with plain FGSM (Goodfellow et al. 2015)."""

    default_attack = FGSM()

    def __init__(self, weight: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"clean": self.weight * batch.clean.loss, "adversarial": self.weight * batch.adversarial.loss}
