"""Searches over categories and whole steps, which a gradient can't follow and rounding would miss."""

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.attacks.base import Attack
from swat_tf.attacks.descent import advance
from swat_tf.attacks.loops import Best, State, Visit, best_of_runs, loop, search
from swat_tf.attacks.sweeps import SMOOTH_LEVELS, ruled, swept, valued
from swat_tf.core import objectives
from swat_tf.core.objectives import Objective
from swat_tf.core.task import Task

_SWEEPS, _CLIMBING_STEPS, _LEAST_GAIN = 6, 12, 0.01


class EveryChoice(Attack):
    """Tries every combination of an example's choices, if there are at most `queries`.

    A number without steps is tried at both ends of its range.
    """

    uses_gradients, makes_choices = False, True

    def __init__(self, queries: int) -> None:
        self.queries = queries

    @property
    def name(self) -> str:
        return "every-choice"

    def perturb(self, task: Task) -> tf.Tensor:
        counts = ruled(task).counts(2)
        totals = tf.reduce_prod(counts, axis=1)
        totals = tf.where(totals <= self.queries, totals, 1.0)
        strides = tf.minimum(tf.math.cumprod(counts, axis=1, exclusive=True), float(self.queries))
        state = {"counts": counts, "totals": totals, "strides": strides}
        found = search(task, self._step, state, tf.cast(tf.reduce_max(totals), tf.int32))
        return tf.ensure_shape(found.x, task.ball.center.shape)

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        counts, place = state["counts"], tf.cast(number, tf.float32)
        x = ruled(task).with_picks(task.ball.center, place // state["strides"] % counts, counts)
        return Visit(x, task.model(x), hopeless=place + 1 >= state["totals"]), state


class ChoiceSearch(Attack):
    """Local search from random choices: gradient steps on the numbers, then each option of each choice.

    It repeats the two until they gain nothing, toward each of the nearest `targets` wrong classes. It works
    without gradients too.
    """

    uses_gradients, makes_choices = False, True

    def __init__(self, restarts: int, targets: int) -> None:
        self.restarts, self.targets = restarts, targets

    @property
    def name(self) -> str:
        return "choice-search"

    def perturb(self, task: Task) -> tf.Tensor:
        return best_of_runs(task, self._start, self._step, _SWEEPS, self.restarts, self.targets)

    def _start(self, task: Task, aim: State) -> State:
        ball, zeros = ruled(task), tf.zeros_like(aim["clean"])
        counts = ball.counts(SMOOTH_LEVELS)
        # All examples share the draws, so that no result depends on the batching.
        draws = tf.random.stateless_uniform([counts.shape[1] + 1], task.reseeded(0).seed)
        picks = tf.minimum(tf.floor(draws[1:] * counts), counts - 1)
        x = ball.with_picks(ball.as_seen(task.random_start()), picks, counts)
        return {"target": aim["target"], "x": x, "value": zeros - np.inf, "jitter": zeros + draws[0]}

    def _step(self, task: Task, _: tf.Tensor, state: State) -> tuple[Visit, State]:
        x, objective = state["x"], objectives.toward(state["target"])
        if ruled(task).rules.needs_gradient:
            x = _climbed(copy.replace(task, ball=ruled(task).pinned(x)), x, objective)
        x, value = swept(task, x, objective, state["jitter"])
        is_stuck = value - state["value"] <= _LEAST_GAIN * tf.abs(value)
        changes = {"x": x, "value": value, "jitter": (state["jitter"] + 0.382) % 1}
        return Visit(x, task.model(x), hopeless=is_stuck), state | changes


def _climbed(task: Task, x: tf.Tensor, objective: Objective) -> tf.Tensor:
    """The best point of some gradient steps that shrink from the width of the ball."""

    def climb(number: tf.Tensor, x: tf.Tensor, best: Best) -> tuple[Any, ...]:
        logits, moved = advance(task, x, 2 * 0.7**number, objective)
        return number + 1, moved, best.updated(valued(task.ball.as_seen(x), objective(logits, task.labels)))

    nothing = Best(x, tf.fill(tf.shape(task.labels), -np.inf))
    return loop(lambda number, *_: number < _CLIMBING_STEPS, climb, (0.0, x, nothing))[2].x
