"""What attacks maximise. Each takes logits and class indices, and gives one value per example."""

from collections.abc import Callable

import tensorflow as tf

type Objective = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def logit_of(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(logits * tf.one_hot(classes, logits.shape[-1]), axis=1)


def rival_logits(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The logits with each true class's pushed below all others."""
    return tf.where(tf.one_hot(labels, logits.shape[-1], True, False), tf.as_dtype(logits.dtype).min, logits)


def error_log_odds(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The log-odds against the true class. Cross-entropy is the softplus of this.

    So both have the same gradient direction, but this one doesn't round to zero on a confident model.
    """
    return tf.reduce_logsumexp(rival_logits(logits, labels), axis=1) - logit_of(logits, labels)


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """How far the best wrong class is ahead of the true one."""
    return tf.reduce_max(rival_logits(logits, labels), axis=1) - logit_of(logits, labels)


def is_correct(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Whether the true class is strictly ahead. A tie or a NaN is not a correct answer."""
    return margin(logits, labels) < 0


def toward(targets: tf.Tensor) -> Objective:
    """How far each example's target class is ahead of the true one."""
    return lambda logits, labels: logit_of(logits, targets) - logit_of(logits, labels)


def ratio_toward(targets: tf.Tensor) -> Objective:
    """The targeted difference of logits ratio (Croce and Hein 2020). It needs four classes."""

    def ratio(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        top = tf.gather(logits, tf.math.top_k(tf.stop_gradient(logits), 4).indices, batch_dims=1)
        spread = tf.reduce_sum(top * [1.0, 0.0, -0.5, -0.5], axis=1)
        return tf.math.divide_no_nan(toward(targets)(logits, labels), spread)

    return ratio


def is_clear_mistake(logits: tf.Tensor, labels: tf.Tensor, lead: float = 1e-5) -> tf.Tensor:
    """Whether a wrong class leads by more than rounding, so that asking again gives the same answer."""
    return margin(logits, labels) > lead * tf.reduce_max(tf.abs(logits), axis=1)
