"""Methods that ask for the same answer on each example and on its adversarial counterpart."""

import copy
from typing import Unpack

import keras
import tensorflow as tf

from swat_tf.attacks import Attack, Task
from swat_tf.attacks.descent import descend
from swat_tf.core.objectives import logit_of, rival_logits
from swat_tf.methods.base import Batch, Method, MethodOptions, Shard, not_negative
from swat_tf.methods.baselines import seven_step_pgd


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class ALP(Method):
    """Adversarial logit pairing (Kannan et al. 2018), with PGD-7.

    The loss is the mean of the clean and adversarial losses, plus `weight` times the mean squared difference
    between each clean logit and its adversarial one.
    """

    default_attack = seven_step_pgd()
    attacks_in_training_mode = False
    joint_pass = True

    def __init__(self, weight: float = 0.5, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        squared = tf.reduce_mean(tf.square(batch.clean.logits - batch.adversarial.logits), axis=1)
        return {
            "clean": 0.5 * batch.clean.loss,
            "adversarial": 0.5 * batch.adversarial.loss,
            "pairing": self.weight * batch.mean(squared),
        }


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

    def __init__(self, weight: float = 6.0, **options: Unpack[MethodOptions]) -> None:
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


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class MART(Method):
    """Misclassification-aware adversarial training (Wang et al. 2020).

    With clean and adversarial probabilities p and q, the loss is the adversarial loss, plus
    `-log(1.0001 - largest wrong q)`, plus `weight * (1 - true class's p) * KL(p, q)`.
    """

    default_attack = NearStartPGD()
    attacks_in_training_mode = False

    def __init__(self, weight: float = 5.0, **options: Unpack[MethodOptions]) -> None:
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
