"""Stable single-step adversarial training."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf.arguments import whole_number
from swat_tf.attacks.objectives import is_correct
from swat_tf.ball import per_example
from swat_tf.methods.batch import Shard
from swat_tf.methods.madry import Fast


@keras.saving.register_keras_serializable(package="swat_tf.methods")
class SSAT(Fast):
    """Stable single-step adversarial training (Kim, Lee and Lee 2021).

    Scales each of `Fast`'s perturbations down to the first of `checkpoints` equal fractions that already
    fools the model. An example that the attack's random start fools stays clean.
    """

    attacks_in_training_mode = False

    def __init__(self, checkpoints: int = 3, **options: Any) -> None:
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
