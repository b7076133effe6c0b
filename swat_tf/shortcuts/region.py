"""Finds the operations that have a short cut, and wires it in."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from swat_tf.shortcuts import convolution, kernels
from swat_tf.shortcuts.constants import scope_for, value_of
from swat_tf.tf_compat import gradients, onednn, rewriting

_PASSES = ("Identity", "EnsureShape")
_SHIFTS = ("BiasAdd", "AddV2", "Add")


def apply_to(inputs: Sequence[tf.Tensor]) -> bool:
    """False outside a graph, under XLA, and where a tape may want second derivatives by `inputs`."""
    return onednn.is_usable() and not gradients.may_need_second_order(inputs)


class Region(contextlib.AbstractContextManager["Region"]):
    """The operations that a `with` block adds to a graph.

    Args:
        inputs: All that a tape may differentiate the results by.
        freeze: Takes the convolutions' weights as they are now, and prepares them once.
    """

    @tf.autograph.experimental.do_not_convert
    def __init__(self, inputs: Sequence[tf.Tensor], *, freeze: bool = False) -> None:
        self._inputs, self._freeze = inputs, freeze
        self._applies = apply_to(inputs)
        self._operations: list[tf.Operation] = []

    def __enter__(self) -> Region:
        self._start = len(tf.compat.v1.get_default_graph().get_operations()) if self._applies else 0
        return self

    def __exit__(self, *_: object) -> None:
        if self._applies:
            self._operations = tf.compat.v1.get_default_graph().get_operations()[self._start :]

    @tf.autograph.experimental.do_not_convert
    def rewritten(self, results: Any) -> Any:
        """Takes the short cuts, and returns the tensors to use in place of `results`."""
        if not any(op.type == "Conv2D" for op in self._operations):
            return results
        tensors = tf.nest.flatten(results)
        self._results = {tensor.ref() for tensor in tensors}
        replaced = {}
        with gradients.untaped():
            # Each is rewired before the operations that read it are looked at.
            for op in self._operations:
                for old, new in self._replacements(op):
                    new.set_shape(old.shape)
                    rewriting.rewire(old, new)
                    replaced[old.ref()] = new
        tensors = [replaced.get(tensor.ref(), tensor) for tensor in tensors]
        made = set(self._operations) | {tensor.op for tensor in replaced.values()}
        outputs = {t.ref(): t for t in tensors if t.dtype.is_floating and t.op in made}
        if watched := [tensor for tensor in self._inputs if gradients.is_watched(tensor)]:
            gradients.follow_graph(list(outputs.values()), watched)
        return tf.nest.pack_sequence_as(results, tensors)

    def _replacements(self, op: tf.Operation) -> list[tuple[tf.Tensor, tf.Tensor]]:
        if op.type not in ("Conv2D", *kernels.STAND_INS) or op.inputs[0].dtype != tf.float32:
            return []
        if op.type != "MatMul" and (op.inputs[0].shape.rank != 4 or op.get_attr("data_format") != b"NHWC"):
            return []
        if op.type == "Conv2D":
            return [self._convolution(op)] if convolution.is_plain(op) else []
        return list(zip(op.outputs, kernels.STAND_INS[op.type](op), strict=False))

    def _convolution(self, op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes in the padding before it, and the bias, inference BatchNorm and ReLU after it."""
        end, kernel, bias, relu = op.outputs[0], self._weight(op.inputs[1]), None, False
        channels = kernel.shape[3]
        while not relu and end.ref() not in self._results and len(end.consumers()) == 1:
            (user,) = end.consumers()
            others = [tensor for tensor in user.inputs if tensor is not end]
            if user.type in (*_SHIFTS, "Mul") and _is_per_channel(user, others, channels):
                number = self._weight(others[0])
                with scope_for(kernel, bias, number):
                    number = tf.reshape(number, [-1]) + tf.zeros([channels])
                    if user.type == "Mul":
                        kernel, bias = kernel * number, None if bias is None else bias * number
                    else:
                        bias = number if bias is None else bias + number
            elif user.type == "Relu":
                relu = True
            elif user.type not in _PASSES:
                break
            end = user.outputs[0]
        return end, convolution.convolve(
            op,
            kernel,
            bias,
            relu,
        )

    def _weight(self, tensor: tf.Tensor) -> tf.Tensor:
        value = value_of(tensor) if self._freeze else None
        return tensor if value is None else value


def _is_per_channel(user: tf.Operation, others: list[tf.Tensor], channels: int) -> bool:
    if len(others) != 1 or not others[0].shape.is_fully_defined():
        return False
    shape = others[0].shape.as_list()
    is_last_axis = user.type != "BiasAdd" or user.get_attr("data_format") == b"NHWC"
    return is_last_axis and len(shape) <= 4 and set(shape[:-1]) <= {1} and set(shape[-1:]) <= {1, channels}
