"""Sinkhorn adversarial training."""

from typing import Unpack

import keras
import tensorflow as tf

from swat_tf import layers
from swat_tf.methods.base import Batch, Method, MethodOptions, not_negative
from swat_tf.methods.baselines import seven_step_pgd


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class SAT(Method):
    """Sinkhorn adversarial training (Bouniot, Audigier and Loesch 2020).

    The loss is `adversarial loss + weight * Sinkhorn divergence(clean logits, adversarial logits)`, with
    PGD-7. `regularization` and `form` are those of `swat_tf.distances.sinkhorn_divergence`.
    """

    default_attack = seven_step_pgd()

    def __init__(
        self,
        weight: float = 1.0,
        regularization: float = 1.0,
        form: str = "transport",
        **options: Unpack[MethodOptions],
    ) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)
        self.regularization = regularization
        self.form = form
        self.divergence = layers.Sinkhorn(regularization=regularization, form=form)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {
            "adversarial": batch.adversarial.loss,
            "distance": self.weight * batch.distance(self.divergence),
        }
