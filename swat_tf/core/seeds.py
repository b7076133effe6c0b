"""Seeds for TensorFlow's stateless random operations."""

import random
from typing import Any

import tensorflow as tf


def resolve(seed: int | None) -> int:
    """The user's seed, or one from Python's generator, which `keras.utils.set_random_seed` seeds."""
    return random.randrange(2**31) if seed is None else int(seed) % 2**31


def fold(seed: Any, *values: Any) -> tf.Tensor:
    """An independent int32[2] seed for each tuple of integers. `seed` is an integer or such a seed."""
    seed = tf.constant([seed, 0], tf.int32) if isinstance(seed, int) else seed
    for value in values:
        seed = tf.random.experimental.stateless_fold_in(seed, tf.cast(value, tf.int32), alg="philox")
    return seed
