"""The search that C&W and EAD share."""

from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.attacks.base import MinimalAttack, input_scale
from swat_tf.attacks.deepfool import DeepFool
from swat_tf.attacks.loops import Best, State, Visit, choose, loop, search
from swat_tf.core import objectives
from swat_tf.core.ball import Ball, per_example
from swat_tf.core.checks import positive_number, whole_number
from swat_tf.core.task import Task


class PenaltyAttack(MinimalAttack):
    """Minimises distance + c * max(confidence - margin, 0), searching for each example's least c that works.

    c grows tenfold until the first success, and is then bisected. A subclass gives the optimiser.

    Args:
        steps: The most steps in each round.
        search_steps: Rounds of the search for c. With 1, c is fixed.
        constant: The first c.
        learning_rate: The optimiser's.
        confidence: How far a wrong class's logit must be ahead.

    Attributes:
        sparse: True if the attack should change few features. Then every round starts from the clean example,
            and DeepFool's point, which changes them all, only stands in for a failure. Otherwise the rounds
            after the first bisection go on from the nearest mistake so far, which may be DeepFool's.
    """

    sparse = False

    def __init__(
        self,
        steps: int = 1000,
        *,
        search_steps: int = 9,
        constant: float = 1e-3,
        learning_rate: float = 1e-2,
        confidence: float = 0.0,
    ) -> None:
        self.steps = whole_number("steps", steps)
        self.search_steps = whole_number("search_steps", search_steps)
        self.constant = positive_number("constant", constant)
        self.learning_rate = positive_number("learning_rate", learning_rate)
        self.confidence = positive_number("confidence", confidence, or_zero=True)

    def start(self, ball: Ball, x: tf.Tensor) -> State:
        """The optimiser's state at `x`. `"x"` is the point to try next."""
        raise NotImplementedError

    def distance(self, move: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def update(self, ball: Ball, number: tf.Tensor, state: State, gradient: tf.Tensor) -> State:
        """One step, given the gradient of the squared L2 distance and the penalty, in units of the scale."""
        raise NotImplementedError

    def minimize(self, task: Task) -> tf.Tensor:
        ball = task.ball
        clean = objectives.margin(task.logits(ball.center), task.labels)
        # A little past the boundary, so that rounding can't undo a success.
        goal = self.confidence + 1e-4 * tf.abs(clean)
        never = tf.fill(tf.shape(clean), np.inf)
        zeros, no = tf.zeros_like(clean), tf.zeros_like(clean, tf.bool)
        fixed = {"goal": goal, "scale": input_scale(ball)}
        watch = {"least_loss": never, "loss_at_check": never, "succeeded": no}

        def one_round(
            number: Any, best: Best, constant: Any, lowest: Any, highest: Any, bisecting: Any
        ) -> tuple[Any, ...]:
            # Another c often leads to another boundary, so the first bisection still starts afresh.
            resumed, bisecting = bisecting & (not self.sparse), highest < np.inf
            start = self.start(ball, choose(resumed, best.x, ball.center))
            state = {**start, **fixed, **watch, "constant": constant, "resumed": resumed}
            found = search(task, self._step, state, self.steps)
            worked = found.score > -np.inf
            lowest, highest = tf.where(worked, lowest, constant), tf.where(worked, constant, highest)
            constant = tf.where(highest < np.inf, (lowest + highest) / 2, 10 * constant)
            return number + 1, best.updated(found), constant, lowest, highest, bisecting

        def rounds(best: Best) -> Best:
            start = (0, best, zeros + self.constant, zeros, never, no)
            return loop(lambda number, *_: number < self.search_steps, one_round, start)[1]

        nothing = Best(ball.center, -never)
        if self.search_steps == 1:
            return rounds(nothing).x
        if not self.sparse:
            return _draw_back(task, rounds(self._deepfool(task)).x, goal)
        best = rounds(nothing)
        worked = best.score > -np.inf
        x = tf.cond(
            tf.reduce_all(worked), lambda: best.x, lambda: choose(worked, best.x, self._deepfool(task).x)
        )
        return _draw_back(task, x, goal)

    def _deepfool(self, task: Task) -> Best:
        """DeepFool's mistakes. It compares boundaries, where the penalty follows the highest wrong logit."""
        center, x = task.ball.center, DeepFool().minimize(task)
        works = _succeeds(task.logits(x), task.labels, self.confidence)
        distance = self.distance((x - center) / input_scale(task.ball))
        return Best(choose(works, x, center), tf.where(works, -distance, -np.inf))

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        x, scale, interval = state["x"], state["scale"], max(self.steps // 20, 10)

        def penalty(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            return state["constant"] * tf.nn.relu(state["goal"] - objectives.margin(logits, labels))

        logits, gradient = task.gradient(x, penalty)
        move = (x - task.ball.center) * (1 / scale)
        distance = self.distance(move)
        least = tf.minimum(state["least_loss"], distance + penalty(logits, task.labels))
        # A resumed round begins at a mistake, which says nothing about its c until it has moved on.
        settled = ~state["resumed"] | (number > min(interval, self.steps) // 2)
        success = _succeeds(logits, task.labels, state["goal"]) & settled
        succeeded = state["succeeded"] | success
        # After each twentieth of the steps, an example leaves the round if its loss fell by under 0.1%, or
        # if it has slid back from a mistake. One that the first step didn't move never will.
        check = number % interval == 0
        stalled = (least > 0.999 * state["loss_at_check"]) | (state["resumed"] & settled & ~succeeded)
        hopeless = (check & stalled) | ((number == 1) & (distance == 0))
        watch = {
            "least_loss": least,
            "loss_at_check": tf.where(check, least, state["loss_at_check"]),
            "succeeded": succeeded & ~check,
        }
        update = self.update(task.ball, tf.cast(number, tf.float32), state, 2 * move + scale * gradient)
        return Visit(x, logits, success, hopeless, score=-distance), {**state, **watch, **update}


def _succeeds(logits: tf.Tensor, labels: tf.Tensor, goal: Any) -> tf.Tensor:
    return (objectives.margin(logits, labels) >= goal) & objectives.is_clear_mistake(logits, labels)


def _draw_back(task: Task, x: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
    """Bisects the line to the clean example, which shortens a success in every norm."""
    center, move = task.ball.center, x - task.ball.center

    def halve(number: tf.Tensor, best: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shorter = length - 0.5 ** tf.cast(number, tf.float32)
        trial = center + per_example(shorter, center) * move
        works = _succeeds(task.logits(trial), task.labels, goal)
        return number + 1, choose(works, trial, best), tf.where(works, shorter, length)

    return loop(lambda number, *_: number <= 10, halve, (1, x, tf.ones_like(goal)))[1]
