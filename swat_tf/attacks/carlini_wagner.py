"""The Carlini-Wagner L2 attack."""

import keras
import tensorflow as tf

from swat_tf.attacks.base import input_scale
from swat_tf.attacks.loops import State
from swat_tf.attacks.penalty import PenaltyAttack
from swat_tf.core.ball import Ball, example_sum


@keras.saving.register_keras_serializable(package="swat_tf")
class CarliniWagner(PenaltyAttack):
    """Minimises |d|² + c * max(confidence - margin, 0) with Adam (Carlini and Wagner 2017).

    The input is written as a tanh, which keeps it within the bounds. Without bounds it is optimised directly.
    Lengths are measured in widths of the bounds, so the settings mean the same for any range.
    It takes the settings of `PenaltyAttack`: `steps`, `search_steps`, `constant`, `learning_rate` and
    `confidence`.
    """

    @property
    def name(self) -> str:
        return "cw"

    def start(self, ball: Ball, x: tf.Tensor) -> State:
        def squashed() -> tf.Tensor:
            return tf.atanh(0.999999 * tf.math.divide_no_nan(x - _middle(ball), _half(ball)))

        free = tf.cond(_is_bounded(ball), squashed, lambda: x / input_scale(ball))
        zeros = tf.zeros_like(free)
        return {"x": x, "free": free, "tanh": tf.tanh(free), "mean": zeros, "square": zeros}

    def distance(self, move: tf.Tensor) -> tf.Tensor:
        return tf.reshape(example_sum(tf.square(move)), [-1])

    def update(self, ball: Ball, number: tf.Tensor, state: State, gradient: tf.Tensor) -> State:
        def adam(gradient: tf.Tensor) -> State:
            mean = 0.9 * state["mean"] + 0.1 * gradient
            square = 0.999 * state["square"] + 0.001 * tf.square(gradient)
            rate = self.learning_rate * tf.sqrt(1 - 0.999 ** (number + 1)) / (1 - 0.9 ** (number + 1))
            free = state["free"] - rate * mean * tf.math.rsqrt(square + 1e-18)
            return {"free": free, "mean": mean, "square": square}

        def through_tanh() -> State:
            slope = (1 - tf.square(state["tanh"])) * (_half(ball) / tf.reduce_max(2 * _half(ball)))
            new = adam(gradient * slope)
            tanh = tf.tanh(new["free"])
            return {**new, "tanh": tanh, "x": ball.project(_middle(ball) + _half(ball) * tanh)}

        def directly() -> State:
            new = adam(gradient)
            x = ball.project(new["free"] * state["scale"])
            return {**new, "tanh": state["tanh"], "x": x, "free": x / state["scale"]}

        return tf.cond(_is_bounded(ball), through_tanh, directly)


def _middle(ball: Ball) -> tf.Tensor:
    return (ball.lower + ball.upper) / 2


def _half(ball: Ball) -> tf.Tensor:
    return (ball.upper - ball.lower) / 2


def _is_bounded(ball: Ball) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(_half(ball)))
