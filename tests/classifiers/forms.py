"""One linear model, in the forms in which users bring models. Each builder takes its weights and biases."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.support import linear_model

# Logits this many times larger round every probability to 0 or 1.
SATURATING = 3000.0


def ending_in(head, scale=SATURATING):
    def build(weights, biases):
        return keras.Sequential([linear_model(weights * scale, biases * scale), layers.Lambda(head)])

    return build


def with_activation(activation, scale=SATURATING):
    return lambda weights, biases: linear_model(weights * scale, biases * scale, activation)


def one_unit(build):
    return lambda weights, biases: build(weights[:, 1:] - weights[:, :1], biases[1:] - biases[:1])


def functional(weights, biases, inputs=None, pack=lambda x: x, ending=lambda z: z):
    inputs = keras.Input((len(weights),)) if inputs is None else inputs
    logits = linear_model(weights * SATURATING, biases * SATURATING)(keras.ops.cast(inputs, "float32"))
    return keras.Model(pack(inputs), ending(layers.Softmax(name="scores")(logits)))


class Subclassed(keras.Model):
    def __init__(self, weights, biases):
        super().__init__()
        self.linear = linear_model(weights * SATURATING, biases * SATURATING)
        self.dropout = layers.Dropout(0.5)
        self(np.zeros((1, len(weights)), "float32"))

    def call(self, x, training=True):
        return {"probabilities": tf.nn.softmax(self.linear(self.dropout(x, training=training)))}


def preprocessing(weights, biases):
    model = keras.Sequential(
        [
            keras.Input((len(weights),)),
            layers.Reshape((3, 4, 1)),
            layers.RandomFlip(),
            layers.RandomRotation(0.2),
            layers.Rescaling(255.0, -127.5),
            layers.Flatten(),
            linear_model(weights / 255, biases + weights.sum(axis=0) / 2),
        ]
    )
    model.trainable = False
    return model


def mixed(policy, scale=1.0):
    def build(weights, biases):
        # Two small factors, so that float16 holds each weight but not the gradient.
        model = keras.Sequential(
            [
                keras.Input((len(weights),)),
                layers.Dense(len(biases), dtype=policy),
                layers.Rescaling(scale**0.5, dtype=policy),
                layers.Rescaling(scale**1.5, dtype="float32"),
            ]
        )
        model.set_weights([weights, biases])
        return model

    return build


def fixed_batch(weights, biases):
    hard_coded = layers.Lambda(lambda x: tf.reshape(x, [8, len(weights)]))
    inputs = keras.Input(batch_shape=(8, len(weights)))
    return keras.Model(inputs, linear_model(weights, biases, "softmax")(hard_coded(inputs)))


def stable_ratio(z):
    powers = tf.exp(z - tf.reduce_max(z, axis=1, keepdims=True))
    return powers / tf.reduce_sum(powers, axis=1, keepdims=True)


def both_sides(z):
    probability = tf.sigmoid(z)
    return tf.concat([1 - probability, probability], axis=1)


def keras2(weights, biases, dtype="float32"):
    import tf_keras

    start = [tf_keras.Input((len(weights),), dtype=dtype), tf_keras.layers.Rescaling(1.0)]
    model = tf_keras.Sequential([*start, tf_keras.layers.Dense(len(biases), "softmax", name="head")])
    model.set_weights([weights * SATURATING, biases * SATURATING])
    return model


def softmax_function(weights, biases):
    return lambda x: tf.nn.softmax((tf.cast(x, tf.float32) @ weights + biases) * SATURATING)


def saved_by_keras(build):
    def save(weights, biases, folder):
        model = build(weights, biases)
        model.export(folder, verbose=False) if isinstance(model, keras.Model) else model.save(folder)
        return folder

    return save


def saved_by_hand(signatures, dtype=tf.float32, batch=None):
    def save(weights, biases, folder):
        module = tf.Module()
        module.weights = tf.Variable(weights)
        scores = softmax_function(module.weights, biases)
        spec = tf.TensorSpec([batch, len(weights)], dtype, "raw_pixels")
        traced = {name: tf.function(f).get_concrete_function(spec) for name, f in signatures(scores).items()}
        tf.saved_model.save(module, str(folder), traced)
        return folder

    return save


def keras_file(weights, biases, folder):
    linear_model(weights, biases, "softmax").save(folder.with_suffix(".keras"))
    return folder.with_suffix(".keras")


def loaded(weights, biases, folder):
    return tf.saved_model.load(saved_by_keras(functional)(weights, biases, folder))


def as_layer(weights, biases, folder):
    layer = layers.TFSMLayer(str(saved_by_keras(functional)(weights, biases, folder)))
    return keras.Sequential([keras.Input((len(weights),)), layer])
