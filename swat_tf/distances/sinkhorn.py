"""The Sinkhorn divergence, in the log domain."""

import math

import tensorflow as tf

from swat_tf.distances.samples import as_samples, same_class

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
