"""Training under Gaussian noise."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf import seeds
from swat_tf.methods.base import Method, not_negative
from swat_tf.methods.batch import Batch, Shard


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Gaussian(Method):
    """Trains on inputs with unclipped noise of deviation `sigma`, for `swat_tf.certify` (Cohen et al. 2019).

    With an attack, the noise is added to its examples.
    """

    default_attack = None

    def __init__(self, sigma: float = 0.25, **options: Any) -> None:
        super().__init__(**options)
        self.sigma = not_negative("sigma", sigma)

    def perturb(self, shard: Shard) -> tf.Tensor:
        x = shard.attack(shard.task)
        return x + self.sigma * tf.random.stateless_normal(tf.shape(x), seeds.fold(shard.task.seed, 1))

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"noisy": batch.adversarial.loss}
