"""Free adversarial training."""

from typing import Unpack

import keras
import tensorflow as tf

from swat_tf.core.checks import whole_number
from swat_tf.methods.base import Batch, Method, MethodOptions, Shard, Updates


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Free(Method):
    """Free adversarial training (Shafahi et al. 2019).

    Each batch is replayed, and each replay's one backward pass moves both the weights and the perturbation.
    An epoch is `replays` times the work of an ordinary one, so train for that many times fewer. A named
    attack makes each batch's first perturbation, which otherwise carries over from the last batch.

    Args:
        replays: Weight updates per batch.
        memory: How many perturbations carry over. Larger batches use each more than once.
        **options: See `Method`.
    """

    default_attack = None
    replays: int

    def __init__(self, replays: int = 8, memory: int = 128, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.replays = whole_number("replays", replays)
        self.memory = whole_number("memory", memory)

    def build_state(self, example_shape: tuple[int, ...], num_classes: int, feature_sizes: list[int]) -> None:
        self.perturbations = self.add_state("perturbations", (self.memory, *example_shape))

    def perturb(self, shard: Shard) -> tf.Tensor:
        if shard.previous is not None:
            return self._advance(shard.previous)
        if self.attack:
            return shard.attack(shard.task)
        ball = shard.task.ball
        return ball.project(ball.center + tf.gather(self.perturbations.value, shard.positions % self.memory))

    def _advance(self, batch: Batch) -> tf.Tensor:
        ball = batch.shard.task.ball
        return ball.project(batch.perturbed + ball.steepest_step(batch.perturbed, batch.input_gradient))

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"adversarial": batch.adversarial.loss}

    def update(self, batch: Batch) -> Updates:
        latest = batch.shard.gather(self._advance(batch) - batch.shard.task.ball.center)[: self.memory]
        kept = self.perturbations.value[tf.shape(latest)[0] :]
        return [(self.perturbations, tf.reshape(tf.concat([latest, kept], 0), self.perturbations.shape))]
