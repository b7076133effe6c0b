"""Tries the options of a threat's choices one at a time, with no gradient."""

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.attacks.loops import Best, loop
from swat_tf.core.objectives import Objective
from swat_tf.core.reach import RuledBall
from swat_tf.core.task import Task

# How many values a sweep tries of a number: with steps, and without, where the gradient does the fine work.
_STEPPED_TRIES, _SMOOTH_TRIES, SMOOTH_LEVELS = 17, 4, 256
# Of one category in a training step. Another step tries others.
_TRAINING_TRIES = 12


def with_best_choices(task: Task) -> Task:
    """The task for a gradient attack: what no gradient reaches is first set to its worst, and held there."""
    ball = task.ball
    if not isinstance(ball, RuledBall) or not ball.rules.is_blind.any():
        return task
    most = _TRAINING_TRIES if task.training and not task.validating else np.inf
    jitter = tf.random.stateless_uniform([], task.seed)
    chosen = swept(task, ball.center, task.objective, jitter, most, only_blind=True).x
    return copy.replace(task, ball=ball.pinned(tf.stop_gradient(chosen)))


def ruled(task: Task) -> RuledBall:
    assert isinstance(task.ball, RuledBall)
    return task.ball


def valued(x: tf.Tensor, value: tf.Tensor) -> Best:
    # A point where the model gives NaN wins, so that the check after the attack reports it.
    return Best(x, tf.where(tf.math.is_nan(value), np.inf, value))


def swept(
    task: Task,
    x: tf.Tensor,
    objective: Objective,
    jitter: Any,
    most: float = np.inf,
    only_blind: bool = False,
) -> Best:
    """Changes one choice at a time, and keeps each change that gains.

    Of too many options it tries the first, the last, and others evenly between, moved by `jitter`.
    """
    ball = ruled(task)
    rules, counts, moves = ball.rules, ball.counts(SMOOTH_LEVELS), []
    for number, choice in enumerate(rules.choices):
        usual = _SMOOTH_TRIES if rules.is_smooth.flat[choice.positions[0]] else _STEPPED_TRIES
        tries = int(min(rules.most_options(choice), most, usual if choice.options is None else np.inf))
        if choice.is_blind or not only_blind:
            moves += [(number, place, tries) for place in range(tries)]
    table = np.array(moves, "float32")

    def visit(x: tf.Tensor) -> Best:
        return valued(x, objective(task.model(x), task.labels))

    def attempt(move: tf.Tensor, best: Best) -> tuple[Any, ...]:
        number, place, tries = tf.unstack(tf.gather(table, move))
        is_chosen = tf.range(counts.shape[1], dtype=tf.float32) == number
        count = tf.reduce_sum(tf.where(is_chosen, counts, 0.0), axis=1)
        inner = 1 + tf.floor(tf.math.divide_no_nan(place - 1 + jitter, tries - 2) * (count - 2))
        spread = tf.where(place == 0, 0.0, tf.where(place == tries - 1, count - 1, inner))
        pick = tf.minimum(tf.where(count <= tries, place, spread), count - 1)
        changed = ball.with_picks(best.x, tf.where(is_chosen, pick[:, None], -1.0), counts)
        return move + 1, best.updated(visit(changed))

    best = loop(lambda move, _: move < len(table), attempt, (0, visit(x)))[1]
    return Best(tf.ensure_shape(best.x, x.shape), best.score)
