"""Remedies for the collapse that training against one step suffers."""

from typing import Unpack

import keras
import tensorflow as tf

from swat_tf.attacks import Attack, Task
from swat_tf.core.ball import per_example
from swat_tf.core.checks import whole_number
from swat_tf.core.objectives import is_correct
from swat_tf.methods.base import MethodOptions, Shard
from swat_tf.methods.baselines import Fast, Madry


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


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class SSAT(Fast):
    """Stable single-step adversarial training (Kim, Lee and Lee 2021).

    Scales each of `Fast`'s perturbations down to the first of `checkpoints` equal fractions that already
    fools the model. An example that the attack's random start fools stays clean.
    """

    attacks_in_training_mode = False

    def __init__(self, checkpoints: int = 3, **options: Unpack[MethodOptions]) -> None:
        super().__init__(**options)
        self.checkpoints = whole_number("checkpoints", checkpoints)

    def perturb(self, shard: Shard) -> tf.Tensor:
        task, clean = shard.task, shard.task.ball.center
        perturbation = shard.attack(task) - clean
        scale = tf.ones(tf.shape(clean)[:1])
        for checkpoint in reversed(range(self.checkpoints)):
            fraction = checkpoint / self.checkpoints
            point = clean + fraction * perturbation if checkpoint else task.random_start()
            scale = tf.where(is_correct(task.logits(point), task.labels), scale, fraction)
        return clean + per_example(scale, clean) * perturbation
