"""Looks inside a traced model, for what nested functions and integer inputs hide from a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from swat_tf.classifiers import log_space

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOKUPS = ("Gather", "GatherV2", "ResourceGather", "OneHot", "LookupTableFindV2")
_SIZES = ("Shape", "ShapeN", "Size", "Rank")


def has_calls(function: Any) -> bool:
    return any(op.type in _CALLS for op in function.graph.get_operations())


def uses_float16(function: Any) -> bool:
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for nested in graph.library.function for node in nested.node_def)]
    return any("T" in node.attr and node.attr["T"].type == tf.float16.as_datatype_enum for node in nodes)


def outline(function: Any) -> list[Any]:
    """A function's operations and numeric constants, without the names that differ from run to run."""
    ops = function.graph.get_operations()
    constants = (op.outputs[0] for op in ops if op.type == "Const")
    return [[op.type for op in ops], *(tf.get_static_value(c) for c in constants if c.dtype != tf.string)]


def flattened(function: Any) -> Any | None:
    """A copy of a concrete function as one graph with constant weights, or None if it can't be made."""
    # TensorFlow has no public way to inline calls.
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    try:
        return convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True)
    except (ValueError, tf.errors.OpError):  # It holds a lookup table, or changes its variables.
        return None


def with_ending(flat: Any, ending: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """`ending` applied to a flattened function's output, inside its graph."""
    with flat.graph.as_default():
        result = ending(flat.outputs[0])
    return flat.prune(flat.inputs[0], result)


def takes_tokens(function: Any) -> bool:
    """Whether the whole input becomes the indices of a lookup."""
    pending, seen = [function.inputs[0]], set()
    while pending:
        tensor = pending.pop()
        for op in set(tensor.consumers()) - seen:
            seen.add(op)
            if tensor.dtype.is_integer and op.type in _LOOKUPS:
                return True
            if log_space.keeps_values(op) or op.type == "Cast" or _passes_integers(tensor, op):
                pending.extend(op.outputs)
    return False


def with_float_input(function: Any) -> Any | None:
    """A function of a uint8 input, rewritten to take the same numbers as float32, if that is possible."""
    flat = flattened(function)
    if flat is None:
        return None
    graph = flat.graph.as_graph_def()
    nodes = {node.name: node for node in graph.node}
    real = tf.float32.as_datatype_enum
    pending, seen = [flat.inputs[0]], set()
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

    def imported(x: tf.Tensor) -> tf.Tensor:
        return tf.graph_util.import_graph_def(graph, {flat.inputs[0].name: x}, [flat.outputs[0].name])[0]

    nodes[flat.inputs[0].op.name].attr["dtype"].type = real
    try:
        return tf.compat.v1.wrap_function(imported, [tf.TensorSpec(flat.inputs[0].shape, tf.float32)])
    except ValueError:  # It does integer arithmetic on its input.
        return None


def _passes_integers(tensor: tf.Tensor, op: tf.Operation) -> bool:
    integers = all(output.dtype.is_integer for output in (tensor, *op.outputs))
    return integers and op.type not in _SIZES
