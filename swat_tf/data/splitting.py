"""Seeded samples that keep the classes' proportions."""

import numpy as np

from swat_tf.data.containers import Split


def hold_out(split: Split, fraction: float = 0.1, *, seed: int = 0) -> tuple[Split, Split]:
    """Divide `(x, y)` into the rest and a held-out `fraction`, of at least one example each."""
    x, y = split
    if not 0 < fraction < 1:
        raise ValueError(f"The fraction to hold out must be between 0 and 1. Received: {fraction}.")
    if len(y) < 2:
        raise ValueError("There must be at least two examples to hold some out.")
    count = min(max(round(fraction * len(y)), 1), len(y) - 1)
    held, rest = np.split(_stratified_order(y, seed), [count])
    rest.sort()
    return (x[rest], y[rest]), (x[held], y[held])


def subsample(split: Split, count: int | None, *, seed: int = 0) -> Split:
    """At most `count` examples of `(x, y)`. None keeps them all."""
    x, y = split
    if count is None or count >= len(y):
        return split
    if count < 1:
        raise ValueError(f"The number of examples must be at least 1. Received: {count}.")
    chosen = _stratified_order(y, seed)[:count]
    return x[chosen], y[chosen]


def _stratified_order(y: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the examples in which every prefix has the classes in proportion."""
    shuffled = np.random.default_rng(seed).permutation(len(y))
    _, classes, sizes = np.unique(y[shuffled], return_inverse=True, return_counts=True)
    positions = np.empty(len(y))
    positions[np.argsort(classes, kind="stable")] = np.concatenate([(np.arange(n) + 0.5) / n for n in sizes])
    return shuffled[np.argsort(positions, kind="stable")]
