"""FGSM and PGD, which share one step."""

from typing import Any

import keras
import tensorflow as tf

from swat_tf.attacks.base import Attack
from swat_tf.attacks.loops import State, Visit, best_of_runs
from swat_tf.core.checks import positive_number, whole_number
from swat_tf.core.objectives import Objective, toward
from swat_tf.core.task import Task


def advance(
    task: Task, x: tf.Tensor, step_size: Any, objective: Objective | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The logits at `x`, and the point one projected steepest step further on."""
    logits, gradient = task.gradient(x, objective)
    return logits, task.ball.project(x + step_size * task.ball.steepest_step(x, gradient))


def descend(task: Task, start: tf.Tensor, steps: Any, step_size: Any) -> tf.Tensor:
    """Takes projected steepest steps, each `step_size` epsilons long. Both numbers may be tensors."""

    def step(x: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(advance(task, x, step_size)[1], start.shape)

    if isinstance(steps, int) and steps == 1:
        return step(start)
    return tf.while_loop(lambda i, _: i < steps, lambda i, x: (i + 1, step(x)), (0, start))[1]


@keras.saving.register_keras_serializable(package="swat_tf")
class PGD(Attack):
    """Projected gradient descent (Madry et al. 2018): x <- project(x + step * steepest direction).

    Args:
        steps: Gradient steps in each run.
        step_size: In epsilons. Defaults to 2.5 / steps, and at least 0.1.
        random_start: Start from a uniform draw in the ball, rather than from the clean example.
        restarts: How many times to run. Each example keeps its best point.
        targets: 0 maximises cross-entropy. Otherwise each restart aims at this many of the nearest wrong
            classes in turn, and maximises the margin z_target - z_true (Gowal et al. 2019).

    Example:
        adversarial = PGD(steps=20).generate(model, x, y, epsilon=0.1)
    """

    def __init__(
        self,
        steps: int = 20,
        *,
        step_size: float | None = None,
        random_start: bool = True,
        restarts: int = 1,
        targets: int = 0,
    ) -> None:
        self.steps = whole_number("steps", steps)
        self.step_size = None if step_size is None else positive_number("step_size", step_size)
        self.random_start = random_start
        self.restarts = whole_number("restarts", restarts)
        self.targets = whole_number("targets", targets, minimum=0)

    @property
    def name(self) -> str:
        return super().name + ("-t" if self.targets else "")

    @property
    def multi_step(self) -> bool:
        # A few steps, or steps that can't reach the edge of the ball, say no more than FGSM does.
        return self.steps >= 5 and self.steps * self._step_size >= 1

    @property
    def _step_size(self) -> float:
        return self.step_size or max(2.5 / self.steps, 0.1)

    def perturb(self, task: Task) -> tf.Tensor:
        if self.restarts == 1 and not self.targets and (task.training or self.steps == 1):
            return descend(task, self._first_point(task), self.steps, self._step_size)
        return best_of_runs(task, self._start, self._step, self.steps + 1, self.restarts, self.targets)

    def _first_point(self, task: Task) -> tf.Tensor:
        return task.random_start() if self.random_start else task.ball.center

    def _start(self, task: Task, aim: State) -> State:
        # A graph drops the clean pass behind `aim` if nothing reads it.
        return {"x": self._first_point(task)} | ({"target": aim["target"]} if self.targets else {})

    def _step(self, task: Task, _: tf.Tensor, state: State) -> tuple[Visit, State]:
        objective = toward(state["target"]) if self.targets else None
        logits, moved = advance(task, state["x"], self._step_size, objective)
        return Visit(state["x"], logits), {**state, "x": moved}


@keras.saving.register_keras_serializable(package="swat_tf")
class FGSM(PGD):
    """The fast gradient sign method (Goodfellow et al. 2015): one steepest step on cross-entropy.

    Args:
        step_size: In epsilons.
        random_start: Start from a uniform draw in the ball (Wong et al. 2020).
    """

    def __init__(self, *, step_size: float = 1.0, random_start: bool = False) -> None:
        super().__init__(1, step_size=step_size, random_start=random_start)
