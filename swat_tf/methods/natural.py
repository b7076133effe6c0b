"""Training with no adversary."""

import keras
import tensorflow as tf

from swat_tf.methods.base import Method
from swat_tf.methods.batch import Batch


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Natural(Method):
    """Ordinary training: the undefended baseline. Given an attack, it trains on that attack's examples."""

    default_attack = None

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"adversarial": batch.adversarial.loss} if self.attack else {"clean": batch.clean.loss}
