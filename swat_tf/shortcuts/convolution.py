"""A convolution with its bias and ReLU, each direction by the fastest kernel for its shape."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.shortcuts import winograd
from swat_tf.tf_compat import onednn
from swat_tf.tf_compat.gradients import with_gradient

# oneDNN works on 16 channels at once, so with this few most of its work is on padding.
_FEW_CHANNELS = 4
_LARGE_WINDOW = 7

# From the gradient at the output to those at the input and, if it is asked for, the kernel.
type Backward = Callable[[tf.Tensor, bool], list[tf.Tensor]]


def is_plain(op: tf.Operation) -> bool:
    """Whether it has no groups."""
    x, kernel = op.inputs
    return kernel.shape.is_fully_defined() and x.shape[3] == kernel.shape[2]


def convolve(op: tf.Operation, kernel: tf.Tensor, bias: tf.Tensor | None, relu: bool) -> tf.Tensor:
    """Stands in for `op`, with other weights."""
    learns = any(map(tf.is_symbolic_tensor, (kernel, bias)))
    x, margins = _unpadded(op)
    if op.get_attr("strides") == op.get_attr("dilations") == [1, 1, 1, 1] and winograd.suits(
        x, kernel, margins
    ):
        y, backward = winograd.convolve(x, kernel)
        y = _finished(y, bias, relu)
    else:
        y, backward = _direct(op, x, margins, kernel, bias, relu)
    y.set_shape(op.outputs[0].shape)
    weights = [each for each in (kernel, bias) if learns and each is not None]

    def gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
        if relu:
            upstream = tf.raw_ops.ReluGrad(gradients=upstream, features=y)
        of_bias = [tf.raw_ops.BiasAddGrad(out_backprop=upstream) for _ in weights[1:]]
        return backward(upstream, learns) + of_bias

    return with_gradient(y, [x, *weights], gradients)


def _finished(y: tf.Tensor, bias: tf.Tensor | None, relu: bool) -> tf.Tensor:
    y = y if bias is None else tf.raw_ops.BiasAdd(value=y, bias=bias)
    return tf.raw_ops.Relu(features=y) if relu else y


def _unpadded(op: tf.Operation) -> tuple[tf.Tensor, np.ndarray | None]:
    """The input before any padding with zeros, and all its margins. None if they vary with its size."""
    x = op.inputs[0]
    if not x.shape[1:].is_fully_defined() and op.get_attr("padding") != b"EXPLICIT":
        return x, None
    margins = np.reshape(op.get_attr("explicit_paddings") or [0] * 8, (4, 2))
    if op.get_attr("padding") == b"SAME":
        margins = _same_margins(op, x)
    added = tf.get_static_value(x.op.inputs[1]) if x.op.type == "Pad" else None
    # Wider margins than the window would make outputs that see no input, which kernels refuse.
    if added is not None and not added[::3].any() and (_window(op) > (margins + added)[1:3].T).all():
        return x.op.inputs[0], margins + added
    return x, margins


def _window(op: tf.Operation) -> np.ndarray:
    return (np.array(op.inputs[1].shape[:2]) - 1) * op.get_attr("dilations")[1:3] + 1


def _same_margins(op: tf.Operation, x: tf.Tensor) -> np.ndarray:
    sizes, strides = np.array(x.shape[1:3]), op.get_attr("strides")[1:3]
    total = np.maximum((sizes - 1) // strides * strides + _window(op) - sizes, 0)
    return np.array([[0, 0], *zip(total // 2, total - total // 2, strict=True), [0, 0]])


def _direct(
    op: tf.Operation,
    x: tf.Tensor,
    margins: np.ndarray | None,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    relu: bool,
) -> tuple[tf.Tensor, Backward]:
    steps = {name: op.get_attr(name) for name in ("strides", "dilations")}
    # TensorFlow's own backward kernel is faster for few channels, but knows no dilation.
    few = kernel.shape[2] <= _FEW_CHANNELS and max(steps["dilations"]) == 1
    named = settings = {**steps, "padding": op.get_attr("padding")}
    # oneDNN's backward kernels know only SAME and VALID, so other margins are added and cut off by hand.
    by_hand = np.zeros((4, 2), "int32")
    if margins is not None:
        settings = {**steps, "padding": "EXPLICIT", "explicit_paddings": margins.ravel().tolist()}
        is_same = x.shape[1:].is_fully_defined() and (margins == _same_margins(op, x)).all()
        named = {**steps, "padding": "SAME" if is_same else "VALID"}
        by_hand = by_hand if is_same else margins.astype("int32")
    if few and min(kernel.shape[:2]) >= _LARGE_WINDOW:
        y = _finished(tf.raw_ops.Conv2D(input=x, filter=kernel, **settings), bias, relu)
    else:
        y = _in_pairs(functools.partial(_forward, kernel, bias, relu, settings), x)

    def of_input(upstream: tf.Tensor) -> tf.Tensor:
        shape = tf.raw_ops.Shape(input=x)
        if few:  # With explicit margins, not even the switch for the whole process gives this to oneDNN.
            return tf.raw_ops.Conv2DBackpropInput(
                input_sizes=shape, filter=kernel, out_backprop=upstream, **settings
            )
        if not by_hand.any():
            return onednn.run("Conv2DBackpropInput", [shape, kernel, upstream], **named)[0]
        (padded,) = onednn.run("Conv2DBackpropInput", [shape + by_hand.sum(1), kernel, upstream], **named)
        return tf.slice(padded, by_hand[:, 0], shape)

    def of_kernel(upstream: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, by_hand) if by_hand.any() else x
        return onednn.run("Conv2DBackpropFilter", [padded, list(kernel.shape), upstream], **named)[0]

    return y, lambda upstream, learns: [of_input(upstream), *([of_kernel(upstream)] if learns else [])]


def _forward(
    kernel: tf.Tensor, bias: tf.Tensor | None, relu: bool, settings: dict[str, Any], x: tf.Tensor
) -> tf.Tensor:
    if bias is None:
        return _finished(onednn.run("Conv2D", [x, kernel], **settings)[0], None, relu)
    fused = {"fused_ops": ["BiasAdd", "Relu"][: 1 + relu], "num_args": 1}
    return onednn.run("FusedConv2D", [x, kernel, [bias], []], **settings, **fused)[0]


def _in_pairs(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Doubles a batch of one, for which TensorFlow picks a reference kernel that is 100 times slower.

    Larger batches aren't copied.
    """
    if (x.shape[0] or 0) > 1:
        return function(x)
    shape = tf.raw_ops.Shape(input=x)
    is_single = tf.raw_ops.Equal(x=shape, y=[1, -1, -1, -1])
    y = function(
        tf.raw_ops.Tile(input=x, multiples=tf.raw_ops.Select(condition=is_single, x=[2] * 4, y=[1] * 4))
    )
    size = tf.raw_ops.Select(condition=is_single, x=[1] * 4, y=[-1] * 4)
    return tf.raw_ops.Slice(input=y, begin=[0] * 4, size=size)
