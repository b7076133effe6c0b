"""FGSM and PGD, which share one loop."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from swat_tf.attacks.base import Attack, Task


def descend(task: Task, start: tf.Tensor, steps: Any, step_size: Any) -> tf.Tensor:
    """Takes projected steepest steps, each `step_size` epsilons long. Both numbers may be tensors."""

    def step(x: tf.Tensor) -> tf.Tensor:
        _, gradient = task.gradient(x)
        moved = task.ball.project(x + step_size * task.ball.steepest_step(x, gradient))
        return tf.ensure_shape(moved, start.shape)

    if isinstance(steps, int) and steps == 1:
        return step(start)
    return tf.while_loop(lambda i, _: i < steps, lambda i, x: (i + 1, step(x)), (0, start))[1]


@keras.saving.register_keras_serializable(package="swat_tf")
class PGD(Attack):
    """Projected gradient descent (Madry et al. 2018)."""

    def __init__(self, steps: int = 20, *, step_size: float | None = None, random_start: bool = True) -> None:
        self.steps = steps
        self.step_size = step_size
        self.random_start = random_start

    def perturb(self, task: Task) -> tf.Tensor:
        start = task.random_start() if self.random_start else task.ball.center
        return descend(task, start, self.steps, self.step_size or max(2.5 / self.steps, 0.1))


@keras.saving.register_keras_serializable(package="swat_tf")
class FGSM(PGD):
    """The fast gradient sign method (Goodfellow et al. 2015): one full step."""

    def __init__(self, *, step_size: float = 1.0, random_start: bool = False) -> None:
        super().__init__(1, step_size=step_size, random_start=random_start)
