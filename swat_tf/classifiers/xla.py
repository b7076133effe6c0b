"""A model's logits under XLA, for the attacks. Verdicts always come from the model as it is."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import graphs
from swat_tf.classifiers.base import Classifier


def logits(classifier: Classifier, ramps: bool) -> Any | None:
    """A compiled function, unless XLA lacks an operation, or changes the samples' answers or gradients."""
    x = tf.constant(classifier.samples)

    def plain(x: tf.Tensor) -> tf.Tensor:
        return classifier.logits(x, ramps)

    spec = tf.TensorSpec([None, *x.shape[1:]])
    compiled = tf.function(plain, input_signature=[spec], jit_compile=True, autograph=False)

    def trial(function: Any, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            answers = function(x)
            lead = answers[:, 0] - answers[:, 1]
        return answers, tape.gradient(
            lead, x, unconnected_gradients="zero"
        ) if classifier.has_gradients else x

    try:
        found = [graphs.traced(functools.partial(trial, each), spec)(x) for each in (plain, compiled)]
    except tf.errors.OpError, LookupError:
        return None
    # A unit on the edge of a ReLU may fall either way, so the gradients only have to be near.
    for own, other, tolerance in zip(*found, (10 * classifier.precision, 0.1), strict=True):
        if not np.array_equal(np.isfinite(own), np.isfinite(other)):
            return None
        if not np.linalg.norm(np.nan_to_num(own - other)) <= tolerance * np.linalg.norm(np.nan_to_num(own)):
            return None
    return compiled
