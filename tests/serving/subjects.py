"""Small models whose plain export a stock CPU server can't run, or that once were stored wrongly."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

sine = tf.function(tf.sin, jit_compile=True, autograph=False, reduce_retracing=True)


class Compiled(layers.Layer):
    def call(self, x):
        return sine(x)


LAYERS = {
    "groups": lambda: (
        (6, 6, 4),
        layers.Conv2D(6, 3, groups=2, strides=(2, 1), padding="same", activation="tanh"),
        layers.Conv2D(12, 2, groups=6),
        Compiled(),
    ),
    "channels first": lambda: (
        (4, 4, 5, 3),
        layers.Conv3D(4, 2, groups=2, strides=(1, 2, 1), data_format="channels_first"),
        layers.Reshape((4, 12)),
        layers.Conv1D(3, 3, strides=2, data_format="channels_first"),
    ),
    "recurrent": lambda: ((5, 3), layers.LSTM(3)),
}


def build(name):
    keras.utils.set_random_seed(0)
    shape, *hidden = LAYERS[name]()
    return keras.Sequential([keras.Input(shape), *hidden, layers.Flatten(), layers.Dense(3)])


def answers(model, count=5):
    """Inputs and weights on the logits, then Keras's own logits and gradients."""
    rng = np.random.default_rng(0)
    x = tf.constant(rng.uniform(size=(count, *model.input_shape[1:])), tf.float32)
    weights = rng.normal(size=(count, 3)).astype("float32")
    return x.numpy(), weights, *logits_and_gradients(model, x, weights)


def logits_and_gradients(function, x, weights):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        logits = function(x)
    return logits.numpy(), tape.gradient(logits, x, tf.constant(weights)).numpy()
