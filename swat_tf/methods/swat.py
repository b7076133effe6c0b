"""Sliced Wasserstein adversarial training."""

from typing import Unpack

import keras
import tensorflow as tf

from swat_tf import layers
from swat_tf.methods.base import Batch, Method, MethodOptions, not_negative


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class SWAT(Method):
    """Sliced Wasserstein adversarial training (Lee, Lee, Kim and Lee 2024).

    The loss is `clean_weight * clean loss + adversarial loss + weight * distance`, between the clean and
    the adversarial logits. The defaults are ours: the paper's own recipes are
    `"swat-paper"` and `"swat-star-paper"`.

    Args:
        weight: The paper's lambda.
        num_directions: Random projections per batch.
        by_label: Matches logits only within each class (the paper's "Ours*").
        clean_weight: 1 in the paper. Less of the clean loss leaves the model more robust.
        distance: Another `swat_tf.layers` distance, in place of the sliced one.
        **options: See `Method`. The attack is guarded unless one is named.
    """

    def __init__(
        self,
        weight: float = 2.0,
        num_directions: int = 10,
        by_label: bool = True,
        *,
        clean_weight: float = 0.25,
        distance: layers.Distance | None = None,
        **options: Unpack[MethodOptions],
    ) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)
        self.num_directions = num_directions
        self.by_label = by_label
        self.clean_weight = not_negative("clean_weight", clean_weight)
        self.distance = distance
        self.sliced = layers.SlicedWasserstein(num_directions)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {
            "clean": self.clean_weight * batch.clean.loss,
            "adversarial": batch.adversarial.loss,
            "distance": self.weight * batch.distance(self.distance or self.sliced, self.by_label),
        }
