"""Auto-PGD: PGD with momentum and a step size that halves when progress stalls."""

import keras
import numpy as np
import tensorflow as tf

from swat_tf.attacks import loops
from swat_tf.attacks.base import Attack
from swat_tf.attacks.loops import Best, State, Visit, best_of_runs, choose, search
from swat_tf.core import objectives
from swat_tf.core.ball import per_example
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task

_LEAST_PROGRESS = {3: 0.15, 5: 0.25, 10: 0.3, 25: 0.4, 45: 0.55, 60: 0.7}


@keras.saving.register_keras_serializable(package="swat_tf")
class APGD(Attack):
    """Auto-PGD (Croce and Hein 2020).

    The step starts at two epsilons. At each checkpoint, an example whose loss has stalled returns to its best
    point and halves its step.

    Args:
        steps: Gradient steps in each run.
        restarts: How many times to run. Each example keeps its best point.
        targets: 0 maximises cross-entropy. Otherwise each restart aims at this many of the nearest wrong
            classes in turn, with the difference of logits ratio, or the margin below four classes.
        give_up: In an evaluation, end a run that is far behind where successful runs are at that step.
    """

    def __init__(
        self, steps: int = 100, *, restarts: int = 1, targets: int = 0, give_up: bool = False
    ) -> None:
        self.steps = whole_number("steps", steps)
        self.restarts = whole_number("restarts", restarts)
        self.targets = whole_number("targets", targets, minimum=0)
        self.give_up = give_up

    @property
    def name(self) -> str:
        return "apgd-t" if self.targets else "apgd-ce"

    @property
    def multi_step(self) -> bool:
        return self.steps >= 5

    def perturb(self, task: Task) -> tf.Tensor:
        return best_of_runs(task, self._run, self.restarts, self.targets)

    def _run(self, task: Task, aim: State) -> Best:
        x, zeros = task.random_start(), tf.zeros_like(aim["clean"])
        state = {
            **aim,
            **dict.fromkeys(("x", "previous_x", "best_x", "best_direction"), x),
            **dict.fromkeys(("loss", "best_loss"), zeros - np.inf),
            "step_size": zeros + 2.0,
            "rises": zeros,
            "progress": zeros,
            "best_at_checkpoint": zeros - np.inf,
        }
        return search(task, self._step, state, self.steps + 1)

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        ball, x = task.ball, state["x"]

        def objective(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            if not self.targets:
                return task.objective(logits, labels)
            aimed = objectives.ratio_toward if logits.shape[-1] >= 4 else objectives.toward
            return aimed(state["target"])(logits, labels)

        logits, gradient = task.gradient(x, objective)
        loss, direction = objective(logits, task.labels), ball.steepest_step(x, gradient)
        improved = loss > state["best_loss"]
        new = {
            **state,
            "loss": loss,
            "progress": loops.progress(state, logits, task.labels, targeted=bool(self.targets)),
            "rises": state["rises"] + tf.cast((loss > state["loss"]) & (number > 0), tf.float32),
            "best_loss": tf.where(improved, loss, state["best_loss"]),
            "best_x": choose(improved, x, state["best_x"]),
            "best_direction": choose(improved, direction, state["best_direction"]),
        }
        interval = tf.gather(_checkpoint_intervals(self.steps), number)
        start, direction, new = tf.cond(
            interval > 0, lambda: _checkpoint(x, direction, new, interval), lambda: (x, direction, new)
        )
        stepped = ball.project(start + per_example(new["step_size"], x) * direction)
        weight = tf.where(number > 0, 0.75, 1.0)
        moved = start + weight * (stepped - start) + (1 - weight) * (start - state["previous_x"])
        # The margin toward a distant class often stays still on any robust model.
        behind = loops.is_behind(new["progress"], number, _LEAST_PROGRESS, even_if_still=bool(self.targets))
        hopeless = behind if self.give_up else None
        return Visit(x, logits, hopeless=hopeless), {**new, "x": ball.project(moved), "previous_x": start}


def _checkpoint(
    x: tf.Tensor, direction: tf.Tensor, state: State, interval: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, State]:
    stalled = (state["rises"] <= 0.75 * interval) | (state["best_loss"] <= state["best_at_checkpoint"])
    changes = {
        "step_size": tf.where(stalled, state["step_size"] / 2, state["step_size"]),
        "rises": tf.zeros_like(state["rises"]),
        # Straight after a halving, only the count of rises can cause another.
        "best_at_checkpoint": tf.where(stalled, -np.inf, state["best_loss"]),
    }
    return (
        choose(stalled, state["best_x"], x),
        choose(stalled, state["best_direction"], direction),
        state | changes,
    )


def _checkpoint_intervals(steps: int) -> np.ndarray:
    """For each step, the length of the interval that ends there, or 0. For 100 steps: 22, 41, 57, 70, ..."""
    intervals = np.zeros(steps + 1, "float32")
    length, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    step = length
    while step <= steps:
        intervals[step] = length
        length = max(length - shrink, shortest)
        step += length
    return intervals
