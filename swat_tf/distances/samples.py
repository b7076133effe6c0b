"""The checks and conversions that every distance applies to its arguments."""

import tensorflow as tf


def as_samples(
    a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None, *, same_count: bool = True
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Return both samples in one type (float64 if `a` is, else float32), and the labels as int64 (count,)."""
    a, b = tf.convert_to_tensor(a), tf.convert_to_tensor(b)
    for sample in (a, b):
        if not sample.shape.is_compatible_with([None, None]):
            raise ValueError(f"A sample must have shape (count, features). Received: {sample.shape}.")
    axes = slice(0 if same_count or labels is not None else 1, None)
    if not a.shape[axes].is_compatible_with(b.shape[axes]):
        raise ValueError(f"The two samples' shapes must match. Received: {a.shape} and {b.shape}.")
    if labels is not None:
        labels = tf.reshape(tf.cast(labels, tf.int64), [-1])
        if not labels.shape.is_compatible_with(a.shape[:1]):
            raise ValueError(
                f"Expected one integer label for each of {a.shape[0]} rows, not {labels.shape[0]} values. "
                "For one-hot labels, take their argmax."
            )
    dtype = tf.float64 if a.dtype == tf.float64 else tf.float32
    return tf.cast(a, dtype), tf.cast(b, dtype), labels


def same_class(labels: tf.Tensor) -> tf.Tensor:
    """A boolean (count, count) matrix: whether two rows share a label."""
    return tf.equal(labels[:, None], labels[None, :])
