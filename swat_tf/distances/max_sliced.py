"""Sliced distances along the one direction that tells the samples apart best."""

import functools
import itertools
import math

import numpy as np
import tensorflow as tf

from swat_tf.distances.samples import as_samples
from swat_tf.distances.sliced import cost_by_direction, random_directions

MAX_MONOMIALS = 200_000  # Enough for degree 3 on 100 classes.


def max_sliced_wasserstein(
    a: tf.Tensor,
    b: tf.Tensor,
    labels: tf.Tensor | None = None,
    *,
    starts: int = 10,
    steps: int = 20,
    seed: tf.Tensor = (0, 0),
) -> tf.Tensor:
    """The largest squared Wasserstein distance along one unit direction (Deshpande et al., 2019).

    The direction is found by gradient ascent on the sphere, so the value is a lower bound on the maximum.
    The gradient holds that direction fixed, which is exact unless two projections tie along it.

    Args:
        a, b: Samples of the same shape (count, features).
        labels: Integers of shape (count,). If given, values are matched within each class.
        starts: Random directions that climb side by side.
        steps: Steps of ascent. The default finds a peak to about 0.005 radians.
        seed: A stateless int32[2] seed for the starts.
    """
    a, b, labels = as_samples(a, b, labels)
    directions = tf.cast(random_directions(starts, tf.shape(a)[1], seed), a.dtype)
    best = _climb(tf.stop_gradient(a), tf.stop_gradient(b), directions, labels, steps)
    return cost_by_direction(a, b, tf.stop_gradient(best), labels)[0]


def generalized_sliced_wasserstein(
    a: tf.Tensor,
    b: tf.Tensor,
    labels: tf.Tensor | None = None,
    *,
    degree: int = 3,
    starts: int = 10,
    steps: int = 20,
    seed: tf.Tensor = (0, 0),
) -> tf.Tensor:
    """The max-sliced distance along a homogeneous polynomial instead of a line (Kolouri et al., 2019).

    A row x projects to θ · (x's monomials of an odd `degree`), and the unit vector θ is optimised.
    The value grows as the samples' scale to the power 2 × degree, so it needs a small weight in a loss.
    The other arguments are those of `max_sliced_wasserstein`.
    """
    check_degree(degree)
    a, b, labels = as_samples(a, b, labels)
    features = a.shape[1]
    if math.comb(features + degree - 1, degree) > MAX_MONOMIALS:
        raise ValueError(
            f"{features} features have over {MAX_MONOMIALS:,} monomials of degree {degree}. "
            "Use a lower degree, or the max-sliced distance."
        )
    factors = np.array(list(itertools.combinations_with_replacement(range(features), degree))).T
    a, b = (functools.reduce(tf.multiply, [tf.gather(x, f, axis=1) for f in factors]) for x in (a, b))
    return max_sliced_wasserstein(a, b, labels, starts=starts, steps=steps, seed=seed)


def check_degree(degree: int) -> None:
    if degree < 1 or degree % 2 != 1:
        raise ValueError(f"`degree` must be odd and positive, or x and −x look alike. Received: {degree}.")


def _climb(
    a: tf.Tensor, b: tf.Tensor, directions: tf.Tensor, labels: tf.Tensor | None, steps: int
) -> tf.Tensor:
    """The best direction met on the way up, of shape (1, features)."""
    # The answer doesn't depend on the scale, and squares of polynomial gradients would overflow.
    scale = tf.reduce_max(tf.maximum(tf.abs(a), tf.abs(b)))
    a, b = tf.math.divide_no_nan(a, scale), tf.math.divide_no_nan(b, scale)
    # Tangents of the angles by which a direction turns. More steps end on a finer turn.
    turns = tf.constant(np.geomspace(0.6, 2 / (steps + 2) ** 2, steps + 1), a.dtype)

    def ascend(step: tf.Tensor, current: tf.Tensor, best: tf.Tensor, best_cost: tf.Tensor) -> tuple:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(current)
            cost = cost_by_direction(a, b, current, labels)
        gradient = tape.gradient(cost, current)
        tangent = gradient - current * tf.reduce_sum(gradient * current, axis=1, keepdims=True)
        moved = current + tf.gather(turns, step) * tf.math.l2_normalize(tangent, axis=1, epsilon=1e-30)
        best = tf.where((cost > best_cost)[:, None], current, best)
        following = (tf.math.l2_normalize(moved, axis=1), best, tf.maximum(cost, best_cost))
        shapes = (current.shape, current.shape, best_cost.shape)
        return step + 1, *tf.nest.map_structure(tf.ensure_shape, following, shapes)

    _, _, best, best_cost = tf.while_loop(
        lambda step, *_: step <= steps,
        ascend,
        (tf.constant(0), directions, directions, tf.zeros_like(directions[:, 0])),
        maximum_iterations=steps + 1,
    )
    return tf.gather(best, tf.argmax(best_cost))[None]
