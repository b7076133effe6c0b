import numpy as np
import pytest
import tensorflow as tf

from swat_tf.core.input_gradient import input_gradient

rng = np.random.default_rng(0)


def both_gradients(model, shape):
    """Ours and TensorFlow's own, and whether ours took the short cut, which adds a forward convolution."""

    def gradient(x, of):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            value = tf.sin(model(x))
        return of(tape, value, x)

    x = tf.constant(rng.normal(size=(3, *shape)), tf.float32)
    ours = tf.function(lambda x: gradient(x, input_gradient), autograph=False)
    ours = ours.get_concrete_function(tf.TensorSpec([None, *shape]))
    convolutions = sum(op.type == "Conv2D" for op in ours.graph.get_operations())
    return ours(x), gradient(x, tf.GradientTape.gradient), convolutions == 2


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((8, 8, 1), (4, 4)),
        ((9, 8, 3), (3, 3)),
        ((7, 10, 2), (5, 2)),
        ((6, 5, 4), (1, 1)),
        ((8, 7, 3), (7, 7)),
    ],
)
def test_the_short_cut_equals_tensorflows_gradient(shape, window, padding):
    kernel = tf.constant(rng.normal(size=(*window, shape[2], 5)) / 4, tf.float32)
    ours, expected, short = both_gradients(lambda x: tf.nn.conv2d(2 * x - 1, kernel, 2, padding), shape)
    assert short
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_path_around_the_convolution_counts_too():
    kernel = tf.constant(rng.normal(size=(2, 2, 1, 1)), tf.float32)
    ours, expected, short = both_gradients(
        lambda x: tf.nn.conv2d(x, kernel, 2, "SAME") + x[:, ::2, ::2], (4, 4, 1)
    )
    assert not short
    np.testing.assert_allclose(ours, expected, atol=1e-5)
