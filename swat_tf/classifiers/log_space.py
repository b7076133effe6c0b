"""Reads the end of a traced model, to get the logarithm of its probabilities without computing them.

A float32 probability rounds to 0 or 1 long before its logit stops moving. The operations that produce it
(softmax, sigmoid, averages, ratios) all have a counterpart on logarithms that doesn't.
"""

import functools

import numpy as np
import tensorflow as tf

_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "CheckNumerics")
# Up to this size, a constant added to a probability or a clip near 0 or 1 is only a guard against log(0).
_GUARD = 1.01e-4


def keeps_values(op: tf.Operation) -> bool:
    return op.type in _RESHAPES or (
        op.type == "Cast" and op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_floating
    )


def source(tensor: tf.Tensor) -> tf.Operation:
    """The operation that computed a tensor's values, before any change of shape or precision."""
    while keeps_values(tensor.op):
        tensor = tensor.op.inputs[0]
    return tensor.op


def activation(tensor: tf.Tensor) -> tf.Operation | None:
    """The softmax or sigmoid that a tensor is the result of, apart from guards."""
    op = source(tensor)
    if op.type in ("Softmax", "Sigmoid"):
        return op
    neutral = {"Add": 0.0, "AddV2": 0.0, "Maximum": 0.0, "Minimum": 1.0}.get(op.type)
    if neutral is not None:
        for operand, other in (op.inputs, op.inputs[::-1]):
            if _is_near(other, neutral):
                return activation(operand)
    return None


def log_of(tensor: tf.Tensor, *, mirrored: bool = False) -> tf.Tensor | None:
    """The float32 logarithm of a tensor, or None if the graph doesn't show it to be positive.

    `mirrored` puts 1 - p for each two-class probability p. An average of them then becomes its complement.
    """
    sign = -1.0 if mirrored else 1.0

    @functools.cache
    def log(op: tf.Operation) -> tf.Tensor:
        result, inputs = op.outputs[0], op.inputs
        if (constant := tf.get_static_value(result)) is not None and np.all(constant >= 0):
            return tf.math.log(tf.maximum(tf.cast(result, tf.float32), 1e-37))
        if last := activation(result):
            stable = tf.nn.log_softmax if last.type == "Softmax" else tf.math.log_sigmoid
            if mirrored and last.type == "Softmax" and last.inputs[0].shape[-1:] != [2]:
                raise _UnknownSign
            return tf.reshape(stable(sign * tf.cast(last.inputs[0], tf.float32)), tf.shape(result))
        if keeps_values(op):
            return tf.reshape(log(inputs[0].op), tf.shape(result))
        match op.type:
            case "Exp" | "Mul" | "RealDiv" | "DivNoNan" if mirrored and not _is_scaling(op):
                raise _UnknownSign
            case "Exp":
                return tf.cast(inputs[0], tf.float32)
            case "Sub" if _is_near(inputs[0], 1.0) and (last := activation(inputs[1])):
                if last.type == "Sigmoid":
                    complement = tf.math.log_sigmoid(-sign * tf.cast(last.inputs[0], tf.float32))
                    return tf.reshape(complement, tf.shape(result))
            case "Mul":
                return log(inputs[0].op) + log(inputs[1].op)
            case "RealDiv" | "DivNoNan":
                return log(inputs[0].op) - log(inputs[1].op)
            case "Add" | "AddV2" | "AddN":
                terms = [tf.broadcast_to(log(term.op), tf.shape(result)) for term in inputs]
                return tf.reduce_logsumexp(terms, axis=0)
            case "Sum" | "Mean":
                total = tf.reduce_logsumexp(log(inputs[0].op), inputs[1], op.get_attr("keep_dims"))
                count = tf.cast(tf.size(inputs[0]) // tf.maximum(tf.size(result), 1), tf.float32)
                return total if op.type == "Sum" else total - tf.math.log(count)
            case "Pack":
                return tf.stack([log(part.op) for part in inputs], op.get_attr("axis"))
            case "ConcatV2":
                return tf.concat([log(part.op) for part in inputs[:-1]], inputs[-1])
            case "Transpose":
                return tf.transpose(log(inputs[0].op), inputs[1])
            case "GatherV2":
                indices, axis = inputs[1:]
                return tf.gather(log(inputs[0].op), indices, axis=axis, batch_dims=op.get_attr("batch_dims"))
            case "StridedSlice":
                masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
                return tf.strided_slice(log(inputs[0].op), *inputs[1:], *map(op.get_attr, masks))
        raise _UnknownSign

    try:
        return log(tensor.op)
    except _UnknownSign:
        return None


class _UnknownSign(Exception):
    pass


def _is_scaling(op: tf.Operation) -> bool:
    factors = op.inputs if op.type == "Mul" else op.inputs[1:]
    return any(tf.get_static_value(factor) is not None for factor in factors)


def _is_near(tensor: tf.Tensor, number: float) -> bool:
    value = tf.get_static_value(tensor)
    return value is not None and np.size(value) == 1 and abs(np.float64(value).item() - number) <= _GUARD
