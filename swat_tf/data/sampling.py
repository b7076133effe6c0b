"""Seeded samples that keep the classes' proportions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from swat_tf.data.containers import Split
from swat_tf.data.on_disk import as_rows


def hold_out(split: Split, fraction: float = 0.1, *, seed: int = 0) -> tuple[Split, Split]:
    """Divide `(x, y)` into the rest and a held-out `fraction`, of at least one example each."""
    x, y = split[0], np.asarray(split[1])
    if not 0 < fraction < 1:
        raise ValueError(f"The fraction to hold out must be between 0 and 1. Received: {fraction}.")
    if len(y) < 2:
        raise ValueError("There must be at least two examples to hold some out.")
    count = min(max(round(fraction * len(y)), 1), len(y) - 1)
    held, rest = np.split(random_order(y, seed), [count])
    rest.sort()
    return (take(x, rest, len(y)), y[rest]), (take(x, held, len(y)), y[held])


def subsample(split: Split, count: int | None, *, seed: int = 0) -> Split:
    """At most `count` examples of `(x, y)`. None keeps them all."""
    x, y = split[0], np.asarray(split[1])
    if count is None or count >= len(y):
        return split
    if count < 1:
        raise ValueError(f"The number of examples must be at least 1. Received: {count}.")
    chosen = random_order(y, seed)[:count]
    return take(x, chosen, len(y)), y[chosen]


def take(x: Any, rows: Any, count: int) -> Any:
    """Some of the `count` examples in an array, a DataFrame, or a dictionary or list of inputs."""
    if isinstance(x, pd.DataFrame):
        return x.iloc[rows]
    if isinstance(x, Mapping):
        return {name: np.asarray(values)[rows] for name, values in x.items()}
    if isinstance(x, tuple) or (isinstance(x, list) and len(x) != count):
        return type(x)(np.asarray(values)[rows] for values in x)
    return as_rows(x)[rows]


def random_order(y: np.ndarray, seed: int) -> np.ndarray:
    """Positions in a random order, in which every prefix has the classes in proportion."""
    if np.size(y) != len(y):
        raise ValueError("To keep the classes in proportion, give one class per example, not one-hot rows.")
    _, classes, sizes = np.unique(np.ravel(y), return_inverse=True, return_counts=True)
    keys = np.argsort(np.random.default_rng(seed).permutation(len(y)))
    return stratified_order(keys, classes, sizes)


def stratified_order(keys: np.ndarray, labels: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """An order in which every prefix has the classes in proportion. Within a class, low `keys` come first."""
    # Taking the least (rank + 1/2) / size shares out the places by the Sainte-Lague method.
    return np.lexsort((keys, (rank_in_class(keys, labels) + 0.5) / class_sizes[labels]))


def comes_class_by_class(labels: np.ndarray) -> bool:
    """Whether each class's examples are all together, as in a folder of images."""
    return bool(np.count_nonzero(np.diff(labels)) < len(np.unique(labels)))


def rank_in_class(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, labels))
    ranks = np.empty(len(keys), "int64")
    ranks[order] = np.arange(len(keys)) - np.searchsorted(labels[order], labels[order])
    return ranks
