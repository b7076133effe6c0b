"""Works out once what depends on the weights alone, so that an attack's steps don't repeat it."""

import contextlib
import inspect
from typing import Any

import tensorflow as tf

# What stands between variables and a convolution or a BatchNorm.
_PURE = (
    *("ReadVariableOp", "Identity", "Cast", "Reshape", "ExpandDims", "Squeeze"),
    *("Add", "AddV2", "Sub", "Neg", "Mul", "RealDiv", "Rsqrt", "Sqrt"),
)


def value_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """The present value of a graph's tensor, if only constants and variables that it never writes give it."""
    op = tensor.op
    if op.type == "Placeholder":
        captured = [outer for outer, inner in op.graph.captures if inner is tensor]
        is_steady = tensor.dtype != tf.resource or _is_only_read(tensor)
        return captured[0] if captured and is_steady and not tf.is_symbolic_tensor(captured[0]) else None
    if op.type == "Const":
        with tf.init_scope():
            return tf.constant(tf.get_static_value(tensor), tensor.dtype)
    if op.type not in _PURE:
        return None
    inputs = [value_of(each) for each in op.inputs]
    if any(value is None for value in inputs):
        return None
    function = getattr(tf.raw_ops, op.type)
    names = [name for name in inspect.signature(function).parameters if name != "name"]
    # The attributes follow the inputs. Squeeze has renamed its own.
    attributes = [op.get_attr("squeeze_dims" if name == "axis" else name) for name in names[len(inputs) :]]
    with tf.init_scope():
        return function(**dict(zip(names, inputs + attributes, strict=True)))


def scope_for(*tensors: tf.Tensor | None) -> contextlib.AbstractContextManager[Any]:
    """Inside it, arithmetic on these tensors is done at once if all their values are known."""
    return contextlib.nullcontext() if any(map(tf.is_symbolic_tensor, tensors)) else tf.init_scope()


def _is_only_read(handle: tf.Tensor) -> bool:
    return all(
        op.type == "ReadVariableOp" or (op.type == "Identity" and _is_only_read(op.outputs[0]))
        for op in handle.consumers()
    )
