"""Substitutes for the operations that Keras leaves to XLA, because a CPU has no sound kernel for them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

type Substitute = tuple[Callable[..., tf.Tensor], list[tf.TensorSpec]]

# The place of the convolution's input (0) or kernel (1) whose gradient each gives.
_CONVOLUTIONS = {
    "Conv2D": None,
    "Conv2DBackpropInput": 0,
    "Conv2DBackpropFilter": 1,
    "Conv3D": None,
    "Conv3DBackpropInputV2": 0,
    "Conv3DBackpropFilterV2": 1,
}


def substitute(node: Any, shapes: Mapping[str, tf.TensorShape]) -> Substitute | None:
    """A function to call in place of a `NodeDef`, and what it takes. None if the node can stay."""
    if node.op != "Mean" and node.op not in _CONVOLUTIONS:
        return None
    dtype = tf.as_dtype(node.attr["T"].type)
    specs = [tf.TensorSpec(shapes.get(name), dtype) for name in node.input if not name.startswith("^")]
    if node.op in _CONVOLUTIONS:
        return _for_convolution(node, specs, shapes.get(f"{node.name}:output:0", tf.TensorShape(None)))
    if dtype != tf.float16:
        return None

    def mean(x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
        # The CPU kernel sums in float16, which overflows.
        return tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), axes, _value(node, "keep_dims")), dtype)

    return mean, [specs[0], tf.TensorSpec(specs[1].shape, _value(node, "Tidx"))]


def _for_convolution(node: Any, specs: list[tf.TensorSpec], result: tf.TensorShape) -> Substitute | None:
    """A CPU has no kernels for channels first, nor for the gradients of a convolution with groups."""
    place = _CONVOLUTIONS[node.op]
    shapes = [result if index == place else specs[index].shape for index in (0, 1)]
    channels_first = _value(node, "data_format").startswith("NC")
    if not all(shape.rank for shape in shapes):
        return None
    channels, per_group = shapes[0][1 if channels_first else -1], shapes[1][-2]
    if not (channels and per_group) or (channels == per_group and not channels_first):
        return None
    convolve = functools.partial(_convolve, node, channels // per_group, channels_first)
    if place is None:
        return convolve, specs

    def gradient(*given: tf.Tensor) -> tf.Tensor:
        # A convolution is linear in each operand, so its gradient is the same at zero as anywhere.
        *operands, upstream = given
        operands[place] = tf.ensure_shape(tf.zeros(operands[place], upstream.dtype), result)
        return tf.gradients(convolve(*operands), operands[place], upstream)[0]

    specs[place] = tf.TensorSpec([result.rank], tf.int32)
    return gradient, specs


def _convolve(node: Any, groups: int, channels_first: bool, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    rank = x.shape.rank
    order = [0, *range(2, rank), 1] if channels_first else list(range(rank))
    settings = {"padding": _value(node, "padding")}
    for name in ("strides", "dilations", "explicit_paddings"):
        if values := _value(node, name):
            settings[name] = np.reshape(values, (rank, -1))[order].ravel().tolist()
    x = tf.transpose(x, order)
    is_even = len(set(settings["strides"][1:-1])) == 1 and max(settings.get("dilations", [1])) == 1
    if rank == 4 and groups == x.shape[-1] and is_even:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], groups, -1])
        y = tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, **settings)
    else:
        plain = tf.raw_ops.Conv2D if rank == 4 else tf.raw_ops.Conv3D
        pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
        y = tf.concat([plain(input=part, filter=weights, **settings) for part, weights in pairs], -1)
    return tf.transpose(y, np.argsort(order))


def _value(node: Any, name: str) -> Any:
    """An attribute. A SavedModel leaves out those that have their default value."""
    stored = node.attr[name] if name in node.attr else tf.compat.v1.AttrValue()
    plain = {"keep_dims": stored.b, "Tidx": stored.type or tf.int32}
    return plain.get(name, list(stored.list.i) or stored.s.decode())
