"""Distances that need no matching: between means, covariances, or rows that are already paired."""

import tensorflow as tf

from swat_tf.distances.samples import as_samples, same_class


def paired_squared_distance(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The mean of (a − b)² over rows and features: logit pairing (Kannan et al., 2018)."""
    a, b, _ = as_samples(a, b)
    return tf.reduce_mean(tf.square(a - b))


def mmd(a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
    """The mean over features of |mean(a) − mean(b)|: the linear MMD of ATDA (Song et al., 2019).

    With labels, the average of that over the classes, weighted by their sizes.
    """
    a, b, labels = as_samples(a, b, labels, same_count=False)
    return tf.reduce_mean(tf.abs(_means(a, labels) - _means(b, labels)))


def coral(a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
    """The mean entry of |G(a) − G(b)|, where G(x) = Σ_i (x_i − mean)(x_i − mean)ᵀ, as in ATDA.

    As in its authors' code (Song et al., 2019), G is not divided by the count, so the value grows with the
    batch. With labels, the sum of that over the classes, which takes count × features² of memory.
    """
    a, b, labels = as_samples(a, b, labels, same_count=False)
    a, b = a - _means(a, labels), b - _means(b, labels)
    if labels is None:
        return tf.reduce_mean(tf.abs(tf.matmul(a, a, transpose_a=True) - tf.matmul(b, b, transpose_a=True)))
    products = a[:, :, None] * a[:, None, :] - b[:, :, None] * b[:, None, :]
    # Each row holds its class's difference over the class's size, so the sum counts every class once.
    shares = _means(tf.reshape(products, [tf.shape(a)[0], -1]), labels)
    return tf.reduce_sum(tf.reduce_mean(tf.abs(shares), axis=1))


def _means(x: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
    """The mean row, or with labels, each row's class mean."""
    if labels is None:
        return tf.reduce_mean(x, axis=0, keepdims=True)
    members = tf.cast(same_class(labels), x.dtype)
    return tf.matmul(members, x) / tf.reduce_sum(members, axis=1, keepdims=True)
