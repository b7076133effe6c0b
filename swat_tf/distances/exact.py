"""Exact optimal transport, as a reference for the others."""

import numpy as np
import tensorflow as tf

from swat_tf.distances.samples import as_samples, same_class


def exact_wasserstein(a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None) -> float:
    """The least mean of ‖a_i − b_j‖² over one-to-one matchings: the squared 2-Wasserstein distance.

    SciPy solves it in time cubic in the count. It runs only eagerly and has no gradient.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    a, b, labels = as_samples(a, b, labels)
    cost = cdist(a.numpy(), b.numpy(), "sqeuclidean")
    if labels is not None:
        cost = np.where(same_class(labels), cost, np.inf)
    return float(cost[linear_sum_assignment(cost)].mean())
