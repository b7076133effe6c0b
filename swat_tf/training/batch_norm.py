"""Runs BatchNorm as one operation while training on a CPU. Keras spells it out in a dozen slow ones."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf
from keras.layers import BatchNormalization


def fusable(layers: Sequence[keras.Layer]) -> list[BatchNormalization]:
    """The plain BatchNorm layers over the channels of float32 images."""
    if tf.config.get_visible_devices("GPU"):
        return []
    return [
        layer
        for layer in layers
        if type(layer) is BatchNormalization
        and "call" not in vars(layer)
        and layer.axis in (-1, 3)
        and layer.compute_dtype == "float32"
        and not (layer.synchronized or getattr(layer, "renorm", False))
    ]


@contextlib.contextmanager
def fused(layers: Sequence[BatchNormalization]) -> Iterator[None]:
    """Inside this block the layers give the same results, faster. Afterwards they are as they were."""
    for layer in layers:
        vars(layer)["call"] = functools.partial(_call, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("call", None)


def _call(
    layer: BatchNormalization, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
) -> tf.Tensor:
    if not (training and layer.trainable and mask is None and inputs.shape.rank == 4):
        return BatchNormalization.call(layer, inputs, training, mask)
    channels = inputs.shape[3:]
    outputs, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones(channels),
        offset=layer.beta.value if layer.center else tf.zeros(channels),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
    )
    # Keras keeps the plain variance of the batch.
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:3]), tf.float32)
    variance = tf.math.multiply_no_nan(unbiased, 1 - 1 / count)
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(layer.momentum * moving.value + (1 - layer.momentum) * value)
    return outputs
