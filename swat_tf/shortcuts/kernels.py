"""Operations that only change their kernel for oneDNN's. Each returns stand-ins for the first outputs."""

import tensorflow as tf

from swat_tf.tf_compat import onednn
from swat_tf.tf_compat.gradients import with_gradient


def _max_pool(op: tf.Operation) -> list[tf.Tensor]:
    (x,) = op.inputs
    settings = {name: op.get_attr(name) for name in ("ksize", "strides", "padding")}
    within_channels = all(settings[name][::3] == [1, 1] for name in ("ksize", "strides"))
    if settings["padding"] == b"EXPLICIT" or not within_channels:
        return []
    y, winners = onednn.run("MaxPool", [x], workspace_enabled=True, **settings)

    def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
        return onednn.run("MaxPoolGrad", [x, y, upstream, winners], workspace_enabled=True, **settings)

    return [with_gradient(y, [x], backward)]


def _batch_norm(op: tf.Operation) -> list[tf.Tensor]:
    if not op.get_attr("is_training") or op.get_attr("exponential_avg_factor") != 1:
        return []
    x, scale, offset, *_ = op.inputs
    settings = {"epsilon": op.get_attr("epsilon")}
    y, mean, variance, *saved = onednn.run("FusedBatchNormV3", op.inputs, **settings)

    def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
        return onednn.run("FusedBatchNormGradV3", [upstream, x, scale, *saved], **settings)[:3]

    # TensorFlow's own operation passes no gradient through its statistics either.
    return [with_gradient(y, [x, scale, offset], backward), *map(tf.stop_gradient, (mean, variance))]


def _product(op: tf.Operation) -> list[tf.Tensor]:
    if op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return []
    x, kernel = op.inputs

    def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
        of_input = onednn.run("MatMul", [upstream, kernel], transpose_b=True)
        return of_input + onednn.run("MatMul", [x, upstream], transpose_a=True)

    return [with_gradient(onednn.run("MatMul", [x, kernel])[0], [x, kernel], backward)]


STAND_INS = {"MatMul": _product, "MaxPool": _max_pool, "FusedBatchNormV3": _batch_norm}
