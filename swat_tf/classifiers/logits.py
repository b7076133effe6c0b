"""Recovers logits from whatever a classifier returns.

Attacks on a saturated softmax get zero gradients, which makes a model look robust.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")
_SMALLEST_PROBABILITY = 1e-30


def single_output(output: Any) -> tf.Tensor:
    """The one tensor in a model's output, which may come in a list or dictionary."""
    tensors = tf.nest.flatten(output)
    if len(tensors) != 1:
        names = sorted(output) if isinstance(output, dict) else list(range(len(tensors)))
        raise ValueError(
            f"The model has several outputs: {names}. To attack it, pick the class scores with `output=`; "
            "to train it, make a model that returns only those."
        )
    return tensors[0]


def before_activation(output: tf.Tensor) -> tf.Tensor | None:
    """The tensor that a final softmax or sigmoid was applied to, if there is one."""
    if not tf.is_symbolic_tensor(output):
        return getattr(output, "_keras_logits", None)
    tensor = output
    while tensor.op.type in _KEEP_VALUES:
        tensor = tensor.op.inputs[0]
    return tensor.op.inputs[0] if tensor.op.type in ("Softmax", "Sigmoid") else None


def to_logits(output: tf.Tensor, probabilities: bool) -> tf.Tensor:
    """Float32 logits of shape (examples, classes). One output unit becomes two classes."""
    exact = before_activation(output)
    scores = tf.cast(output if exact is None else exact, tf.float32)
    if output.shape.rank != 2 or scores.shape.rank != 2:
        units = tf.TensorShape(output.shape[1:]).num_elements()
        scores = tf.reshape(scores, [tf.shape(output)[0], units or -1])
    single_unit = scores.shape[-1] == 1
    if exact is None and probabilities:
        scores = tf.concat([1.0 - scores, scores], axis=1) if single_unit else scores
        # `where` keeps a NaN, which `maximum` may turn into a number.
        return tf.math.log(tf.where(scores < _SMALLEST_PROBABILITY, _SMALLEST_PROBABILITY, scores))
    return tf.concat([tf.zeros_like(scores), scores], axis=1) if single_unit else scores


def probe_outputs(
    forward: Callable[[tf.Tensor], tf.Tensor], example_shape: tuple[int, ...]
) -> tuple[int, bool]:
    """The number of classes, and whether `forward` returns probabilities."""
    # Far-out inputs drive a lone logit out of [0, 1], where a probability stays.
    scales = np.array([1, 1, 1, 1, 1e2, -1e2, 1e6, -1e6]).reshape(-1, *[1] * len(example_shape))
    probes = np.random.default_rng(0).uniform(0, 1, (len(scales), *example_shape)) * scales
    output = np.asarray(tf.cast(forward(tf.constant(probes, tf.float32)), tf.float32))
    if output.shape[:1] != (len(probes),) or sum(size > 1 for size in output.shape[1:]) > 1:
        raise ValueError(
            f"A classifier gives one row of class scores per example. For {len(probes)} examples, this model "
            f"gave shape {output.shape}."
        )
    scores = output.reshape(len(probes), -1)
    units = scores.shape[1]
    scores = scores[np.isfinite(scores).all(axis=1)]
    in_range = len(scores) > 0 and scores.min() >= 0 and scores.max() <= 1 + 1e-2
    return max(units, 2), bool(in_range and (units == 1 or np.allclose(scores.sum(axis=1), 1, atol=2e-2)))
