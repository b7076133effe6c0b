"""Targeted PGD that starts in a larger ball."""

import copy
import math

import keras
import tensorflow as tf

from swat_tf.attacks import loops
from swat_tf.attacks.base import Attack
from swat_tf.attacks.descent import advance
from swat_tf.attacks.loops import Best, State, Visit, best_of_runs, search
from swat_tf.core import objectives
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task

# In epsilons. An L2 budget spread over many features barely moves any, so it must start further out.
_FIRST_RADIUS = {"linf": 2.0, "l2": 8.0}
_SHRINKING_SHARE = 0.6
_LEAST_PROGRESS = {4: 0.45, 12: 0.6}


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
        return best_of_runs(task, self._run, 1, self.targets)

    def _run(self, task: Task, aim: State) -> Best:
        start = self._widened(task, tf.constant(0.0)).random_start()
        state = {**aim, "x": start, "progress": tf.zeros_like(aim["clean"])}
        return search(task, self._step, state, self.steps + 1)

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        step = tf.cast(number, tf.float32)
        wider = self._widened(task, step + 1)
        step_size = 0.05 + 0.95 * (1 + tf.cos(math.pi * step / self.steps)) / 2
        logits, moved = advance(wider, state["x"], step_size, objectives.toward(state["target"]))
        progress = loops.progress(state, logits, task.labels, targeted=True)
        hopeless = loops.is_behind(progress, number, _LEAST_PROGRESS) if self.give_up else None
        visit = Visit(state["x"], logits, counts=self._shrinking_left(step) == 0, hopeless=hopeless)
        return visit, {**state, "x": moved, "progress": progress}

    def _shrinking_left(self, step: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(1 - step / (_SHRINKING_SHARE * self.steps))

    def _widened(self, task: Task, step: tf.Tensor) -> Task:
        radius = _FIRST_RADIUS[task.ball.norm] ** self._shrinking_left(step)
        return copy.replace(task, ball=task.ball.scaled(radius))
