"""The sliced Wasserstein distance."""

import tensorflow as tf

from swat_tf.distances.samples import as_samples


def random_directions(count: int, features: int, seed: tf.Tensor) -> tf.Tensor:
    """Draw (count, features) directions, uniform on the unit sphere, from a stateless int32[2] seed."""
    return tf.math.l2_normalize(tf.random.stateless_normal([count, features], seed, alg="philox"), axis=1)


def squared_sliced_wasserstein(
    a: tf.Tensor, b: tf.Tensor, directions: tf.Tensor, labels: tf.Tensor | None = None
) -> tf.Tensor:
    """The mean, over directions w and ranks i, of (sorted(a w)_i − sorted(b w)_i)².

    This is the alignment term of SWAT (Lee et al., 2024), and the square of POT's sliced distance.

    Args:
        a, b: Samples of the same shape (count, features).
        directions: Unit vectors, of shape (any number, features).
        labels: Integers of shape (count,). If given, values are sorted and matched within each class.
    """
    a, b, labels = as_samples(a, b, labels)
    directions = tf.cast(tf.convert_to_tensor(directions), a.dtype)
    if not directions.shape.is_compatible_with([None, *a.shape.with_rank(2)[1:]]):
        raise ValueError(f"`directions` must have shape (count, {a.shape[1]}). Received: {directions.shape}.")
    return tf.reduce_mean(cost_by_direction(a, b, directions, labels))


def cost_by_direction(
    a: tf.Tensor, b: tf.Tensor, directions: tf.Tensor, labels: tf.Tensor | None
) -> tf.Tensor:
    """The squared Wasserstein distance along each direction."""
    projections = tf.concat([tf.matmul(directions, sample, transpose_b=True) for sample in (a, b)], axis=0)
    sorted_a, sorted_b = tf.split(_sort_rows(projections, labels), 2)
    return tf.reduce_mean(tf.square(sorted_a - sorted_b), axis=1)


def _sort_rows(values: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
    """Sort each row by label, then by value, both descending."""
    count = tf.shape(values)[1]
    order = tf.math.top_k(tf.stop_gradient(values), count).indices
    if labels is not None:
        # Integer keys are exact and unique, so this second sort keeps the order within each class.
        size = tf.cast(count, tf.int64)
        keys = tf.gather(labels, order) * size - tf.range(size)
        order = tf.gather(order, tf.math.top_k(keys, count).indices, batch_dims=1)
    return tf.gather(values, order, batch_dims=1)
