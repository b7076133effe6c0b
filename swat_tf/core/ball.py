"""The geometry of a threat: the inputs that an attacker can reach from each example."""

import copy
from typing import Any

import tensorflow as tf


class Ball:
    """One ball per example, cut by the bounds.

    Epsilon is a tensor, so a new value causes no new trace. Lengths are in epsilons: the ball has radius 1.
    `epsilon`, `lower` and `upper` are given for the whole batch, and broadcast against one example. Only
    `epsilon` may instead have a row for each example. Where a step of a sequence holds only the value
    `padding`, both bounds are that value. If `exact`, float32 never rounds a corner to beyond epsilon.
    """

    _BY_EXAMPLE: tuple[str, ...] = ("center", "epsilon", "lower", "upper", "box_lower", "box_upper")

    def __init__(
        self,
        center: tf.Tensor,
        norm: str,
        epsilon: Any,
        lower: Any,
        upper: Any,
        padding: float | None = None,
        exact: bool = False,
    ) -> None:
        self.center = center
        self.norm = norm
        self.epsilon = tf.convert_to_tensor(epsilon, tf.float32)
        self.lower = tf.convert_to_tensor(lower, tf.float32)
        self.upper = tf.convert_to_tensor(upper, tf.float32)
        self._limits = self.lower, self.upper, padding, exact
        if padding is not None:
            padded = tf.reduce_all(center == padding, axis=-1, keepdims=True)
            self.lower, self.upper = (tf.where(padded, center, bound) for bound in (self.lower, self.upper))
        add = _add_rounding_down if exact else tf.add
        self.box_lower = tf.maximum(-add(-center, self.epsilon), self.lower)
        self.box_upper = tf.minimum(add(center, self.epsilon), self.upper)

    def with_budget(self, norm: str, epsilon: Any) -> Ball:
        return Ball(self.center, norm, epsilon, *self._limits)

    def scaled(self, factor: Any) -> Ball:
        return self.with_budget(self.norm, self.epsilon * factor)

    def gather(self, indices: tf.Tensor) -> Ball:
        part = copy.copy(self)
        for name in self._BY_EXAMPLE:
            if getattr(self, name).shape.rank == self.center.shape.rank:
                setattr(part, name, tf.gather(getattr(self, name), indices))
        return part

    def widened(self, factors: tf.Tensor) -> Ball:
        """Each example's ball, grown by its own factor. A factor of 1 leaves it exactly as it is."""
        wider = copy.copy(self)
        wider.epsilon = self.epsilon * per_example(factors, self.center)
        extra = wider.epsilon - self.epsilon
        wider.box_lower = tf.maximum(self.box_lower - extra, self.lower)
        wider.box_upper = tf.minimum(self.box_upper + extra, self.upper)
        return wider

    def as_seen(self, x: tf.Tensor) -> tf.Tensor:
        """What the model is shown in place of an attack's point. Gradients pass through unchanged."""
        return x

    def clip_to_bounds(self, x: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(x, self.lower), self.upper)

    def length(self, move: tf.Tensor) -> tf.Tensor:
        """The norm of each example's move, in epsilons."""
        scaled = tf.abs(move) * tf.math.reciprocal_no_nan(self.epsilon)
        if self.norm == "linf":
            return tf.reduce_max(scaled, axis=feature_axes(move))
        return tf.sqrt(tf.reshape(example_sum(tf.square(scaled)), [-1]))

    def noise(self, seed: tf.Tensor, shared: bool = False) -> tf.Tensor:
        """A uniform draw from the ball about zero: one per example, or one for all if `shared`."""
        shape = tf.shape(self.center[:1] if shared else self.center)
        if self.norm == "linf":
            unit = tf.random.stateless_uniform(shape, seed, -1.0, 1.0)
        else:
            direction = unit_length(tf.random.stateless_normal(shape, seed))
            fraction = tf.random.stateless_uniform(shape[:1], seed + 1)
            radius = fraction ** (1.0 / tf.cast(tf.reduce_prod(shape[1:]), tf.float32))
            unit = direction * per_example(radius, self.center)
        return self.epsilon * tf.ensure_shape(unit, [None, *self.center.shape[1:]])

    def steepest_step(self, x: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        """The move from `x`, one epsilon long, that gains most along `gradient`."""
        if self.norm == "linf":
            return self.epsilon * tf.sign(gradient)
        blocked = tf.where(gradient > 0, x >= self.upper, x <= self.lower)
        return self.epsilon * unit_length(tf.where(blocked, 0.0, gradient * self.epsilon))

    def project(self, x: tf.Tensor) -> tf.Tensor:
        """The reachable point nearest to `x`."""
        if self.norm == "l2":
            x = self.center + (x - self.center) * self._l2_shrinkage(x)
        return tf.minimum(tf.maximum(x, self.box_lower), self.box_upper)

    def _l2_shrinkage(self, x: tf.Tensor) -> tf.Tensor:
        # Shrinking and then clipping would waste the budget that the bounds cut off. Each round hands it
        # to the features that can still move, and never overshoots.
        wanted = tf.square(tf.math.divide_no_nan(x - self.center, self.epsilon))
        room = tf.square(tf.math.divide_no_nan(self.clip_to_bounds(x) - self.center, self.epsilon))
        squared = 1.0 / tf.maximum(example_sum(wanted), 1.0)
        for _ in range(2):
            free = squared * wanted <= room
            left = tf.nn.relu(1.0 - example_sum(tf.where(free, 0.0, room)))
            needed = example_sum(tf.where(free, wanted, 0.0))
            squared = tf.where(needed > left, left / tf.maximum(needed, 1e-30), 1.0)
        return tf.sqrt(squared)


def _add_rounding_down(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    total = a + b
    # Taking the larger term away again is exact.
    return tf.where((total - a > b) | (total - b > a), tf.math.nextafter(total, tf.float32.min), total)


def per_example(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reshapes one value per example to broadcast against `like`."""
    return tf.reshape(values, [-1] + [1] * (like.shape.rank - 1))


def feature_axes(x: tf.Tensor) -> list[int]:
    return list(range(1, x.shape.rank))


def example_sum(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, axis=feature_axes(x), keepdims=True)


def largest_one(x: tf.Tensor) -> tf.Tensor:
    """Scales each example so that its largest magnitude is 1. Zero stays zero."""
    return tf.math.divide_no_nan(x, tf.reduce_max(tf.abs(x), axis=feature_axes(x), keepdims=True))


def unit_length(x: tf.Tensor) -> tf.Tensor:
    """Scales each example to L2 length 1. Zero stays zero."""
    x = largest_one(x)  # Squares of very small gradients would underflow.
    return x * tf.math.reciprocal_no_nan(tf.sqrt(example_sum(tf.square(x))))
