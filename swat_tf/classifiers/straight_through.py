"""Gives a slope to operations that have none: rounding, casts, thresholds and `stop_gradient`.

This is backward pass differentiable approximation (BPDA; Athalye, Carlini and Wagner 2018). The part of the
graph behind such an operation is copied. The copy computes the same values, and its gradient treats each
staircase as the ramp that it follows.
"""

import graphlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.core.layout import PASSED_THROUGH
from swat_tf.tf_compat.rewriting import repeated

_SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_STOPS = ("StopGradient", "PreventGradient")
_SIGNS = {"Add": (1, 1), "AddV2": (1, 1), "Sub": (1, -1), "Neg": (-1,)}
# What turns an input into a score in a way that no ramp follows.
_LOOKUPS = ("Gather", "GatherV2", "GatherNd", "ResourceGather", "OneHot", "LookupTableFindV2")
_FOREIGN = ("PyFunc", "PyFuncStateless")
# These functions stop a gradient where that hides nothing.
_HARMLESS_SCOPES = ("moments", "ReduceLogSumExp", "with_slope_of", "in_batches")

type Ramp = Callable[..., tf.Tensor]

# Each takes the operation's inputs as floats.
_STAIRCASES: dict[str, Ramp] = {
    **dict.fromkeys(("Round", "Rint", "Floor", "Ceil"), tf.identity),
    **dict.fromkeys(("FloorDiv", "TruncateDiv"), tf.divide),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr"), tf.add),
    "RightShift": lambda x, bits: x / 2**bits,
    "LeftShift": lambda x, bits: x * 2**bits,
}
_THRESHOLDS: dict[str, Ramp] = {
    **dict.fromkeys(("Sign", "Bucketize"), lambda x: x),
    **dict.fromkeys(("Greater", "GreaterEqual"), lambda x, level: x - level),
    **dict.fromkeys(("Less", "LessEqual"), lambda x, level: level - x),
}
_REMAINDERS = ("FloorMod", "TruncateMod")
# What a model does to integers, and can do to floats in the same way.
_ARITHMETIC = (
    *("Add", "AddV2", "Sub", "Mul", "Neg", "Abs", "Maximum", "Minimum", "ClipByValue", "Sum", "Max", "Min"),
    *("Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile", "Pad", "ReverseV2"),
    *("Slice", "StridedSlice", "ConcatV2", "Pack", "MatMul", "BatchMatMulV2", "Einsum"),
)


def may_apply(nodes: list[Any]) -> bool:
    """Whether any of a graph's nodes may need a ramp. It is cheap, and inlining a graph is not."""

    def is_step(node: Any) -> bool:
        if node.op == "Cast":
            source, target = (tf.as_dtype(node.attr[key].type) for key in ("SrcT", "DstT"))
            return source.is_floating and not target.is_floating and PASSED_THROUGH not in node.name
        if node.op in _STOPS:
            return _stops_gradient(node.op, node.name)
        on_floats = "T" in node.attr and node.attr["T"].type and tf.as_dtype(node.attr["T"].type).is_floating
        return node.op == "Dequantize" or bool(
            on_floats and node.op in (*_STAIRCASES, *_THRESHOLDS, *_REMAINDERS)
        )

    return any(map(is_step, nodes))


def with_ramps(x: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """A copy of `output` whose gradient reaches `x` through every step, or `output` itself if there is none.

    Both must be in the graph that is being built. A tape doesn't see the copy, so make it in a `tf.function`.
    """
    graph = _Copy(_between(x, output))
    for op in list(graph.operations)[1:]:
        graph.add(op)
    return graph.value(output)


def may_be_blind(nodes: list[Any]) -> bool:
    return any(node.op in _LOOKUPS + _FOREIGN for node in nodes)


def has_blind_route(function: Any) -> bool:
    """Whether the input also reaches the output as the index of a lookup, or through NumPy."""
    route = set(_between(function.inputs[0], function.outputs[0]))
    return any(
        op.type in _FOREIGN
        or (op.type in _LOOKUPS and any(t.dtype.is_integer and t.op in route for t in op.inputs))
        for op in route
    )


def with_slope_of(ramp: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    with tf.name_scope("with_slope_of"):
        return tf.stop_gradient(values) + tf.cast(ramp - tf.stop_gradient(ramp), values.dtype)


def _between(x: tf.Tensor, output: tf.Tensor) -> list[tf.Operation]:
    """The operations from `x` to `output` that its values pass through, each after its inputs."""
    sources: dict[tf.Operation, list[tf.Operation]] = {}
    pending = [output.op]
    while pending:
        op = pending.pop()
        if op not in sources:
            is_start = op is x.op or op.type in _SIZES or PASSED_THROUGH in op.name
            sources[op] = [] if is_start else [tensor.op for tensor in op.inputs]
            pending += sources[op]
    reached = {x.op: None}
    for op in graphlib.TopologicalSorter(sources).static_order():
        if any(source in reached for source in sources[op]):
            reached[op] = None
    return list(reached)


def _stops_gradient(kind: str, name: str) -> bool:
    scope = name.split("/")[-2:][0]
    return kind in _STOPS and not scope.startswith(_HARMLESS_SCOPES)


def _is_estimator(stop: tf.Operation) -> bool:
    """Whether it is part of the model's own straight-through sum, such as x + stop_gradient(q(x) - x)."""
    top = stop
    for _ in range(2):  # Such a sum has three terms.
        top = next((user for user in top.outputs[0].consumers() if user.type in _SIGNS), top)
    terms = set(_terms(top.outputs[0], 1, False))
    return any((term, -sign, False) in terms for term, sign, stopped in terms if stopped)


def _terms(tensor: tf.Tensor, sign: int, stopped: bool, depth: int = 4) -> Iterator[tuple[Any, int, bool]]:
    """What a sum adds up, each with its sign and whether its gradient is stopped."""
    yield tensor.ref(), sign, stopped
    op = tensor.op
    if depth and (op.type in _SIGNS or op.type in _STOPS):
        for term, own_sign in zip(op.inputs, _SIGNS.get(op.type, (1,)), strict=True):
            yield from _terms(term, sign * own_sign, stopped or op.type in _STOPS, depth - 1)


class _Copy:
    """The operations behind the first step, made again on tensors that carry a slope."""

    def __init__(self, operations: list[tf.Operation]) -> None:
        self.operations = dict.fromkeys(operations)
        self._copies: dict[Any, tf.Tensor] = {}
        # An integer or a boolean can't carry a slope, so it has a float twin that does.
        self._twins: dict[Any, tf.Tensor] = {}

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._copies.get(tensor.ref(), tensor)

    def add(self, op: tf.Operation) -> None:
        is_behind = any(tensor.ref() in self._copies for tensor in op.inputs)
        stops = _stops_gradient(op.type, op.name) and op.inputs[0].dtype.is_floating and not _is_estimator(op)
        # An IdentityN carries a custom gradient, which would read the original's tensors.
        if stops or (is_behind and op.type == "IdentityN"):
            self._copies |= {
                old.ref(): self.value(given) for old, given in zip(op.outputs, op.inputs, strict=True)
            }
            return
        if is_behind:
            copied = repeated(op, [self.value(tensor) for tensor in op.inputs])
            self._copies |= {old.ref(): new for old, new in zip(op.outputs, copied, strict=True)}
        if (ramp := self._ramp(op)) is None:
            return
        result = op.outputs[0]
        exact = self.value(result) if result.dtype.is_floating else tf.cast(self.value(result), tf.float32)
        # An infinite ramp, as from a comparison with infinity, must not make the value NaN.
        sloped = with_slope_of(tf.where(tf.math.is_finite(ramp), ramp, 0.0), exact)
        (self._copies if result.dtype.is_floating else self._twins)[result.ref()] = sloped

    def _float(self, tensor: tf.Tensor) -> tf.Tensor:
        twin = self._twins.get(tensor.ref())
        return tf.cast(self.value(tensor), tf.float32) if twin is None else twin

    def _ramp(self, op: tf.Operation) -> tf.Tensor | None:
        """What stands in for the operation in the backward pass, if its own gradient won't do."""
        inputs, kind = list(op.inputs), op.type
        if kind == "Dequantize" and inputs[0].op.type == "QuantizeV2":
            return self._float(inputs[0].op.inputs[0])
        has_twin = any(tensor.ref() in self._twins for tensor in inputs)
        if not (has_twin or inputs[0].dtype.is_floating):
            return None
        result = op.outputs[0].dtype if op.outputs else tf.float32
        leaves_floats = result.is_integer or result.is_bool
        if kind == "Cast" and (has_twin or leaves_floats):
            return self._float(inputs[0])
        if kind in _REMAINDERS:
            # In x - x % step, the remainder is what rounding takes away. Elsewhere it follows x.
            rounds = all(
                user.type == "Sub" and user.inputs[0] is inputs[0] for user in self._users(op.outputs)
            )
            return self._float(inputs[0]) * float(not rounds) if rounds or has_twin else None
        if kind in _STAIRCASES or (kind in _THRESHOLDS and self._is_only_route(op)):
            return (_STAIRCASES | _THRESHOLDS)[kind](*map(self._float, inputs))
        if kind == "SelectV2" and has_twin and not any(branch.op in self.operations for branch in inputs[1:]):
            condition, if_true, if_false = map(self._float, inputs)
            return condition * (if_true - if_false)
        if kind == "BatchMatMulV3" and has_twin:
            return tf.matmul(*map(self._float, inputs), op.get_attr("adj_x"), op.get_attr("adj_y"))
        if kind in _ARITHMETIC and has_twin:
            data = _data_inputs(op)
            operands = [self._float(t) if i in data else self.value(t) for i, t in enumerate(inputs)]
            return repeated(op, operands, tf.float32)[0]
        return None

    def _is_only_route(self, op: tf.Operation) -> bool:
        """A threshold that only switches a value which also passes by, as a ReLU's does, needs no slope."""
        compared = [tensor for tensor in op.inputs if tensor.op in self.operations]
        return all(user.type in _THRESHOLDS for user in self._users(compared))

    def _users(self, tensors: list[tf.Tensor]) -> list[tf.Operation]:
        return [user for tensor in tensors for user in tensor.consumers() if user in self.operations]


def _data_inputs(op: tf.Operation) -> list[int]:
    """The positions of the inputs that have the result's type, unlike shapes and axes."""
    arguments = op.op_def.input_arg
    counts = [op.get_attr(argument.number_attr) if argument.number_attr else 1 for argument in arguments]
    return np.flatnonzero(np.repeat([argument.type_attr == "T" for argument in arguments], counts)).tolist()
