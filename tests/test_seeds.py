import numpy as np
import pytest
import tensorflow as tf

from swat_tf.core import seeds


@pytest.mark.parametrize("jit_compile", [False, True])
def test_folding_gives_the_seeds_of_tensorflows_philox(jit_compile):
    """Stored runs resume exactly only while this holds."""
    fold = tf.function(lambda row: seeds.fold(row[:2], row[2], row[3]), jit_compile=jit_compile)
    for row in np.random.default_rng(0).integers(-(2**31), 2**31, (20, 4), dtype="int32"):
        expected = tf.random.fold_in(tf.random.fold_in(row[:2], row[2], "philox"), row[3], "philox")
        np.testing.assert_array_equal(fold(row), expected)
        np.testing.assert_array_equal(seeds.fold(tf.constant(row[:2]), *row[2:].tolist()), expected)
