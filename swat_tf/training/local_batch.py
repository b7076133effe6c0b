"""One replica's examples and labels, as the training and validation steps take them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from swat_tf.data.examples import only_output
from swat_tf.training.network import Forward
from swat_tf.training.replicas import Later, Replicas

# Fewer would give BatchNorm, and a distance between samples, too little to go on.
SMALLEST_SAMPLE = 32


class LocalBatch:
    """Never empty: see `Replicas.columns`. `y` is as given, `rows` is it as a matrix, `labels` as indices.

    Args:
        loss, compute_loss: The model's. With no loss compiled, it is cross-entropy.
    """

    def __init__(
        self, data: Any, class_names: Sequence[str] | None, loss: Any, compute_loss: Callable[..., tf.Tensor]
    ) -> None:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        y = only_output(y)
        self._loss, self._compute_loss = loss, compute_loss
        if y.dtype == tf.string:
            matches = tf.reshape(y, [-1, 1]) == tf.constant(class_names)
            y = tf.where(tf.reduce_any(matches, axis=1), tf.argmax(matches, 1), -1)
        # A GPU has few kernels for small integers.
        y = y if y.dtype.is_floating else tf.cast(y, tf.int64)
        weights = [] if weight is None else [tf.reshape(tf.cast(weight, tf.float32), [-1])]
        self._take(Replicas([tf.cast(x, tf.float32), y, *weights]))

    def _take(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.x, self.y, self.weight = (*replicas.columns, None)[:3]
        # Read from the values: a graph that has met two forms of label no longer knows their shape.
        self.rows = tf.cast(tf.reshape(self.y, [tf.shape(self.y)[0], -1]), tf.float32)
        self._one_hot = tf.shape(self.rows)[1] > 1
        # Rounding reads a soft label, and −1 for class 0, as well as a class's number.
        numbers = tf.cast(tf.round(tf.nn.relu(self.rows[:, 0])), tf.int32)
        self.labels = tf.where(self._one_hot, tf.argmax(self.rows, 1, tf.int32), numbers)

    def leading(self, share: float) -> LocalBatch:
        """The first part of the global batch. Its examples get the dropout masks that they have in all."""
        if share == 1:
            return self
        wanted = tf.cast(tf.math.ceil(share * tf.cast(self.replicas.total, tf.float32)), tf.int32)
        part = copy.copy(self)
        part._take(self.replicas.leading(tf.maximum(wanted, SMALLEST_SAMPLE)))
        return part

    def of_all_replicas(self) -> Later[tuple[tf.Tensor, tf.Tensor | None]]:
        """The labels and the weights of the global batch."""
        labels = self.replicas.gather(self.labels)
        weights = None if self.weight is None else self.replicas.gather(self.weight)
        return lambda: (labels(), weights() if weights else None)

    def loss(self, forward: Forward) -> Later[tf.Tensor]:
        """The compiled loss over the global batch, without regularisers."""
        replicas = self.replicas
        if self._loss is None:
            targets = tf.where(self._one_hot, self.rows, tf.one_hot(self.labels, forward.logits.shape[1]))
            losses = tf.nn.softmax_cross_entropy_with_logits(targets, forward.logits)
            return self.mean(tf.reduce_mean(losses if self.weight is None else losses * self.weight))
        loss = tf.cast(self._compute_loss(self.x, self.y, forward.output, self.weight), tf.float32)
        # Keras takes each replica's own mean and divides by their number, which is wrong for unequal shards.
        reduction = getattr(self._loss, "reduction", "mean")
        if reduction in ("sum", "none", None):
            return replicas.sum(tf.reduce_sum(loss) * tf.cast(replicas.size > 0, tf.float32))
        if reduction == "mean_with_sample_weight" and self.weight is not None and replicas.count > 1:
            mass = tf.reduce_sum(replicas.real(self.weight))
            weighted, masses = replicas.sum(loss * replicas.count * mass), replicas.sum(mass)
            return lambda: tf.math.divide_no_nan(weighted(), masses())
        return self.mean(loss * replicas.count)

    def mean(self, local_mean: tf.Tensor) -> Later[tf.Tensor]:
        """The mean over the global batch, from each replica's own."""
        replicas = self.replicas
        return replicas.sum(local_mean if replicas.count == 1 else local_mean * replicas.share())
