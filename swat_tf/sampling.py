"""The order in which samples are drawn, so that they keep the classes' proportions."""

import numpy as np


def stratified_order(keys: np.ndarray, labels: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """An order in which every prefix has the classes in proportion. Within a class, low `keys` come first."""
    # Taking the least (rank + 1/2) / size shares out the places by the Sainte-Lague method.
    return np.lexsort((keys, (rank_in_class(keys, labels) + 0.5) / class_sizes[labels]))


def rank_in_class(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, labels))
    ranks = np.empty(len(keys), "int64")
    ranks[order] = np.arange(len(keys)) - np.searchsorted(labels[order], labels[order])
    return ranks
