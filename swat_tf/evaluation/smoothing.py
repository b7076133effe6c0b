"""Certificates by randomized smoothing (Cohen et al. 2019)."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import LoadOptions
from swat_tf.classifiers.traces import NOT_FINITE
from swat_tf.core import seeds
from swat_tf.core.checks import positive_number, refuse, whole_number
from swat_tf.core.progress import Progress
from swat_tf.core.threat import only_l2
from swat_tf.data.stream import Examples
from swat_tf.results import Certification
from swat_tf.results.certification import ABSTAINED
from swat_tf.session import Columns, Options, Session, default_batch_size
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED

_EXAMPLES_PER_NOISE = 16


def certify(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sigma: float,
    draws: int = 100_000,
    selection_draws: int = 100,
    alpha: float = 0.001,
    norm: str | None = None,
    bounds: Any = RECORDED,
    keep_examples: bool = False,
    batch_size: int | None = None,
    max_examples: int | None = None,
    seed: int | None = 0,
    class_names: Sequence[str] | None = None,
    directory: Location | None = None,
    progress: Progress | None = None,
    unseen: bool = False,
    **loading: Unpack[LoadOptions],
) -> Certification:
    """Certifies an L2 radius for each example, for the model's majority vote under Gaussian noise.

    The radius is sigma * inverse normal CDF of p, where p is the Clopper-Pearson lower bound on how often the
    chosen class wins. Below a half, the vote abstains. The noise is not clipped to the bounds.

    Args:
        sigma: The noise's standard deviation, in the units of the input. Train with the same noise.
        draws: Noisy copies of each example for the bound.
        selection_draws: Other noisy copies, which choose the class.
        alpha: The chance that any one certificate is wrong.
        keep_examples: Has no effect: certification makes no examples.
        norm: Can only be `"l2"`.

    The other arguments are those of `evaluate`. No gradients are needed.
    """
    norm = only_l2(norm, "smoothing with Gaussian noise certifies L2 radii.")
    refuse(loading, "epsilon", because="each example gets its own radius. Use `result.accuracy_at(radius)`.")
    refuse(loading, "attacks", "transfer_from", "gradient_samples", because="`certify` runs no attack.")
    sigma, draws = positive_number("sigma", sigma), whole_number("draws", draws)
    selection_draws, alpha = whole_number("selection_draws", selection_draws), positive_number("alpha", alpha)
    if alpha >= 1 or draws >= 2**31:
        raise ValueError(f"`alpha` must be below 1, and `draws` below 2**31. Received: {alpha} and {draws}.")
    if draws <= -math.log2(alpha):
        raise ValueError(
            f"With {draws} draws and alpha {alpha:g}, even a unanimous vote abstains, so nothing can be "
            f"certified. `draws` must be at least {math.floor(-math.log2(alpha)) + 1}; thousands are usual."
        )
    settings: dict[str, Any] = {"sigma": sigma, "draws": draws, "alpha": alpha}
    identity, columns = {**settings, "selection_draws": selection_draws}, Columns()
    options = Options(
        norm, bounds, batch_size, max_examples, seed, class_names, directory, progress, unseen, loading
    )
    with Session("certification", model, x, y, 0.0, identity, options) as session:
        session.refuse_packed("`certify` adds noise to every feature of one array.")
        for chunk in session.chunks():
            session.threat.check_units(chunk.x, "sigma", sigma)
            chosen = _votes(session, chunk, sigma, selection_draws, stream=0).argmax(axis=1)
            session.begin("noisy draws")
            wins = _votes(session, chunk, sigma, draws, stream=1)[np.arange(len(chosen)), chosen]
            radii = sigma * radius_in_sigmas(wins, draws, alpha)
            predictions = np.where(radii > 0, chosen, ABSTAINED)
            columns.add(labels=chunk.labels, indices=chunk.indices, predictions=predictions, radii=radii)
    return Certification(**session.facts(), **columns.joined(), **settings)


def radius_in_sigmas(wins: np.ndarray, draws: int, alpha: float) -> np.ndarray:
    """The inverse normal CDF of the one-sided Clopper-Pearson lower bound, or 0 below a half."""
    hits = np.maximum(wins, 1).astype("float64")
    quantile = _beta_quantile()(*map(tf.constant, (hits, draws - hits + 1, np.float64(alpha))))
    return tf.math.ndtri(np.maximum(np.where(wins > 0, quantile, 0.0), 0.5)).numpy()


@functools.cache
def _beta_quantile() -> Any:
    """One graph for all sizes. Called eagerly, it would be traced again for each, with warnings."""
    import tensorflow_probability as tfp

    specs = [tf.TensorSpec(shape, tf.float64) for shape in ([None], [None], [])]
    return tf.function(tfp.math.betaincinv, autograph=False).get_concrete_function(*specs)


def _votes(session: Session, chunk: Examples, sigma: float, draws: int, stream: int) -> np.ndarray:
    """How often each class is strictly ahead, with shape (examples, classes)."""
    shape, classifier = session.example_shape, session.classifier
    # Noise is made a block at a time. The block's size is fixed, so that the draws don't depend on batching.
    block = default_batch_size(shape)

    def count(x: tf.Tensor, indices: tf.Tensor, seed: tf.Tensor, sigma: tf.Tensor, draws: tf.Tensor) -> Any:
        # A batch holds a piece of one example's block, or the whole blocks of several.
        batch, together = min(session.batch_size, block), max(session.batch_size // block, 1)

        # Making noise costs half as much as a small model. So examples share it, each flipping its own
        # random set of signs: that is still exactly Gaussian, and keeps their errors from moving together.
        def own_signs(index: tf.Tensor) -> tf.Tensor:
            return tf.where(
                tf.random.stateless_uniform(shape, seeds.fold(seed, 0, index)) < 0.5, -sigma, sigma
            )

        signs = tf.map_fn(own_signs, indices, fn_output_signature=tf.float32)

        def add_block(start: tf.Tensor, votes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            size = tf.minimum(block, draws - start)
            noise = tf.random.stateless_normal([size, math.prod(shape)], seeds.fold(seed, 1, start))
            pieces = (size + batch - 1) // batch

            def add_batch(number: tf.Tensor, votes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                row, first = number // pieces * together, number % pieces * batch
                rows = tf.range(row, tf.minimum(row + together, tf.shape(x)[0]))
                own, center = (
                    tf.reshape(tf.gather(each, rows), [-1, 1, math.prod(shape)]) for each in (signs, x)
                )
                noisy = tf.reshape(noise[first : first + batch] * own + center, [-1, *shape])
                logits = session.goal.decided(classifier.logits(noisy, ramps=False))
                won = _count_winners(tf.reshape(logits, [tf.size(rows), -1, classifier.num_classes]))
                return number + 1, tf.tensor_scatter_nd_add(votes, rows[:, None], won)

            end = pieces * ((tf.shape(x)[0] + together - 1) // together)
            return start + size, tf.while_loop(
                lambda n, _: n < end, add_batch, (0, votes), parallel_iterations=2
            )[1]

        votes = tf.zeros([tf.shape(x)[0], classifier.num_classes], tf.float64)
        return (
            tf.while_loop(lambda start, _: start < draws, add_block, (0, votes), parallel_iterations=1)[1],
        )

    shared = (np.array([session.seed, stream], "int32"), np.array(sigma, "float32"), np.array(draws, "int32"))

    def compute(*examples: np.ndarray) -> tuple[np.ndarray, ...]:
        answer = session.graphs.run(("votes", session.batch_size), count, examples, *shared)
        if np.isnan(answer[0]).any():
            raise ValueError(f"{NOT_FINITE} Certification adds noise that reaches outside the bounds.")
        return answer

    size = max(_EXAMPLES_PER_NOISE, session.batch_size // block)
    return session.in_batches(("votes", stream), compute, chunk.x, chunk.indices, size=size)[0]


def _count_winners(logits: tf.Tensor) -> tf.Tensor:
    """Votes by example and class, of logits by example and draw. A tie gives none, and NaN gives NaN."""
    top = tf.cast(logits >= tf.reduce_max(logits, axis=2, keepdims=True), tf.float32)
    votes = top * tf.cast(tf.reduce_sum(top, axis=2, keepdims=True) == 1, tf.float32)
    finite = tf.math.is_finite(tf.reduce_sum(logits))
    return tf.cast(tf.where(finite, tf.reduce_sum(votes, axis=1), np.nan), tf.float64)
