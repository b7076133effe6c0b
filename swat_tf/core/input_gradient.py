"""Gradients with respect to the input, with a short cut through a network's first convolution."""

import numpy as np
import tensorflow as tf

# oneDNN works on 16 channels at once, so with this few most of its backward pass is padding.
_FEW_CHANNELS = 4


def input_gradient(tape: tf.GradientTape, value: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The gradient of `value`'s sum at `x`, or zero if there is none."""
    zero = tf.UnconnectedGradients.ZERO
    convolution = None if tf.executing_eagerly() else _first_convolution(x)
    if convolution is None:
        return tape.gradient(value, x, unconnected_gradients=zero)
    upstream = tape.gradient(value, convolution.outputs[0], unconnected_gradients=zero)
    # Not the tape again: a persistent one fails on a SavedModel that holds a loop.
    weights = _backward(convolution, upstream)
    return tf.gradients(convolution.inputs[0], x, weights, unconnected_gradients=zero)[0]


def _first_convolution(x: tf.Tensor) -> tf.Operation | None:
    """A strided convolution of few channels on a CPU, if everything that depends on `x` passes through it."""
    while len(_users(x)) == 1:  # AutoGraph can't parse `:=` in a loop's condition.
        (op,) = _users(x)
        if op.type == "Conv2D":
            return op if op.inputs[0] is x and _gains(op) else None
        if len(op.outputs) != 1:
            return None
        x = op.outputs[0]
    return None


def _users(x: tf.Tensor) -> list[tf.Operation]:
    return [op for op in x.consumers() if op.type not in ("Shape", "StopGradient")]


def _gains(op: tf.Operation) -> bool:
    image, kernel = op.inputs
    return (
        image.dtype == tf.float32
        and image.shape[1:].is_fully_defined()
        and kernel.shape.is_fully_defined()
        and image.shape[3] == kernel.shape[2] <= _FEW_CHANNELS
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("strides") == [1, 2, 2, 1]
        and op.get_attr("dilations") == [1, 1, 1, 1]
        and op.get_attr("padding") in (b"SAME", b"VALID")
        and not tf.config.get_visible_devices("GPU")
    )


def _backward(op: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    """The transposed convolution, as one of stride 1 whose channels are the pixels of a 2×2 block."""
    image, kernel = op.inputs
    sizes, outputs, window = (
        np.array(s, int) for s in (image.shape[1:3], upstream.shape[1:3], kernel.shape[:2])
    )
    channels, filters = kernel.shape[2:]
    same = op.get_attr("padding") == b"SAME"
    margin = np.maximum(2 * (outputs - 1) + window - sizes, 0) // 2 * same
    taps = -(-window // 2)
    blocks = -(-(margin + sizes) // 2)

    kernel = tf.pad(kernel, [*([0, odd] for odd in window % 2), [0, 0], [0, 0]])
    kernel = tf.reverse(tf.reshape(kernel, [taps[0], 2, taps[1], 2, channels, filters]), [0, 2])
    kernel = tf.reshape(tf.transpose(kernel, [0, 2, 5, 1, 3, 4]), [*taps, filters, 4 * channels])
    padding = [[0, 0], *np.stack([taps - 1, blocks - outputs], axis=1).tolist(), [0, 0]]
    by_block = tf.reshape(tf.nn.conv2d(upstream, kernel, 1, padding), [-1, *blocks, 2, 2 * channels])
    padded = tf.reshape(tf.transpose(by_block, [0, 1, 3, 2, 4]), [-1, *(2 * blocks), channels])
    return tf.slice(padded, [0, *margin, 0], [-1, *sizes, channels])
