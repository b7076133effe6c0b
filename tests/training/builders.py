import keras
import numpy as np

import swat_tf
from tests.support import linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=33, features=6, classes=3)


def mlp(*middle, activation=None, units=3):
    """The same initial weights on every call."""
    layers = [
        keras.layers.Dense(8, "tanh", kernel_initializer=keras.initializers.GlorotUniform(1)),
        *middle,
        keras.layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotUniform(2)),
    ]
    return keras.Sequential([keras.Input((6,)), *layers])


def wrap(classifier, method="swat", optimizer=None, epsilon=0.05, options=None, **compiling):
    model = swat_tf.AdversarialModel(classifier, epsilon, method=method, seed=0, **(options or {}))
    model.compile(optimizer or keras.optimizers.SGD(0.1), **compiling)
    return model


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, **{"batch_size": 11, "verbose": 0, **options}).history


def noiseless_swat(**options):
    return swat_tf.methods.SWAT(attack=swat_tf.attacks.PGD(2, random_start=False), **options)


def assert_same_weights(first, second, tolerance=0.0):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)
