"""The elastic-net attack."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf.attacks.loops import State
from swat_tf.attacks.penalty import PenaltyAttack
from swat_tf.core.ball import Ball, example_sum
from swat_tf.core.checks import positive_number


@keras.saving.register_keras_serializable(package="swat_tf")
class EAD(PenaltyAttack):
    """Minimises |d|² + beta * |d|₁ + c * max(confidence - margin, 0) by FISTA (Chen et al. 2018).

    It changes few features. The candidates are FISTA's look-ahead points, kept within the bounds, so one
    pass gives both the gradient and the verdict. Lengths are measured in widths of the bounds.

    Args:
        steps: The most steps in each round.
        beta: The weight of the L1 term and, as in the authors' code, the shrinkage of each step.
        rule: Which success to keep: `"en"` the least elastic-net distance, `"l1"` the least L1 distance.
        **settings: `search_steps`, `constant`, `learning_rate` and `confidence`, as for `PenaltyAttack`. The
            learning rate falls with the square root of the steps left.
    """

    sparse = True

    def __init__(self, steps: int = 1000, *, beta: float = 1e-2, rule: str = "en", **settings: Any) -> None:
        super().__init__(steps, **settings)
        if rule not in ("en", "l1"):
            raise ValueError(f"`rule` must be 'en' or 'l1'. Received: {rule!r}.")
        self.beta = positive_number("beta", beta, or_zero=True)
        self.rule = rule

    def start(self, ball: Ball, x: tf.Tensor) -> State:
        return {"x": x, "iterate": x}

    def distance(self, move: tf.Tensor) -> tf.Tensor:
        l1 = example_sum(tf.abs(move))
        return tf.reshape(l1 if self.rule == "l1" else example_sum(tf.square(move)) + self.beta * l1, [-1])

    def update(self, ball: Ball, number: tf.Tensor, state: State, gradient: tf.Tensor) -> State:
        rate, threshold = self.learning_rate * tf.sqrt(1 - number / self.steps), self.beta * state["scale"]
        move = state["x"] - ball.center - (rate * state["scale"]) * gradient
        iterate = ball.project(ball.center + move - tf.minimum(tf.maximum(move, -threshold), threshold))
        ahead = iterate + number / (number + 3) * (iterate - state["iterate"])
        return {"x": ball.project(ahead), "iterate": iterate}
