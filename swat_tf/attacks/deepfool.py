"""The DeepFool attack."""

import keras
import numpy as np
import tensorflow as tf

from swat_tf.attacks.base import MinimalAttack, input_scale
from swat_tf.attacks.loops import Best, State, Visit, loop, search
from swat_tf.core import objectives
from swat_tf.core.ball import example_sum, per_example, unit_length
from swat_tf.core.checks import positive_number, whole_number
from swat_tf.core.task import Task


@keras.saving.register_keras_serializable(package="swat_tf")
class DeepFool(MinimalAttack):
    """Steps to the nearest linearised L2 boundary until the class changes (Moosavi-Dezfooli et al. 2016).

    Args:
        steps: The most steps.
        targets: How many of the nearest wrong classes to consider.
        overshoot: The total move is lengthened by this fraction, so that it crosses the boundary.
    """

    def __init__(self, steps: int = 50, *, targets: int = 9, overshoot: float = 0.02) -> None:
        self.steps = whole_number("steps", steps)
        self.targets = whole_number("targets", targets)
        self.overshoot = positive_number("overshoot", overshoot, or_zero=True)

    def minimize(self, task: Task) -> tf.Tensor:
        center = task.ball.center
        logits = task.logits(center)
        count = min(self.targets, logits.shape[-1] - 1)
        rivals = tf.math.top_k(objectives.rival_logits(logits, task.labels), count).indices
        state = {
            "x": center,
            "total": tf.zeros_like(center),
            "rivals": rivals,
            "scale": input_scale(task.ball),
        }
        return search(task, self._step, state, self.steps).x

    def _step(self, task: Task, _: tf.Tensor, state: State) -> tuple[Visit, State]:
        ball, x, rivals = task.ball, state["x"], state["rivals"]
        movable = tf.cast(ball.epsilon > 0, tf.float32)

        def consider(rank: tf.Tensor, nearest: Best) -> tuple[tf.Tensor, Best]:
            objective = objectives.toward(tf.gather(rivals, rank, axis=1))
            logits, gradient = task.gradient(x, objective)
            direction = unit_length(gradient * movable)
            distance = tf.abs(objective(logits, task.labels)) / tf.reshape(
                example_sum(direction * gradient), [-1]
            )
            move = (per_example(distance, x) + 1e-4 * state["scale"]) * direction
            return rank + 1, nearest.updated(Best(move, -distance))

        nothing = Best(tf.zeros_like(x), tf.fill(tf.shape(task.labels), -np.inf))
        total = state["total"] + loop(lambda rank, _: rank < rivals.shape[1], consider, (0, nothing))[1].x
        x = ball.project(ball.center + (1 + self.overshoot) * total)
        logits = task.logits(x)
        crossed = objectives.is_clear_mistake(logits, task.labels)
        return Visit(x, logits, crossed, score=-nothing.score), {**state, "x": x, "total": total}
