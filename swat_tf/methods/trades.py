"""TRADES."""

import copy
from typing import Any

import keras
import tensorflow as tf

from swat_tf.attacks import Attack, Task
from swat_tf.attacks.descent import descend
from swat_tf.methods.base import Method, not_negative
from swat_tf.methods.batch import Batch, Shard


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class NearStartPGD(Attack):
    """The attack of TRADES and MART: PGD from a Gaussian jitter, their 0.001 being 1/31 of epsilon."""

    def __init__(self, steps: int = 10, step_size: float = 0.007 / 0.031) -> None:
        self.steps = steps
        self.step_size = step_size

    def perturb(self, task: Task) -> tf.Tensor:
        ball = task.ball
        jitter = ball.epsilon / 31 * tf.random.stateless_normal(tf.shape(ball.center), task.seed)
        return descend(task, ball.project(ball.center + jitter), self.steps, self.step_size)


def kl_divergence(clean_logits: tf.Tensor, adversarial_logits: tf.Tensor) -> tf.Tensor:
    clean, adversarial = tf.nn.log_softmax(clean_logits), tf.nn.log_softmax(adversarial_logits)
    return tf.reduce_sum(tf.exp(clean) * (clean - adversarial), axis=1)


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class TRADES(Method):
    """TRADES (Zhang et al. 2019): `clean loss + weight * KL(clean predictions, adversarial predictions)`.

    Its own attack maximises that divergence. Any other maximises cross-entropy.
    """

    default_attack = NearStartPGD()
    attacks_in_training_mode = False

    def __init__(self, weight: float = 6.0, **options: Any) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)

    def perturb(self, shard: Shard) -> tf.Tensor:
        task = shard.task
        if self.attack is None:
            clean = task.logits(task.ball.center)
            task = copy.replace(task, objective=lambda logits, _: kl_divergence(clean, logits))
        return shard.attack(task)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        divergence = kl_divergence(batch.clean.logits, batch.adversarial.logits)
        return {"clean": batch.clean.loss, "divergence": self.weight * batch.mean(divergence)}
