"""The search that C&W and EAD share."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.arguments import positive_number, whole_number
from swat_tf.attacks import objectives
from swat_tf.attacks.deepfool import DeepFool
from swat_tf.attacks.minimal import MinimalAttack, input_scale
from swat_tf.attacks.search import Best, State, Visit, choose, loop, search
from swat_tf.attacks.task import Task
from swat_tf.ball import Ball, per_example


class PenaltyAttack(MinimalAttack):
    """Minimises distance + c * max(confidence - margin, 0), searching for each example's least c that works.

    c grows tenfold until the first success, and is then bisected. A subclass gives the optimiser.
    """

    sparse = False

    def __init__(
        self, steps: int, search_steps: int, constant: float, learning_rate: float, confidence: float
    ) -> None:
        self.steps = whole_number("steps", steps)
        self.search_steps = whole_number("search_steps", search_steps)
        self.constant = positive_number("constant", constant)
        self.learning_rate = positive_number("learning_rate", learning_rate)
        self.confidence = positive_number("confidence", confidence, or_zero=True)

    def start(self, ball: Ball) -> State:
        """The optimiser's state at the clean example. `"x"` is the point to try next."""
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
        fixed = {"goal": goal, "scale": input_scale(ball), "least_loss": never, "loss_at_check": never}

        def one_round(number: Any, best: Best, constant: Any, lowest: Any, highest: Any) -> tuple[Any, ...]:
            found = search(task, self._step, {**self.start(ball), **fixed, "constant": constant}, self.steps)
            worked = found.score > -np.inf
            lowest, highest = tf.where(worked, lowest, constant), tf.where(worked, constant, highest)
            constant = tf.where(highest < np.inf, (lowest + highest) / 2, 10 * constant)
            return number + 1, best.updated(found), constant, lowest, highest

        zeros = tf.zeros_like(clean)
        start = (0, Best(ball.center, -never), zeros + self.constant, zeros, never)
        best = loop(lambda number, *_: number < self.search_steps, one_round, start)[1]
        if self.search_steps == 1:
            return best.x
        # The penalty follows the highest wrong logit, which need not have the nearest boundary. DeepFool
        # compares the boundaries, for a few more gradients.
        other = DeepFool().minimize(task)
        works = _succeeds(task.logits(other), task.labels, zeros + self.confidence)
        if self.sparse:  # DeepFool changes every feature, so it only stands in for a failure.
            works &= best.score == -np.inf
        distance = self.distance((other - ball.center) / fixed["scale"])
        return _draw_back(task, best.updated(Best(other, tf.where(works, -distance, -np.inf))).x, goal)

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        x, scale = state["x"], state["scale"]

        def penalty(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            return state["constant"] * tf.nn.relu(state["goal"] - objectives.margin(logits, labels))

        logits, gradient = task.gradient(x, penalty)
        move = (x - task.ball.center) / scale
        distance = self.distance(move)
        least = tf.minimum(state["least_loss"], distance + penalty(logits, task.labels))
        # After each twentieth of the steps, an example whose loss fell by under 0.1% leaves the round.
        check = number % max(self.steps // 20, 10) == 0
        stalled = check & (least > 0.999 * state["loss_at_check"])
        visit = Visit(x, logits, _succeeds(logits, task.labels, state["goal"]), stalled, score=-distance)
        watch = {"least_loss": least, "loss_at_check": tf.where(check, least, state["loss_at_check"])}
        update = self.update(task.ball, tf.cast(number, tf.float32), state, 2 * move + scale * gradient)
        return visit, {**state, **watch, **update}


def _succeeds(logits: tf.Tensor, labels: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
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
