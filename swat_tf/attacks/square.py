"""The Square attack: a random search that needs only the model's scores."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.attacks import loops
from swat_tf.attacks.base import Attack
from swat_tf.attacks.loops import State, Visit, choose, search
from swat_tf.core import objectives, seeds
from swat_tf.core.ball import Ball, example_sum, feature_axes, unit_length
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task

_FIRST_AREA = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_LEAST_PROGRESS = {300: 0.2, 1000: 0.4, 2000: 0.6, 3500: 0.75}


def as_image(example_shape: Any) -> tuple[int, int, int]:
    """Height, width and channels in which to see an example. A table's row is an image one pixel high."""
    shape = tuple(example_shape)
    if len(shape) == 3 and shape[0] <= 4 < shape[2]:  # Channels first: stack the planes.
        return shape[0] * shape[1], shape[2], 1
    if len(shape) < 3:
        return math.prod(shape[:-1]), shape[-1], 1
    return math.prod(shape[:-2]), shape[-2], shape[-1]


@keras.saving.register_keras_serializable(package="swat_tf")
class Square(Attack):
    """The Square attack (Andriushchenko et al. 2020), with AutoAttack's schedule of window sizes.

    Each query changes one random window, and is kept if the margin improves. On inputs that aren't images,
    a window is a run of neighbouring features.

    Args:
        queries: Forward passes for each example.
        give_up: In an evaluation, end a run that is far behind where successful runs are at that query.
    """

    uses_gradients = False

    def __init__(self, queries: int = 5000, *, give_up: bool = False) -> None:
        self.queries = whole_number("queries", queries)
        self.give_up = give_up

    @property
    def multi_step(self) -> bool:
        return self.queries >= 100

    def perturb(self, task: Task) -> tf.Tensor:
        center = task.ball.center
        windows = _Windows(center.shape[1:], self.queries, task.reseeded(0).seed)
        start, propose = (_stripes, _flip) if task.ball.norm == "linf" else (_tiles, _move_mass)
        objective = task.objective if task.training else objectives.margin

        def step(task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
            x = state["x"]
            x = tf.cond(number > 0, lambda: propose(task.ball, state["x"], windows, number), lambda: x)
            logits = task.logits(x)
            value = objective(logits, task.labels)
            # Accepting a tie lets the search drift across a plateau.
            keep = value >= state["value"]
            progress = tf.maximum(
                state["progress"], loops.closed(objectives.margin(logits, task.labels), state["clean"])
            )
            behind = loops.is_behind(progress, number, _LEAST_PROGRESS) & (progress > loops.STILL)
            changes = {"x": choose(keep, x, state["x"]), "value": tf.maximum(value, state["value"])}
            visit = Visit(x, logits, hopeless=behind if self.give_up else None)
            return visit, {**state, **changes, "progress": progress}

        clean = objectives.margin(tf.stop_gradient(task.logits(center)), task.labels)
        x, zeros = task.ball.project(center + task.ball.epsilon * start(windows)), tf.zeros_like(clean)
        state = {"clean": clean, "x": x, "value": zeros - np.inf, "progress": zeros}
        return tf.ensure_shape(search(task, step, state, self.queries).x, center.shape)


class _Windows:
    """Every query's window size, two places and a sign per channel. All examples share them."""

    def __init__(self, example_shape: Any, queries: int, seed: tf.Tensor) -> None:
        self.example_shape, self.image, self.seed = example_shape, as_image(example_shape), seed
        height, width, channels = self.image
        areas = _FIRST_AREA * 0.5 ** np.searchsorted(_HALVINGS, np.arange(queries)) * height * width
        heights = np.clip(np.round(np.sqrt(areas)), 1, height)
        sizes = np.stack([heights, np.clip(np.round(areas / heights), 1, width)], axis=1).astype("float32")
        draws = tf.random.stateless_uniform([queries, 2, 2], seeds.fold(seed, 0))
        self.sizes = tf.constant(sizes)
        self.corners = tf.floor(draws * (np.array([height, width], "float32") - sizes + 1)[:, None])
        self.signs = self.random_signs([queries, channels], 1)
        self.rows = np.arange(height, dtype="float32")[:, None, None]
        self.columns = np.arange(width, dtype="float32")[None, :, None]

    def random_signs(self, shape: list[int], stream: int) -> tf.Tensor:
        return tf.where(tf.random.stateless_uniform(shape, seeds.fold(self.seed, stream)) < 0.5, -1.0, 1.0)

    def place(self, number: tf.Tensor, which: int = 0) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each pixel's row and column within a window, as fractions of its size, and whether it is inside."""
        top, left = tf.unstack(tf.gather(self.corners[:, which], number))
        height, width = tf.unstack(tf.gather(self.sizes, number))
        down, across = (self.rows - top + 0.5) / height, (self.columns - left + 0.5) / width
        inside = [tf.cast(tf.abs(fraction - 0.5) < 0.5, tf.float32) for fraction in (down, across)]
        return down, across, inside[0] * inside[1]

    def as_example(self, image: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.broadcast_to(image, self.image), [1, *self.example_shape])


def _stripes(windows: _Windows) -> tf.Tensor:
    return windows.as_example(windows.random_signs([1, *windows.image[1:]], 2))


def _flip(ball: Ball, x: tf.Tensor, windows: _Windows, number: tf.Tensor) -> tf.Tensor:
    """Sends a window to a corner of the ball: the drawn one, or its opposite if it is there already."""
    push = 2 * ball.epsilon * windows.as_example(windows.place(number)[2] * tf.gather(windows.signs, number))
    drawn = ball.project(x + push)
    unchanged = tf.reduce_all(drawn == x, axis=feature_axes(x))
    return choose(unchanged, ball.project(x - push), drawn)


def _two_bumps(down: Any, across: Any) -> tf.Tensor:
    """A peak in the left half of a window and a trough in the right, each falling off in square rings."""
    ring = tf.maximum(tf.abs(2 * down - 1), tf.abs(2 * ((2 * across) % 1.0) - 1))
    return tf.where(across < 0.5, 1.0, -1.0) / tf.square(1.0 + 2.0 * ring)


def _tiles(windows: _Windows) -> tf.Tensor:
    height, width, channels = windows.image
    down, across = (windows.rows + 0.5) * 5 / height, (windows.columns + 0.5) * 5 / width
    signs = windows.random_signs([25, channels], 2)
    tile = (5 * down.astype("int32") + across.astype("int32"))[..., 0]
    return unit_length(windows.as_example(_two_bumps(down % 1, across % 1) * tf.gather(signs, tile)))


def _move_mass(ball: Ball, x: tf.Tensor, windows: _Windows, number: tf.Tensor) -> tf.Tensor:
    """Empties a second window, and gives the first a new pattern and all the budget that is then free."""
    down, across, first = windows.place(number)
    bumps = tf.where(number % 2 == 0, _two_bumps(down, across), _two_bumps(across, down))
    movable = tf.cast(ball.epsilon > 0, tf.float32)
    pattern = unit_length(windows.as_example(first * bumps * tf.gather(windows.signs, number)) * movable)
    move = (x - ball.center) * tf.math.reciprocal_no_nan(ball.epsilon)
    kept = move * windows.as_example((1 - first) * (1 - windows.place(number, 1)[2]))
    inside = move * windows.as_example(first)
    inside = pattern + inside * tf.math.rsqrt(example_sum(tf.square(inside)) + 1e-12)
    free = tf.nn.relu(1.0 - example_sum(tf.square(kept)))
    scale = tf.sqrt(free / (example_sum(tf.square(inside)) + 1e-12))
    return ball.clip_to_bounds(ball.center + ball.epsilon * (kept + inside * scale))
