"""Noise-FGSM training."""

import keras
import tensorflow as tf

from swat_tf.attacks import Attack, Task
from swat_tf.methods.madry import Madry


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class UnprojectedFGSM(Attack):
    """One full step from uniform noise of `noise` epsilons. It leaves the budget: for training only."""

    def __init__(self, noise: float = 2.0) -> None:
        self.noise = noise

    def perturb(self, task: Task) -> tf.Tensor:
        ball = task.ball
        start = ball.clip_to_bounds(ball.center + self.noise * ball.noise(task.seed))
        _, gradient = task.gradient(start)
        return ball.clip_to_bounds(start + ball.steepest_step(start, gradient))


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class NFGSM(Madry):
    """N-FGSM (de Jorge et al. 2022): one step from strong noise, with no projection back to the budget."""

    default_attack = UnprojectedFGSM()
