"""Looks inside a traced model, for what nested functions, integer inputs and masks hide from a gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import log_space
from swat_tf.tf_compat.rewriting import imported

_LOOKUPS = ("Gather", "GatherV2", "ResourceGather", "OneHot", "LookupTableFindV2")
_SIZES = ("Shape", "ShapeN", "Size", "Rank")


def traced(function: Callable[..., Any], *specs: tf.TensorSpec) -> Any:
    try:
        return tf.function(function, autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        # AutoGraph takes seconds, and only a user's own `if` or `for` on a tensor needs it.
        return tf.function(function).get_concrete_function(*specs)


def half_precisions(nodes: list[Any]) -> list[tf.DType]:
    """Which of float16 and bfloat16 the nodes compute in."""
    types = {node.attr["T"].type for node in nodes if "T" in node.attr}
    return [dtype for dtype in (tf.float16, tf.bfloat16) if dtype.as_datatype_enum in types]


def outline(function: Any) -> list[Any]:
    """A function's operations and numeric constants, without the names that differ from run to run."""
    ops = function.graph.get_operations()
    constants = (op.outputs[0] for op in ops if op.type == "Const")
    return [[op.type for op in ops], *(tf.get_static_value(c) for c in constants if c.dtype != tf.string)]


def with_ending(flat: Any, ending: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """`ending` applied to a flattened function's output, inside its graph."""
    # Pruning would drop the step of a random generator, and a random model would pass for a steady one.
    effects = [op for op in flat.graph.get_operations() if op.op_def.is_stateful and not op.outputs]
    with flat.graph.as_default():
        result = ending(flat.outputs[0])
        with tf.control_dependencies(effects):
            result = tf.identity(result)
    return flat.prune(flat.inputs[0], result)


def takes_tokens(function: Any) -> bool:
    """Whether the whole input becomes the indices of a lookup."""
    pending, seen = [function.inputs[0]], set[tf.Operation]()
    while pending:
        tensor = pending.pop()
        for op in set(tensor.consumers()) - seen:
            seen.add(op)
            if tensor.dtype.is_integer and op.type in _LOOKUPS:
                return True
            if log_space.keeps_values(op) or op.type == "Cast" or _passes_integers(tensor, op):
                pending.extend(op.outputs)
    return False


def with_float_input(flat: Any) -> Any | None:
    """A flattened function of uint8, rewritten to take the same numbers as float32, if that is possible."""
    graph = flat.graph.as_graph_def()
    nodes = {node.name: node for node in graph.node}
    real = tf.float32.as_datatype_enum
    pending, seen = [flat.inputs[0]], set[tf.Operation]()
    while pending:
        tensor = pending.pop()
        for op in set(tensor.consumers()) - seen:
            seen.add(op)
            attributes = nodes[op.name].attr
            passes = _passes_integers(tensor, op)
            for key in ("T", "SrcT", "Tparams", *["DstT"] * passes):
                if key in attributes:
                    attributes[key].type = real
            pending.extend(op.outputs if passes else [])

    nodes[flat.inputs[0].op.name].attr["dtype"].type = real
    try:
        return imported(graph, flat, tf.float32)
    except ValueError:  # It does integer arithmetic on its input.
        return None


def _passes_integers(tensor: tf.Tensor, op: tf.Operation) -> bool:
    integers = all(output.dtype.is_integer for output in (tensor, *op.outputs))
    return integers and op.type not in _SIZES


# A step is real if any feature differs from the value, and padding if all equal it.
_REDUCTIONS = {"NotEqual": "Any", "Equal": "All"}
_BLANKS = ("Select", "SelectV2", "Mul")


def may_have_padding(nodes: list[Any]) -> bool:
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
