"""Inlines and copies traced graphs, which TensorFlow has no public way to do."""

import contextlib
import itertools
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import convert_to_constants
from tensorflow.python.ops.handle_data_util import copy_handle_data

_INLINING = {"lower_control_flow": False, "aggressive_inlining": True}
_COPIES = itertools.count()
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def has_calls(function: Any) -> bool:
    return any(op.type in _CALLS for op in function.graph.get_operations())


def flattened(function: Any) -> Any | None:
    """A copy of a concrete function as one graph, or None if it can't be made."""
    # Lookup tables leave a None there, which TensorFlow would warn that it can't copy.
    function.graph.clear_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
    try:
        flat = _inlined(function)
        has_custom_gradient = any(op.type == "IdentityN" for op in flat.graph.get_operations())
        if not (has_calls(flat) or has_custom_gradient):
            return flat
        # Freezing a copy would take the variables that it has kept for inputs.
        return (_with_variables_inlined if flat.captured_inputs else _inlined)(plain_copy(flat))
    except ValueError, tf.errors.OpError:
        return None


def _inlined(function: Any) -> Any:
    """Its variables stay if it changes them, or if it holds a lookup table, which freezing cuts loose."""
    with contextlib.suppress(ValueError, tf.errors.OpError):
        frozen = convert_to_constants.convert_variables_to_constants_v2(function, **_INLINING)
        if len(frozen.inputs) - len(frozen.captured_inputs) == 1:
            return frozen
    return _with_variables_inlined(function)


def _with_variables_inlined(function: Any) -> Any:
    graph = convert_to_constants._run_inline_graph_optimization(function, **_INLINING)
    return imported(graph, function, function.inputs[0].dtype)


def plain_copy(flat: Any) -> Any:
    """A flattened function that shares no graph with `flat`: differentiating a loop rewrites its body."""
    return imported(_plain(flat.graph.as_graph_def()), flat, flat.inputs[0].dtype)


def imported(graph: Any, original: Any, dtype: tf.DType) -> Any:
    """An edited `GraphDef` of `original`, as a function."""
    spec = tf.TensorSpec(original.inputs[0].shape, dtype)
    return tf.compat.v1.wrap_function(lambda x: _import(graph, original, x), [spec])


def _import(graph: Any, original: Any, x: tf.Tensor) -> tf.Tensor:
    names, output = [tensor.name for tensor in original.inputs], original.outputs[0].name
    inputs = [x, *map(tf.compat.v1.get_default_graph().capture, original.captured_inputs)]
    return tf.graph_util.import_graph_def(graph, dict(zip(names, inputs, strict=True)), [output])[0]


def _plain(graph: Any) -> Any:
    """Without XLA, which is never inlined, or custom gradients, which read the graph that they came in."""
    # TensorFlow knows functions by name, so the edited ones need new names.
    suffix = f"_copy_{next(_COPIES)}"
    for function in graph.library.function:
        function.signature.name += suffix
        function.attr.pop("_XlaMustCompile", None)
    for node in all_nodes(graph):
        node.attr.pop("_XlaMustCompile", None)
        node.attr.pop("_gradient_op_type", None)
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name += suffix
    return graph


def all_nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for nested in graph.library.function for node in nested.node_def)]


def repeated(op: tf.Operation, inputs: list[tf.Tensor], dtype: tf.DType | None = None) -> list[tf.Tensor]:
    """The same operation on other inputs, and in another type if `dtype` is given."""
    attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
    if dtype:
        attributes["T"] = tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
    types = [dtype or tensor.dtype for tensor in op.outputs]
    with op.graph.control_dependencies(op.control_inputs):  # Such as the step of a random generator.
        outputs = op.graph.create_op(op.type, inputs, types, attrs=attributes).outputs
    for new, old in zip(outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
        copy_handle_data(old, new)  # What a loop knows of its variables and lists, and needs for a gradient.
    return outputs


def called_inline(function: Any, x: tf.Tensor) -> tf.Tensor:
    """The result of a concrete function of one tensor, with all its operations in the present graph."""
    return _import(convert_to_constants._run_inline_graph_optimization(function, **_INLINING), function, x)


def rewire(old: tf.Tensor, new: tf.Tensor) -> None:
    """Whatever reads `old` in a graph that is being built reads `new` from now on."""
    for op in old.consumers():
        for place in [place for place, tensor in enumerate(op.inputs) if tensor is old]:
            op._update_input(place, new)
