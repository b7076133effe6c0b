"""What attacks that seek the smallest change have in common."""

import copy

import numpy as np
import tensorflow as tf

from swat_tf.attacks.base import Attack
from swat_tf.attacks.task import Task
from swat_tf.ball import Ball, feature_axes


class MinimalAttack(Attack):
    """Seeks the nearest mistake, for `swat_tf.minimal_distortion`.

    Given a budget, as in `evaluate`, it searches as usual and then projects what it found.
    """

    def perturb(self, task: Task) -> tf.Tensor:
        ball = task.ball
        free = ball.with_budget("linf", tf.where(ball.epsilon > 0, np.inf, 0.0))
        # XLA can't drop finished examples, and a training objective has a row for each.
        found = self.minimize(copy.replace(task, ball=free, stop_early=not task.training))
        return ball.project(tf.ensure_shape(found, ball.center.shape))

    def minimize(self, task: Task) -> tf.Tensor:
        """The nearest mistake in `task.ball`, which is now only the bounds. The clean input if none."""
        raise NotImplementedError


def input_scale(ball: Ball) -> tf.Tensor:
    """The unit of an attack's settings, per example: the width of the bounds, else the largest input."""
    width = tf.reduce_max(ball.upper - ball.lower)
    largest = tf.reduce_max(tf.abs(ball.center), axis=feature_axes(ball.center), keepdims=True)
    return tf.where(tf.math.is_finite(width), width, tf.where(largest > 0, largest, 1.0))
