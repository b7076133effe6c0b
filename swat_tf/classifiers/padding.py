"""Finds the value that marks a sequence's padding, in a model that masks it as Keras's `Masking` does."""

from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import log_space

# A step is real if any feature differs from the value, and padding if all equal it.
_REDUCTIONS = {"NotEqual": "Any", "Equal": "All"}
_BLANKS = ("Select", "SelectV2", "Mul")


def may_apply(nodes: list[Any]) -> bool:
    kinds = {node.op for node in nodes}
    return any(kinds >= set(pair) for pair in _REDUCTIONS.items())


def padding_value(function: Any) -> float | None:
    """What all features of a step equal when a function of one input leaves that step out."""
    x = function.inputs[0]
    for op in _used_by(function.outputs[0], x):
        test = op.inputs[0].op if op.type in _REDUCTIONS.values() else None
        if test is None or _REDUCTIONS.get(test.type) != op.type or x.shape.rank < 3:
            continue
        axis, value = tf.get_static_value(op.inputs[1]), _number(test.inputs[1])
        is_by_step = np.ravel(axis).tolist() in ([-1], [x.shape.rank - 1])
        if value is not None and is_by_step and _is_input(test.inputs[0], x, may_scale=value == 0):
            return value
    return None


def _used_by(output: tf.Tensor, x: tf.Tensor) -> set[tf.Operation]:
    """What `output` depends on, less a mask that only blanks the input: the model still reads such steps."""
    used, pending = set(), [output.op]
    while pending:
        op = pending.pop()
        if op not in used:
            used.add(op)
            blanked = [t for t in op.inputs if op.type in _BLANKS and _is_input(t, x, may_scale=True)]
            pending += [tensor.op for tensor in blanked or op.inputs]
    return used


def _number(tensor: tf.Tensor) -> float | None:
    value = tf.get_static_value(log_space.source(tensor).outputs[0])
    return float(np.ravel(value)[0]) if value is not None and np.size(value) == 1 else None


def _is_input(tensor: tf.Tensor, x: tf.Tensor, may_scale: bool) -> bool:
    """Whether a tensor is the input or, if `may_scale`, is zero wherever the input is."""
    if not tensor.dtype.is_floating or tensor.shape[-1:] != x.shape[-1:]:
        return False
    op = log_space.source(tensor)
    adds_zero = op.type == "AddV2" and _number(op.inputs[1]) == 0
    if adds_zero or (may_scale and op.type in ("Mul", "RealDiv", "Round")):
        return any(_is_input(operand, x, may_scale) for operand in op.inputs if operand.shape.rank)
    return op is x.op
