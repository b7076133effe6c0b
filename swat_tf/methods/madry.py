"""Training on adversarial examples alone."""

import keras
import tensorflow as tf

from swat_tf.attacks import FGSM, PGD
from swat_tf.methods.base import AttackChoice, Method
from swat_tf.methods.batch import Batch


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
