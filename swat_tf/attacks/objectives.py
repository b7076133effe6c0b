"""What attacks maximise. Each takes logits and class indices, and gives one value per example."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

Objective = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def logit_of(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(logits * tf.one_hot(classes, logits.shape[-1]), axis=1)


def rival_logits(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The logits with each true class's pushed below all others."""
    return tf.where(tf.one_hot(labels, logits.shape[-1], True, False), logits.dtype.min, logits)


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
