"""Checks a model's gradients against what its scores really do."""

import functools
import itertools

import numpy as np
import tensorflow as tf

from swat_tf.attacks import Task
from swat_tf.core import reach
from swat_tf.core.ball import Ball, feature_axes
from swat_tf.data.stream import Examples
from swat_tf.session import Session

_MOST_GROUPS = 32
# A group's gradients disagree if they miss this share of the change in the loss.
_MOST_ERROR = 0.3
# A group whose changes are this small beside the average group's is of no use to an attacker.
_NEGLIGIBLE = 0.1
# Each round cuts the paths into more pieces, for at most this many of the groups that disagree most.
_ROUNDS = ((2, _MOST_GROUPS), (6, 16), (24, 4), (96, 1))


def has_no_gradient(session: Session, chunk: Examples) -> np.ndarray:
    """For each example, whether the loss has no slope at any feature."""
    if not session.has_gradients or not len(chunk.x):
        return np.ones(len(chunk.x), bool)

    def is_flat(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray]:
        return (_measure(session, x, labels, np.zeros_like(x))[3],)

    return session.in_batches("flat", is_flat, chunk.x, chunk.labels)[0]


def disagree_with_differences(session: Session, chunk: Examples, plan_passes: float) -> bool:
    """Whether, for some feature or group of them, the slope fails to add up to the change in the loss.

    Each group moves along a straight path across the budget. The integral of a true gradient along it is the
    difference between its ends, however bent the model is, once the path is cut finely enough. No cutting
    helps a gradient that is missing, misleading or blind to a jump.

    `plan_passes` is what the attacks will cost for an example, beside which this check shows its progress.
    """
    epsilon = np.broadcast_to(session.threat.arrays()[0], session.example_shape)
    movable = np.flatnonzero(session.threat.rules.is_smooth if session.threat.rules else epsilon)
    if not len(movable):
        return False
    groups = np.array_split(movable, min(len(movable), _MOST_GROUPS))
    # The check stays a few percent of the work. Small inputs are all but free, unless each is a query.
    free = min(1024 // epsilon.size, 32) if session.classifier.queries is None else 0
    count = min(len(chunk.x), max(2, min(len(chunk.x) // 100, 8), free))
    x, labels, _ = chunk.rows(np.linspace(0, len(chunk.x) - 1, count).astype(int))
    signs = np.random.default_rng(session.seed).choice(np.array([-1, 1], "float32"), x.shape)
    moves = reach.smooth_reach(session.threat, x) * signs
    calls = itertools.count()

    def errors(group: np.ndarray, pieces: int) -> tuple[float, float]:
        """How much of the change the gradients miss, beyond rounding, and the change itself."""
        share = count * (pieces + 1) / (plan_passes * len(chunk.x))
        session.begin("checking the gradients", min(next(calls) * share, 0.5), min(share, 0.5))
        move = np.zeros_like(moves)
        move.reshape(count, -1)[:, group] = moves.reshape(count, -1)[:, group]
        start, end = (reach.confine(session.threat, x, x + side * move) for side in (-1, 1))
        along = np.linspace(0, 1, pieces + 1, dtype="float32").reshape(-1, *[1] * x.ndim)
        points = np.clip(start + along * (end - start), np.minimum(start, end), np.maximum(start, end))
        points = points.reshape(-1, *x.shape[1:])
        paths = np.broadcast_to(end - start, (pieces + 1, *x.shape)).reshape(points.shape)
        measured = session.in_batches(
            "slopes", functools.partial(_measure, session), points, np.tile(labels, pieces + 1), paths
        )
        loss, slope, largest, _ = (values.reshape(pieces + 1, count) for values in measured)
        change = loss[-1] - loss[0]
        missed = np.abs(change - np.trapezoid(slope, dx=1 / pieces, axis=0))
        rounding = session.graphs.guide.classifier.precision * largest.max(axis=0)
        return np.maximum(missed - rounding, 0).sum(), np.abs(change).sum()

    least = None
    for pieces, most in _ROUNDS:
        groups = groups[:most]
        missed, change = np.transpose([errors(group, pieces) for group in groups])
        least = _NEGLIGIBLE * change.mean() if least is None else least
        excess = missed - np.maximum(_MOST_ERROR * change, least)
        groups = [groups[number] for number in np.argsort(-excess) if excess[number] > 0]
        if not groups:
            return False
    return True


def _measure(
    session: Session, x: np.ndarray, labels: np.ndarray, paths: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The loss, its slope along `paths`, the largest logit's size, and whether there is no slope at all."""
    logits_of = functools.partial(session.graphs.guide.forward, ramps=True)

    def measure(x: tf.Tensor, labels: tf.Tensor, paths: tf.Tensor) -> tuple[tf.Tensor, ...]:
        task = Task(logits_of, Ball(x, "linf", 0.0, -np.inf, np.inf), labels, tf.zeros([2], tf.int32))
        logits, gradient = task.gradient(x)
        return (
            task.objective(logits, labels),
            tf.reduce_sum(gradient * paths, feature_axes(x)),
            tf.reduce_max(tf.abs(logits), axis=1),
            tf.reduce_all(gradient == 0, feature_axes(x)),
        )

    return session.graphs.guide.run("slopes", measure, (x, labels, paths))
