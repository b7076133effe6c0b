"""Image augmentation for the input pipeline.

It sits there, not in the model, so that the attack perturbs the very image that the network is trained on.
"""

import tensorflow as tf

from swat_tf import seeds


def crop_and_flip(images: tf.Tensor, seed: tf.Tensor, padding: int = 4) -> tf.Tensor:
    """Shift each image by up to `padding` pixels each way, filling with zeros, and mirror half of them."""
    count, (height, width) = tf.shape(images)[0], images.shape[1:3]
    top, left = tf.unstack(tf.random.stateless_uniform([2, count, 1], seed, 0, 2 * padding + 1, tf.int32))
    mirrored = tf.random.stateless_uniform([count, 1], seeds.fold(seed, 1)) < 0.5
    columns = tf.where(mirrored, tf.range(width)[::-1], tf.range(width))
    padded = tf.pad(images, [[0, 0], [padding] * 2, [padding] * 2] + [[0, 0]] * (images.shape.rank - 3))
    rows = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    return tf.ensure_shape(tf.gather(rows, left + columns, axis=2, batch_dims=1), images.shape)
