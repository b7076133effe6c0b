"""Sliced Wasserstein adversarial training."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from swat_tf import layers
from swat_tf.core.configurable import parameters_of
from swat_tf.methods.base import Batch, Method, MethodOptions, not_negative, tuned

_WEIGHT = tuned("swat_weight", 0.5)
_CLEAN_WEIGHT = tuned("swat_clean_weight", 0.0, for_pretrained=0.5)
_CLEAN_SHARE = tuned("swat_clean_share", 0.25)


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
        clean_weight: 1 in the paper. The clean loss buys clean accuracy at the cost of robustness. The
            default is 0, or 0.5 for a pretrained network.
        clean_share: The part of each batch that the clean loss and the distance are taken on, and at least
            32 examples. 1 in the paper, where the clean pass costs as much as the adversarial one.
        distance: Another `swat_tf.layers` distance, in place of the sliced one.
        **options: See `Method`. The attack is guarded unless one is named.
    """

    reads_both_passes = True

    def __init__(
        self,
        weight: float = _WEIGHT,
        num_directions: int = 10,
        by_label: bool = True,
        *,
        clean_weight: float = _CLEAN_WEIGHT,
        clean_share: float = _CLEAN_SHARE,
        distance: layers.Distance | None = None,
        **options: Unpack[MethodOptions],
    ) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)
        self.num_directions = num_directions
        self.by_label = by_label
        self.clean_weight = not_negative("clean_weight", clean_weight)
        if not 0 < clean_share <= 1:
            raise ValueError(f"`clean_share` must be above 0 and at most 1. Received: {clean_share!r}.")
        self.clean_share = clean_share
        self.distance = distance
        self.sliced = layers.SlicedWasserstein(num_directions)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {
            "clean": self.clean_weight * batch.clean.loss,
            "adversarial": batch.adversarial.loss,
            "distance": self.weight * batch.distance(self.distance or self.sliced, self.by_label),
        }

    def get_config(self) -> dict[str, Any]:
        # Stored models and folders that name no share used the whole batch.
        return {
            key: value for key, value in super().get_config().items() if (key, value) != ("clean_share", 1)
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Method:
        parameters = parameters_of(cls.__init__)
        takes_share = any(p.name == "clean_share" or p.kind is p.VAR_KEYWORD for p in parameters)
        return super().from_config({"clean_share": 1.0} | config if takes_share else config)
