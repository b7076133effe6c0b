"""Distances between two samples, each of shape (count, features), as pure functions.

None takes a root, whose slope is infinite at zero. All but `exact_wasserstein` are differentiable, and run
eagerly, in `tf.function` and under XLA. Given `labels`, one integer per row that holds for both samples, a
distance compares each class only with itself.
"""

from swat_tf.distances.exact import exact_wasserstein
from swat_tf.distances.max_sliced import generalized_sliced_wasserstein, max_sliced_wasserstein
from swat_tf.distances.moments import coral, mmd, paired_squared_distance
from swat_tf.distances.sinkhorn import sinkhorn_divergence
from swat_tf.distances.sliced import random_directions, squared_sliced_wasserstein

__all__ = [
    "coral",
    "exact_wasserstein",
    "generalized_sliced_wasserstein",
    "max_sliced_wasserstein",
    "mmd",
    "paired_squared_distance",
    "random_directions",
    "sinkhorn_divergence",
    "squared_sliced_wasserstein",
]
