"""Measures of how two samples of logits line up. Row i of each is the same example."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf import distances

DIRECTIONS = 10


def sorted_partners(a: np.ndarray, b: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """For each number in `a`, the position in `b` of the same rank: in its class, given `labels`."""
    classes = np.zeros(len(a)) if labels is None else labels
    partners = np.empty(len(a), int)
    partners[np.lexsort((a, classes))] = np.lexsort((b, classes))
    return partners


def same_label_share(a: np.ndarray, b: np.ndarray, labels: np.ndarray, directions: np.ndarray) -> float:
    """How many of the sliced distance's matches join two examples of one class."""
    return float(np.mean([labels[sorted_partners(a @ w, b @ w)] == labels for w in directions]))


def chance_of_same_label(labels: np.ndarray) -> float:
    """That share, for a matching drawn at random."""
    return float(np.sum((np.bincount(labels) / len(labels)) ** 2))


def centered(logits: np.ndarray) -> np.ndarray:
    """A constant added to all of an example's logits changes no answer."""
    return logits - logits.mean(axis=1, keepdims=True)


def relative_distance(a: np.ndarray, b: np.ndarray, labels: np.ndarray | None = None) -> float:
    """The exact squared distance over the variance of `a`, so that shrinking the logits gains nothing."""
    a, b = centered(a), centered(b)
    variance = float(a.var(axis=0).sum())
    return distances.exact_wasserstein(a, b, labels) / variance if variance else float("nan")


@functools.cache
def estimators() -> dict[str, Callable[[Any, Any, Any], Any]]:
    """The distances of the paper's figure 7, as functions of two samples and a stateless seed."""

    def sliced(a: tf.Tensor, b: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        directions = distances.random_directions(DIRECTIONS, a.shape[1], seed)
        return distances.squared_sliced_wasserstein(a, b, directions)

    def climbing(degree: int) -> Any:
        return lambda a, b, seed: distances.generalized_sliced_wasserstein(a, b, degree=degree, seed=seed)

    return {
        "Exact": lambda a, b, _: distances.exact_wasserstein(a, b),
        "Sliced": tf.function(sliced, autograph=False),
        "Generalized, degree 1": tf.function(climbing(1), autograph=False),
        "Generalized, degree 3": tf.function(climbing(3), autograph=False),
    }
