"""Seeds for TensorFlow's stateless random operations."""

import functools
import random
from typing import Any

import tensorflow as tf

_PHILOX = tf.random.Algorithm.PHILOX.value
_SCRAMBLING_KEY = 0x02461E293EC8F720


def resolve(seed: int | None) -> int:
    """The user's seed, or one from Python's generator, which `keras.utils.set_random_seed` seeds."""
    return random.randrange(2**31) if seed is None else int(seed) % 2**31


def fold(seed: Any, *values: Any) -> tf.Tensor:
    """An independent int32[2] seed for each tuple of integers. `seed` is an integer or such a seed."""
    seed = tf.constant([seed, 0], tf.int32) if isinstance(seed, int) else seed
    for value in values:
        seed = tf.stack([_first_draw(seed), tf.cast(value, tf.int32)])
    return seed


def _first_draw(seed: Any) -> tf.Tensor:
    """What `tf.random.fold_in` draws with Philox, in under half of its operations: a step traces many."""
    bits = functools.partial(tf.raw_ops.StatelessRandomUniformFullIntV2, alg=_PHILOX)
    mixed = bits(shape=[2], key=[_SCRAMBLING_KEY], counter=tf.cast(seed, tf.uint64), dtype=tf.uint64)
    key, high = mixed[:1], mixed[1:]  # A GPU has no kernel to split these.
    return bits(shape=[], key=key, counter=tf.concat([[0], high], 0), dtype=tf.int32)
