"""Small models and data whose right answers are known."""

import functools

import keras
import numpy as np
import tensorflow as tf


def linear_problem(count=200, features=12, classes=4, seed=0):
    """Weights, biases, inputs well inside (0, 1), and the labels that the weights give them."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(features, classes)).astype("float32")
    biases = (-0.5 * weights.sum(axis=0)).astype("float32")
    x = rng.uniform(0.3, 0.7, (count, features)).astype("float32")
    return weights, biases, x, (x @ weights + biases).argmax(axis=1)


def linear_model(weights, biases, activation=None):
    model = keras.Sequential([keras.Input((len(weights),)), keras.layers.Dense(len(biases), activation)])
    model.set_weights([weights, biases])
    return model


def distance_to_boundary(weights, biases, x, y, norm="linf"):
    """The least budget that makes a linear model wrong, ignoring bounds. Negative if it already is."""
    logits = x.astype("float64") @ weights + biases
    gaps = logits[np.arange(len(y)), y][:, None] - logits
    slopes = np.linalg.norm(weights.T[y][:, None] - weights.T[None], ord={"linf": 1, "l2": 2}[norm], axis=2)
    return np.divide(gaps, slopes, out=np.full_like(gaps, np.inf), where=slopes > 0).min(axis=1)


@functools.cache
def two_replicas():
    """One strategy for the whole process: a second would reuse the keys of the first one's collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def with_slope(slope):
    """The identity, whose gradient is multiplied by `slope(x)`. No ramp mends that."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream * slope(x)))


def without_gradient(x):
    """The identity, out of sight of any gradient and any ramp."""
    return tf.ensure_shape(tf.numpy_function(np.copy, [x], tf.float32, stateful=False), x.shape)


def score(passes, labels):
    """The lower of the share that passes and its mean over the classes."""
    return min(np.mean(passes), np.mean([passes[labels == label].mean() for label in np.unique(labels)]))


def holds_all_of(new, stored):
    """Whether a document has all that a stored one has. It may have gained fields."""
    if isinstance(stored, dict):
        return all(key in new and holds_all_of(new[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(new) == len(stored) and all(map(holds_all_of, new, stored, strict=True))
    return new == stored
