"""oneDNN's kernels, one operation at a time. TensorFlow offers them only for the whole process."""

import functools
import platform
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_library, op_def_registry
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

OPERATIONS = {
    "BatchMatMulV2": "_MklBatchMatMulV2",
    "Conv2D": "_MklNativeConv2D",
    "FusedConv2D": "_MklNativeFusedConv2D",
    "Conv2DBackpropInput": "_MklNativeConv2DBackpropInput",
    "Conv2DBackpropFilter": "_MklNativeConv2DBackpropFilter",
    "FusedBatchNormV3": "_MklNativeFusedBatchNormV3",
    "FusedBatchNormGradV3": "_MklNativeFusedBatchNormGradV3",
    "MatMul": "_MklMatMul",
    "MaxPool": "_MklNativeMaxPool",
    "MaxPoolGrad": "_MklNativeMaxPoolGrad",
}
_LABEL = "MklNameChangeOp"


def is_usable() -> bool:
    """Whether a graph is being built that can hold these kernels. XLA knows none of them."""
    graph = tf.compat.v1.get_default_graph()
    return tf.inside_function() and suits_machine() and not GraphOrParentsInXlaContext(graph)


def suits_machine() -> bool:
    """Whether graphs run on an x86 CPU, in a build of TensorFlow that has the kernels."""
    return _is_installed() and all(each.device_type == "CPU" for each in tf.config.get_visible_devices())


@functools.cache
def _is_installed() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and all(
        any(kernel.label == _LABEL for kernel in kernels.get_registered_kernels_for_op(name).kernel)
        for name in OPERATIONS.values()
    )


def run(kind: str, inputs: Sequence[Any], **attributes: Any) -> list[tf.Tensor]:
    """Adds one of `OPERATIONS` to the graph. It has no gradient, and no tape sees it."""
    name = OPERATIONS[kind]
    definition = op_def_registry.get(name)
    names = [argument.name for argument in definition.input_arg]
    # None asks for the default.
    inferred = {
        attribute for each in definition.input_arg for attribute in (each.type_attr, each.number_attr)
    }
    optional = {each.name for each in definition.attr if each.HasField("default_value")} - inferred
    attributes = dict.fromkeys(optional) | attributes
    with tf.compat.v1.get_default_graph()._kernel_label_map({name: _LABEL}):
        _, _, op, _ = op_def_library._apply_op_helper(
            name, f"OneDnn{kind}", **dict(zip(names, inputs, strict=True)), **attributes
        )
    return op.outputs
