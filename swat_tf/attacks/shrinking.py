"""Targeted PGD that starts in a larger ball."""

import copy
import math

import keras
import tensorflow as tf

from swat_tf.attacks import loops
from swat_tf.attacks.base import Attack
from swat_tf.attacks.descent import advance
from swat_tf.attacks.loops import State, Visit, best_of_runs
from swat_tf.core import objectives
from swat_tf.core.ball import per_example
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task

# In epsilons. An L2 budget spread over many features barely moves any, so it must start further out.
_FIRST_RADIUS = {"linf": 2.0, "l2": 8.0}
_SHRINKING_SHARE = 0.6
# The share of the clean margin that a run must have closed where it now is: after two steps, in the wide
# ball, and within the budget. What is far from a mistake in the wide ball stays so as that shrinks.
_LEAST_EARLY, _LEAST_WIDE, _LEAST_WITHIN = 0.5, 0.75, 0.5


@keras.saving.register_keras_serializable(package="swat_tf")
class ShrinkingPGD(Attack):
    """Targeted PGD from a random point in a larger ball, which shrinks to the budget as the steps shorten.

    Adversarial training can leave the loss flat around an example and steep just beyond epsilon. Like FAB,
    this finds a mistake outside and carries it in, but it takes fewer and cheaper steps.

    Args:
        steps: Gradient steps toward each target. The last 40% are within the budget.
        targets: How many of the nearest wrong classes to aim at.
        give_up: In an evaluation, end a run that is far behind where successful runs are at that step.
    """

    open_settings = ("steps", "targets")

    def __init__(self, steps: int = 40, *, targets: int = 3, give_up: bool = False) -> None:
        self.steps = whole_number("steps", steps)
        self.targets = whole_number("targets", targets)
        self.give_up = give_up

    @property
    def name(self) -> str:
        return "shrinking-pgd"

    @property
    def multi_step(self) -> bool:
        return self.steps >= 10

    def perturb(self, task: Task) -> tf.Tensor:
        return best_of_runs(task, self._start, self._step, self.steps + 1, 1, self.targets)

    def _start(self, task: Task, aim: State) -> State:
        start, zeros = self._widened(task, tf.constant(0.0)).random_start(), tf.zeros_like(aim["clean"])
        return {**aim, "x": start, "progress": zeros, "closed": zeros}

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        x, step, objective = state["x"], tf.cast(number, tf.float32), objectives.toward(state["target"])
        step_size = per_example(0.05 + 0.95 * (1 + tf.cos(math.pi * self._share(step))) / 2, x)
        logits, moved = advance(self._widened(task, step + 1), x, step_size, objective)
        left, closed = (
            self._shrinking_left(step),
            loops.closed(objective(logits, task.labels), state["clean"]),
        )
        progress = tf.maximum(state["progress"], closed)
        least = _LEAST_WITHIN + (_LEAST_WIDE - _LEAST_WITHIN) * tf.minimum(2 * left, 1.0)
        # Long steps zigzag, so the better of two visits counts.
        behind = tf.maximum(closed, state["closed"]) < tf.where(number < 4, _LEAST_EARLY, least)
        hopeless = behind & (number >= 2) & (progress > loops.STILL) if self.give_up else None
        visit = Visit(x, logits, counts=left == 0, hopeless=hopeless)
        return visit, {**state, "x": moved, "progress": progress, "closed": closed}

    def _share(self, step: tf.Tensor) -> tf.Tensor:
        return step / tf.cast(self.steps, tf.float32)

    def _shrinking_left(self, step: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(1 - self._share(step) / _SHRINKING_SHARE)

    def _widened(self, task: Task, step: tf.Tensor) -> Task:
        radius = _FIRST_RADIUS[task.ball.norm] ** self._shrinking_left(step)
        return copy.replace(task, ball=task.ball.widened(radius))
