"""Training on the plain loss: of clean, noisy or adversarial examples, or of two of those."""

from typing import Unpack

import keras
import tensorflow as tf

from swat_tf.attacks import FGSM, PGD
from swat_tf.core import seeds
from swat_tf.methods.base import AttackChoice, Batch, Method, MethodOptions, Shard, not_negative


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Natural(Method):
    """Ordinary training: the undefended baseline. Given an attack, it trains on that attack's examples."""

    default_attack = None

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"adversarial": batch.adversarial.loss} if self.attack else {"clean": batch.clean.loss}


def seven_step_pgd() -> PGD:
    return PGD(steps=7, step_size=0.25)


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Madry(Method):
    """PGD training (Madry et al. 2018): the loss on examples from 7 steps of epsilon / 4."""

    default_attack: AttackChoice = seven_step_pgd()

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"adversarial": batch.adversarial.loss}


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Fast(Madry):
    """Fast training (Wong et al. 2020): one step of 1.25 epsilon from a uniform start."""

    default_attack = FGSM(step_size=1.25, random_start=True)


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Mixed(Method):
    """`weight * (clean loss + adversarial loss)`, with plain FGSM (Goodfellow et al. 2015)."""

    default_attack = FGSM()

    def __init__(self, weight: float = 0.5, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.weight = not_negative("weight", weight)

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"clean": self.weight * batch.clean.loss, "adversarial": self.weight * batch.adversarial.loss}


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class Gaussian(Method):
    """Trains on inputs with unclipped noise of deviation `sigma`, for `swat_tf.certify` (Cohen et al. 2019).

    With an attack, the noise is added to its examples.
    """

    default_attack = None

    def __init__(self, sigma: float = 0.25, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.sigma = not_negative("sigma", sigma)

    def perturb(self, shard: Shard) -> tf.Tensor:
        x = shard.attack(shard.task)
        return x + self.sigma * tf.random.stateless_normal(tf.shape(x), seeds.fold(shard.task.seed, 1))

    def loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"noisy": batch.adversarial.loss}
