"""Sequences of several lengths. Attacks see them padded, and the model sees each at its own length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf


def as_list(x: Any) -> list[np.ndarray] | None:
    """None unless `x` holds examples whose lengths differ."""
    if isinstance(x, tf.RaggedTensor):
        x = list(x.numpy())
    x = x.to_numpy() if isinstance(x, pd.Series) else x
    is_list = isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object)
    if not is_list or not len(x) or np.ndim(x[0]) != 2 or len(set(map(len, x))) < 2:
        return None
    sequences = [np.asarray(each, "float32") for each in x]
    if len({each.shape[1:] for each in sequences}) > 1 or not all(map(len, sequences)):
        raise ValueError("Sequences must each have at least one step, and the same features in every step.")
    return sequences


def unused_value(sequences: Sequence[np.ndarray]) -> float:
    """One within the data's range, and so within any bounds, that fills none of its steps."""
    steps, rng = np.concatenate(sequences), np.random.default_rng(0)
    values = rng.uniform(steps.min(), steps.max(), 100).astype("float32")
    return float(next((each for each in values if not np.all(steps == each, axis=1).any()), values[0]))


def padded(sequences: Sequence[np.ndarray], filler: float) -> np.ndarray:
    x = np.full((len(sequences), max(map(len, sequences)), sequences[0].shape[1]), filler, "float32")
    for row, sequence in zip(x, sequences, strict=True):
        row[: len(sequence)] = sequence
    return x


def at_own_lengths(model: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, filler: float) -> tf.Tensor:
    """The model's rows for padded sequences, from one call for each length."""
    is_real = tf.cast(tf.reduce_any(x != filler, axis=2), tf.int32)
    lengths = tf.reduce_max(tf.maximum(is_real * tf.range(1, x.shape[1] + 1), 1), axis=1)

    def of_length(length: tf.Tensor) -> tf.Tensor:
        rows = tf.where(lengths == length)
        answers = model(tf.gather_nd(x, rows)[:, :length])
        return tf.scatter_nd(rows, answers, tf.cast([tf.shape(x)[0], answers.shape[1]], tf.int64))

    # A batch with no rows still needs an answer of the right width.
    found = tf.unique(
        tf.concat([lengths, tf.fill([tf.cast(tf.size(lengths) == 0, tf.int32)], x.shape[1])], 0)
    )
    return tf.reduce_sum(tf.map_fn(of_length, found.y, fn_output_signature=tf.float32), axis=0)
