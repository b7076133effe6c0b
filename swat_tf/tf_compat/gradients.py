"""Gives tensors a gradient of our choosing, in a graph and on a tape."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import gradients_util


def with_gradient(
    value: tf.Tensor, inputs: Sequence[tf.Tensor], backward: Callable[[tf.Tensor], Sequence[Any]]
) -> tf.Tensor:
    """`value`, for which `tf.gradients` asks `backward`. `tf.custom_gradient` keeps each graph for ever."""
    result = tf.identity_n([value, *inputs])[0]
    result.op._gradient_function = lambda _, upstream, *__: [None, *backward(tf.convert_to_tensor(upstream))]
    return result


def is_watched(tensor: tf.Tensor) -> bool:
    return bool(record.should_record_backprop([tensor]))


def may_need_second_order(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether the tapes that watch them could differentiate a gradient."""
    kind = gradients_util.PossibleTapeGradientTypes(list(tensors))
    return bool(kind == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER)


def follow_graph(outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]) -> None:
    """Makes tapes differentiate `outputs` along the graph as it now is, and not as they recorded it."""
    outputs, inputs = list(outputs), list(inputs)

    def backward(*upstream: tf.Tensor) -> list[Any]:
        return tf.gradients(outputs, inputs, list(upstream), stop_gradients=inputs)

    record.record_operation("FollowGraph", outputs, inputs, backward)


untaped = record.stop_recording
