"""Auto-PGD: PGD with momentum and a step size that halves when progress stalls."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.attacks import loops
from swat_tf.attacks.base import Attack
from swat_tf.attacks.loops import State, Visit, best_of_runs, choose
from swat_tf.core import objectives
from swat_tf.core.ball import example_sum, per_example
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task

_LEAST_PROGRESS = {3: 0.15, 5: 0.25, 10: 0.3, 25: 0.4, 45: 0.55, 60: 0.7}
# How many times the gain that its gradient promises a run may still make, unless it has come very near.
_MOST_SURPRISE, _VERY_NEAR = {0: 5.0, 5: 3.0, 15: 2.0, 25: 1.0}, 0.9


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
        give_up: In an evaluation, end a run that is far behind where successful runs are at that step, or
            that has settled short of a mistake.
    """

    open_settings = ("steps", "targets")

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
        step = functools.partial(self._step, _checkpoint_intervals(self.steps))
        return best_of_runs(task, self._start, step, self.steps + 1, self.restarts, self.targets)

    def _start(self, task: Task, aim: State) -> State:
        x, zeros = task.random_start(), tf.zeros_like(aim["clean"])
        return {
            **aim,
            **dict.fromkeys(("x", "previous_x", "best_x", "best_direction"), x),
            **dict.fromkeys(("loss", "best_loss", "best_at_checkpoint", "promise"), zeros - np.inf),
            "step_size": zeros + 2.0,
            "rises": zeros,
            "progress": zeros,
        }

    def _step(self, intervals: tf.Tensor, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        ball, x, targeted = task.ball, state["x"], tf.greater(self.targets, 0)

        def objective(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            aimed = objectives.ratio_toward if logits.shape[-1] >= 4 else objectives.toward
            return tf.where(targeted, aimed(state["target"])(logits, labels), task.objective(logits, labels))

        logits, gradient = task.gradient(x, objective)
        loss, steepest = objective(logits, task.labels), ball.steepest_step(x, gradient)
        aims = (objectives.toward(state["target"]), objectives.margin)
        margin = tf.where(targeted, *(aim(logits, task.labels) for aim in aims))
        improved = loss > state["best_loss"]
        new = {
            **state,
            "loss": loss,
            "progress": tf.maximum(state["progress"], loops.closed(margin, state["clean"])),
            "rises": state["rises"] + tf.cast((loss > state["loss"]) & (number > 0), tf.float32),
            "best_loss": tf.where(improved, loss, state["best_loss"]),
            "best_x": choose(improved, x, state["best_x"]),
            "best_direction": choose(improved, steepest, state["best_direction"]),
        }
        interval = tf.gather(intervals, number)
        start, direction, new = _checkpoint(x, steepest, new, interval)
        stepped = ball.project(start + per_example(new["step_size"], x) * direction)
        weight = per_example(tf.where(number > 0, 0.75, 1.0), x)
        moved = start + weight * (stepped - start) + (1 - weight) * (start - state["previous_x"])
        hopeless = None
        if self.give_up:
            # What the best point of the ball would add, were the loss linear. A mistake is above 0.
            gain = tf.reshape(example_sum(gradient * (ball.clip_to_bounds(ball.center + steepest) - x)), [-1])
            # A run that falls from its best is jumping between plateaus, whatever its gradient says.
            gain = tf.maximum(gain, new["best_loss"] - loss)
            new["promise"] = new["best_loss"] + loops.at_step(_MOST_SURPRISE, number) * gain
            settled = (tf.maximum(new["promise"], state["promise"]) < 0) & (new["progress"] < _VERY_NEAR)
            behind = loops.is_behind(new["progress"], number, _LEAST_PROGRESS)
            # The margin toward a distant class often stays still on any robust model.
            hopeless = (behind | settled) & (number > 0) & (targeted | (new["progress"] > loops.STILL))
        return Visit(x, logits, hopeless=hopeless), {**new, "x": ball.project(moved), "previous_x": start}


def _checkpoint(
    x: tf.Tensor, direction: tf.Tensor, state: State, interval: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, State]:
    due = interval > 0
    stalled = (state["rises"] <= 0.75 * interval) | (state["best_loss"] <= state["best_at_checkpoint"])
    stalled &= due
    # Straight after a halving, only the count of rises can cause another.
    best_loss = tf.where(stalled, -np.inf, state["best_loss"])
    changes = {
        "step_size": tf.where(stalled, state["step_size"] / 2, state["step_size"]),
        "rises": tf.where(due, 0.0, state["rises"]),
        "best_at_checkpoint": tf.where(due, best_loss, state["best_at_checkpoint"]),
    }
    return (
        choose(stalled, state["best_x"], x),
        choose(stalled, state["best_direction"], direction),
        state | changes,
    )


def _checkpoint_intervals(steps: Any) -> tf.Tensor:
    """For each step, the length of the interval that ends there, or 0. For 100 steps: 22, 41, 57, 70, ..."""
    first, shrink, shortest = tf.unstack(tf.maximum(tf.multiply(steps, [22, 3, 6]) // 100, 1))
    lengths = tf.maximum(first - shrink * tf.range(steps), shortest)
    ends = tf.minimum(tf.cumsum(lengths), steps + 1)
    return tf.math.unsorted_segment_sum(tf.cast(lengths, tf.float32), ends, steps + 2)[:-1]
