"""What a threat lets an attacker reach from each example, with or without rules."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.core.ball import Ball
from swat_tf.core.rules import STEP_TOLERANCE, Rules
from swat_tf.core.threat import Threat


def ball_around(center: tf.Tensor, threat: Threat, limits: Sequence[Any] | None = None) -> Ball:
    """`limits` are the threat's `exact_arrays` as tensors, so that one trace serves every budget."""
    epsilon, lower, upper = limits or threat.arrays()
    if threat.rules:
        return RuledBall(center, threat.rules, epsilon, lower, upper)
    return Ball(center, threat.norm, epsilon, lower, upper, threat.padding, exact=limits is not None)


def confine(threat: Threat, x: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Float32 `candidates`, moved where needed to be within the threat, exactly."""
    if not threat.rules:
        return threat.confine(x, candidates)
    ball = ball_around(tf.constant(x), threat, threat.exact_arrays())
    kept = np.array(ball.as_seen(tf.constant(candidates, tf.float32))).reshape(len(x), -1)
    for positions, options, _ in threat.rules.choices:
        if options is not None:
            chosen = candidates.reshape(len(x), -1)[:, positions]
            allowed = set(map(tuple, options.tolist()))
            rows = np.flatnonzero([tuple(row) in allowed for row in chosen.tolist()])
            kept[np.ix_(rows, positions)] = chosen[rows]
    return kept.reshape(x.shape)


def smooth_reach(threat: Threat, x: np.ndarray) -> np.ndarray:
    """For each example, how far each feature may move, or zero where it can't move a little."""
    if not threat.rules:
        return np.broadcast_to(threat.arrays()[0], x.shape)
    return np.asarray(ball_around(tf.constant(x), threat).epsilon) * threat.rules.is_smooth


class RuledBall(Ball):
    """A box for each example, in which some features keep to steps.

    The box holds each category as it is. A search changes those with `with_picks`, and a gradient attack
    works in a ball that is `pinned` to the ones chosen.

    Attributes:
        multiple: Of the rules' budgets. It may have a row for each example.
    """

    _BY_EXAMPLE = (*Ball._BY_EXAMPLE, "multiple")

    def __init__(self, center: tf.Tensor, rules: Rules, multiple: Any, lower: Any, upper: Any) -> None:
        self.center, self.norm, self.rules = center, "linf", rules
        self.multiple = tf.convert_to_tensor(multiple, tf.float32)
        self._bounds = lower, upper
        self.box_lower = self.lower = -self._end(-center, rules.down, -tf.convert_to_tensor(lower))
        self.box_upper = self.upper = self._end(center, rules.up, tf.convert_to_tensor(upper))
        self.epsilon = tf.maximum(center - self.lower, self.upper - center)

    def _end(self, start: tf.Tensor, size: np.ndarray, bound: tf.Tensor) -> tf.Tensor:
        """The highest value within the budget."""
        step, x = self.rules.step, tf.cast(start, tf.float64)
        unit = tf.where(self.rules.relative, tf.abs(x), 1.0) * tf.cast(self.multiple, tf.float64)
        # In float32, 100.3 is a little less than a step of 0.1 from a bound of 100.4.
        slack = tf.minimum((STEP_TOLERANCE - 1) * tf.abs(x), step / 8)
        room = tf.nn.relu(tf.minimum(size * unit, tf.cast(bound, tf.float64) - x + slack))
        whole = tf.floor(tf.math.divide_no_nan(room * STEP_TOLERANCE, step)) * step
        end = tf.cast(x + tf.where(step > 0, whole, room), tf.float32)
        is_over = (tf.cast(end, tf.float64) - x > room) & (step == 0)
        return tf.maximum(tf.minimum(tf.where(is_over, tf.math.nextafter(end, start), end), bound), start)

    def with_budget(self, norm: str, epsilon: Any) -> Ball:
        """No attack may look outside the rules, since the model may not take what lies there."""
        return self

    def scaled(self, factor: Any) -> Ball:
        return RuledBall(self.center, self.rules, self.multiple * factor, *self._bounds)

    def as_seen(self, x: tf.Tensor) -> tf.Tensor:
        # Rounding the attack's own point would swallow its short steps.
        fixed = tf.stop_gradient(x)
        return self._on_steps(fixed) + (x - fixed)

    def _on_steps(self, x: tf.Tensor) -> tf.Tensor:
        step = self.rules.step.astype("float32")
        if step.any():
            steps = tf.round(tf.math.divide_no_nan(self.project(x) - self.center, step))
            x = tf.where(step > 0, self.center + steps * step, x)
        return self.project(x)

    def pinned(self, x: tf.Tensor) -> Ball:
        """With what no gradient reaches held at its value in `x`."""
        ball, is_blind = copy.copy(self), self.rules.is_blind
        ball.box_lower = ball.lower = tf.where(is_blind, x, self.lower)
        ball.box_upper = ball.upper = tf.where(is_blind, x, self.upper)
        return ball

    def counts(self, levels: int) -> tf.Tensor:
        """By example and choice, how many options there are. A number without steps gets `levels`."""
        choices, step = self.rules.choices, self.rules.step.ravel().astype("float32")
        first = [choice.positions[0] for choice in choices]
        widths = tf.gather(tf.reshape(self.upper - self.lower, [-1, step.size]), first, axis=1)
        steps = tf.round(tf.math.divide_no_nan(widths, step[first]))
        numbers = 1 + tf.where(step[first] > 0, steps, tf.sign(widths) * (levels - 1))
        categories = np.array([0 if each.options is None else len(each.options) for each in choices], "f4")
        return tf.where(categories > 0, categories, numbers)

    def with_picks(self, x: tf.Tensor, picks: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        """`x` with the options of these numbers, by example and choice. A negative pick changes nothing."""
        rules = self.rules
        pick, count = (
            tf.gather(tf.pad(values, [[0, 0], [0, 1]], constant_values=-1.0), rules.owners, axis=1)
            for values in (picks, counts)
        )
        share = tf.math.divide_no_nan(pick, count - 1)
        value = self._on_steps((1 - share) * self.lower + share * self.upper)
        table, starts = _option_table(rules)
        if len(table):
            is_category = starts >= 0
            option = tf.gather(table, tf.where(is_category, starts + tf.cast(tf.nn.relu(pick), tf.int32), 0))
            value = tf.where(is_category & ~tf.math.is_nan(option), option, value)
        return tf.where((pick >= 0) & (self.multiple > 0), value, x)


def _option_table(rules: Rules) -> tuple[np.ndarray, np.ndarray]:
    """Each categorical feature's options in turn, and where each feature's begin, or -1."""
    table: list[float] = []
    starts = np.full(rules.step.size, -1, "int32")
    for positions, options, _ in rules.choices:
        if options is not None:
            starts[positions] = len(table) + len(options) * np.arange(len(positions))
            table += options.T.ravel().tolist()
    return np.array(table, "float32"), starts.reshape(rules.step.shape)
