"""Distances between two samples, each of shape (count, features), as pure functions.

None takes a root, whose slope is infinite at zero. All but `exact_wasserstein` are differentiable, and run
eagerly, in `tf.function` and under XLA. Given `labels`, one integer per row that holds for both samples, a
distance compares each class only with itself.
"""

import functools
import itertools
import math

import numpy as np
import tensorflow as tf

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


def as_samples(
    a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None, *, same_count: bool = True
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Return both samples in one type (float64 if `a` is, else float32), and the labels as int64 (count,)."""
    a, b = tf.convert_to_tensor(a), tf.convert_to_tensor(b)
    for sample in (a, b):
        if not sample.shape.is_compatible_with([None, None]):
            raise ValueError(f"A sample must have shape (count, features). Received: {sample.shape}.")
    axes = slice(0 if same_count or labels is not None else 1, None)
    if not a.shape[axes].is_compatible_with(b.shape[axes]):
        raise ValueError(f"The two samples' shapes must match. Received: {a.shape} and {b.shape}.")
    if labels is not None:
        labels = tf.reshape(tf.cast(labels, tf.int64), [-1])
        if not labels.shape.is_compatible_with(a.shape[:1]):
            raise ValueError(
                f"Expected one integer label for each of {a.shape[0]} rows, not {labels.shape[0]} values. "
                "For one-hot labels, take their argmax."
            )
    dtype = tf.float64 if a.dtype == tf.float64 else tf.float32
    return tf.cast(a, dtype), tf.cast(b, dtype), labels


def same_class(labels: tf.Tensor) -> tf.Tensor:
    """A boolean (count, count) matrix: whether two rows share a label."""
    return tf.equal(labels[:, None], labels[None, :])


def random_directions(count: int, features: int, seed: tf.Tensor) -> tf.Tensor:
    """Draw (count, features) directions, uniform on the unit sphere, from a stateless int32[2] seed."""
    return tf.math.l2_normalize(tf.random.stateless_normal([count, features], seed, alg="philox"), axis=1)


def squared_sliced_wasserstein(
    a: tf.Tensor, b: tf.Tensor, directions: tf.Tensor, labels: tf.Tensor | None = None
) -> tf.Tensor:
    """The mean, over directions w and ranks i, of (sorted(a w)_i − sorted(b w)_i)².

    This is the alignment term of SWAT (Lee et al., 2024), and the square of POT's sliced distance.

    Args:
        a, b: Samples of the same shape (count, features).
        directions: Unit vectors, of shape (any number, features).
        labels: Integers of shape (count,). If given, values are sorted and matched within each class.
    """
    a, b, labels = as_samples(a, b, labels)
    directions = tf.cast(tf.convert_to_tensor(directions), a.dtype)
    if not directions.shape.is_compatible_with([None, *a.shape.with_rank(2)[1:]]):
        raise ValueError(f"`directions` must have shape (count, {a.shape[1]}). Received: {directions.shape}.")
    return tf.reduce_mean(cost_by_direction(a, b, directions, labels))


def cost_by_direction(
    a: tf.Tensor, b: tf.Tensor, directions: tf.Tensor, labels: tf.Tensor | None
) -> tf.Tensor:
    """The squared Wasserstein distance along each direction."""
    projections = tf.concat([tf.matmul(directions, sample, transpose_b=True) for sample in (a, b)], axis=0)
    sorted_a, sorted_b = tf.split(_sort_rows(projections, labels), 2)
    return tf.reduce_mean(tf.square(sorted_a - sorted_b), axis=1)


def _sort_rows(values: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
    """Sort each row by label, then by value, both descending."""
    count = tf.shape(values)[1]
    order = tf.math.top_k(tf.stop_gradient(values), count).indices
    if labels is not None:
        # Integer keys are exact and unique, so this second sort keeps the order within each class.
        size = tf.cast(count, tf.int64)
        keys = tf.gather(labels, order) * size - tf.range(size)
        order = tf.gather(order, tf.math.top_k(keys, count).indices, batch_dims=1)
    return tf.gather(values, order, batch_dims=1)


MAX_MONOMIALS = 200_000  # Enough for degree 3 on 100 classes.


def max_sliced_wasserstein(
    a: tf.Tensor,
    b: tf.Tensor,
    labels: tf.Tensor | None = None,
    *,
    starts: int = 10,
    steps: int = 20,
    seed: tf.Tensor = (0, 0),
) -> tf.Tensor:
    """The largest squared Wasserstein distance along one unit direction (Deshpande et al., 2019).

    The direction is found by gradient ascent on the sphere, so the value is a lower bound on the maximum.
    The gradient holds that direction fixed, which is exact unless two projections tie along it.

    Args:
        a, b: Samples of the same shape (count, features).
        labels: Integers of shape (count,). If given, values are matched within each class.
        starts: Random directions that climb side by side.
        steps: Steps of ascent. The default finds a peak to about 0.005 radians.
        seed: A stateless int32[2] seed for the starts.
    """
    a, b, labels = as_samples(a, b, labels)
    directions = tf.cast(random_directions(starts, tf.shape(a)[1], seed), a.dtype)
    best = _climb(tf.stop_gradient(a), tf.stop_gradient(b), directions, labels, steps)
    return cost_by_direction(a, b, tf.stop_gradient(best), labels)[0]


def generalized_sliced_wasserstein(
    a: tf.Tensor,
    b: tf.Tensor,
    labels: tf.Tensor | None = None,
    *,
    degree: int = 3,
    starts: int = 10,
    steps: int = 20,
    seed: tf.Tensor = (0, 0),
) -> tf.Tensor:
    """The max-sliced distance along a homogeneous polynomial instead of a line (Kolouri et al., 2019).

    A row x projects to θ · (x's monomials of an odd `degree`), and the unit vector θ is optimised.
    The value grows as the samples' scale to the power 2 × degree, so it needs a small weight in a loss.
    The other arguments are those of `max_sliced_wasserstein`.
    """
    check_degree(degree)
    a, b, labels = as_samples(a, b, labels)
    features = a.shape[1]
    if math.comb(features + degree - 1, degree) > MAX_MONOMIALS:
        raise ValueError(
            f"{features} features have over {MAX_MONOMIALS:,} monomials of degree {degree}. "
            "Use a lower degree, or the max-sliced distance."
        )
    factors = np.array(list(itertools.combinations_with_replacement(range(features), degree))).T
    a, b = (functools.reduce(tf.multiply, [tf.gather(x, f, axis=1) for f in factors]) for x in (a, b))
    return max_sliced_wasserstein(a, b, labels, starts=starts, steps=steps, seed=seed)


def check_degree(degree: int) -> None:
    if degree < 1 or degree % 2 != 1:
        raise ValueError(f"`degree` must be odd and positive, or x and −x look alike. Received: {degree}.")


def _climb(
    a: tf.Tensor, b: tf.Tensor, directions: tf.Tensor, labels: tf.Tensor | None, steps: int
) -> tf.Tensor:
    """The best direction met on the way up, of shape (1, features)."""
    # The answer doesn't depend on the scale, and squares of polynomial gradients would overflow.
    scale = tf.reduce_max(tf.maximum(tf.abs(a), tf.abs(b)))
    a, b = tf.math.divide_no_nan(a, scale), tf.math.divide_no_nan(b, scale)
    # Tangents of the angles by which a direction turns. More steps end on a finer turn.
    turns = tf.constant(np.geomspace(0.6, 2 / (steps + 2) ** 2, steps + 1), a.dtype)

    def ascend(step: tf.Tensor, current: tf.Tensor, best: tf.Tensor, best_cost: tf.Tensor) -> tuple:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(current)
            cost = cost_by_direction(a, b, current, labels)
        gradient = tape.gradient(cost, current)
        tangent = gradient - current * tf.reduce_sum(gradient * current, axis=1, keepdims=True)
        moved = current + tf.gather(turns, step) * tf.math.l2_normalize(tangent, axis=1, epsilon=1e-30)
        best = tf.where((cost > best_cost)[:, None], current, best)
        following = (tf.math.l2_normalize(moved, axis=1), best, tf.maximum(cost, best_cost))
        shapes = (current.shape, current.shape, best_cost.shape)
        return step + 1, *tf.nest.map_structure(tf.ensure_shape, following, shapes)

    _, _, best, best_cost = tf.while_loop(
        lambda step, *_: step <= steps,
        ascend,
        (tf.constant(0), directions, directions, tf.zeros_like(directions[:, 0])),
        maximum_iterations=steps + 1,
    )
    return tf.gather(best, tf.argmax(best_cost))[None]


FORMS = ("transport", "entropic")


def sinkhorn_divergence(
    a: tf.Tensor,
    b: tf.Tensor,
    regularization: float = 1.0,
    *,
    labels: tf.Tensor | None = None,
    form: str = "transport",
    sweeps: int = 50,
) -> tf.Tensor:
    """T(a, b) − T(a, a)/2 − T(b, b)/2, where T is entropic optimal transport at the cost C = ‖a_i − b_j‖².

    Args:
        a, b: Samples of shape (count, features). Without labels, the counts may differ.
        regularization: The temperature t, in the units of the cost.
        labels: Integers of shape (count,). If given, no mass moves between classes.
        form: With P the entropic plan, "transport" is T = ⟨P, C⟩, as in Sinkhorn adversarial training
            (Bouniot et al., 2020). "entropic" adds t KL(P ‖ uniform), as in Feydy et al. (2019). Only that
            form is proved non-negative, and only once converged.
        sweeps: Sinkhorn iterations. The gradient passes through all of them. SAT's authors stop once the
            potentials barely move; here all run, which keeps the value smooth and the graph's size fixed.
            Fifty may not converge when costs are far above t.
    """
    check_options(regularization, form, sweeps)
    a, b, labels = as_samples(a, b, labels, same_count=False)
    between, within_a, within_b = (
        _transport(_squared_distances(x, y) / regularization, labels, form, sweeps)
        for x, y in ((a, b), (a, a), (b, b))
    )
    return regularization * (between - (within_a + within_b) / 2)


def check_options(regularization: float, form: str, sweeps: int) -> None:
    if not 0 < regularization < math.inf:
        raise ValueError(f"`regularization` must be positive and finite. Received: {regularization}.")
    if form not in FORMS:
        raise ValueError(f"`form` must be one of {FORMS}. Received: {form!r}.")
    if sweeps < 1:
        raise ValueError(f"`sweeps` must be at least 1. Received: {sweeps}.")


def _squared_distances(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    # In float32 this expansion would cancel to noise for close points far from the origin.
    x, y = tf.cast(a, tf.float64), tf.cast(b, tf.float64)
    norms = tf.reduce_sum(tf.square(x), axis=1)[:, None] + tf.reduce_sum(tf.square(y), axis=1)
    return tf.cast(norms - 2 * tf.matmul(x, y, transpose_b=True), a.dtype)


def _transport(cost: tf.Tensor, labels: tf.Tensor | None, form: str, sweeps: int) -> tf.Tensor:
    """T at a temperature of 1. The entropic form is short of a constant that cancels in the divergence."""
    log_kernel = -cost if labels is None else tf.where(same_class(labels), -cost, -math.inf)
    rows, columns = tf.unstack(tf.cast(tf.shape(cost), cost.dtype))
    log_rows, log_columns = tf.math.log(rows), tf.math.log(columns)

    def sweep(_: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        u = -log_rows - tf.reduce_logsumexp(log_kernel + v, axis=1, keepdims=True)
        return u, -log_columns - tf.reduce_logsumexp(log_kernel + u, axis=0, keepdims=True)

    start = (tf.zeros_like(cost[:, :1]), tf.zeros_like(cost[:1]))
    u, v = tf.while_loop(lambda *_: True, sweep, start, maximum_iterations=sweeps)
    if form == "entropic":
        return tf.reduce_mean(u) + tf.reduce_mean(v)
    # This is exp(u + v − cost), in a form that rounding cannot push above the column's mass.
    plan = tf.nn.softmax(log_kernel + u, axis=0) / columns
    return tf.reduce_sum(plan * cost)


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


def paired_squared_distance(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The mean of (a − b)² over rows and features: logit pairing (Kannan et al., 2018)."""
    a, b, _ = as_samples(a, b)
    return tf.reduce_mean(tf.square(a - b))


def mmd(a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
    """The mean over features of |mean(a) − mean(b)|: the linear MMD of ATDA (Song et al., 2019).

    With labels, the average of that over the classes, weighted by their sizes.
    """
    a, b, labels = as_samples(a, b, labels, same_count=False)
    return tf.reduce_mean(tf.abs(_means(a, labels) - _means(b, labels)))


def coral(a: tf.Tensor, b: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
    """The mean entry of |G(a) − G(b)|, where G(x) = Σ_i (x_i − mean)(x_i − mean)ᵀ, as in ATDA.

    As in its authors' code (Song et al., 2019), G is not divided by the count, so the value grows with the
    batch. With labels, the sum of that over the classes, which takes count × features² of memory.
    """
    a, b, labels = as_samples(a, b, labels, same_count=False)
    a, b = a - _means(a, labels), b - _means(b, labels)
    if labels is None:
        return tf.reduce_mean(tf.abs(tf.matmul(a, a, transpose_a=True) - tf.matmul(b, b, transpose_a=True)))
    products = a[:, :, None] * a[:, None, :] - b[:, :, None] * b[:, None, :]
    # Each row holds its class's difference over the class's size, so the sum counts every class once.
    shares = _means(tf.reshape(products, [tf.shape(a)[0], -1]), labels)
    return tf.reduce_sum(tf.reduce_mean(tf.abs(shares), axis=1))


def _means(x: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
    """The mean row, or with labels, each row's class mean."""
    if labels is None:
        return tf.reduce_mean(x, axis=0, keepdims=True)
    members = tf.cast(same_class(labels), x.dtype)
    return tf.matmul(members, x) / tf.reduce_sum(members, axis=1, keepdims=True)
