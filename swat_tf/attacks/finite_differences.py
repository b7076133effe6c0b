"""Gradient ascent on a model that gives no gradients."""

import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.attacks.base import Attack
from swat_tf.attacks.loops import State, Visit, search
from swat_tf.attacks.square import as_image
from swat_tf.core import objectives
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task


@keras.saving.register_keras_serializable(package="swat_tf")
class FiniteDifferences(Attack):
    """Projected ascent on slopes measured one feature at a time (Bhagoji et al. 2018).

    The probes are a good part of epsilon long, so they see through rounding. It is much stronger than Square
    under L2. A step costs one forward pass per cell, and the steps shrink from two epsilons.

    Args:
        queries: Forward passes for each example, spent on at least 1 step and at most 20.
        max_cells: Inputs with more features than this are probed in square cells.
    """

    uses_gradients = False

    def __init__(self, queries: int = 6500, *, max_cells: int = 1024) -> None:
        self.queries = whole_number("queries", queries)
        self.max_cells = whole_number("max_cells", max_cells)

    @property
    def name(self) -> str:
        return "finite-differences"

    @property
    def multi_step(self) -> bool:
        return self.queries >= 5 * self.max_cells

    def perturb(self, task: Task) -> tf.Tensor:
        x = task.ball.center
        steps = np.clip(self.queries // (_cells(x.shape[1:], self.max_cells).max() + 2), 1, 20)
        return tf.ensure_shape(
            search(task, self._step, {"x": x, "logits": task.logits(x)}, int(steps)).x, x.shape
        )

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        ball, x = task.ball, state["x"]
        step_size = 2.0 / (1.0 + tf.cast(number, tf.float32))
        x = ball.project(x + step_size * ball.steepest_step(x, self._slopes(task, x, state["logits"])))
        logits = task.logits(x)
        return Visit(x, logits), {"x": x, "logits": logits}

    def _slopes(self, task: Task, x: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        ball, cells = task.ball, _cells(x.shape[1:], self.max_cells)
        count = int(cells.max()) + 1
        objective = task.objective if task.training else objectives.margin
        reach = ball.epsilon * (2.0 if ball.norm == "linf" else 0.3 / math.sqrt(cells.size / count))

        def by_cell(values: tf.Tensor) -> tf.Tensor:
            flat = tf.transpose(tf.reshape(values, [-1, cells.size]))
            return tf.math.unsorted_segment_sum(flat, cells.ravel(), count)

        def by_feature(values: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.transpose(values), cells, axis=1)

        # Each cell is probed on the side that has more room.
        up, down = tf.minimum(reach, ball.upper - x), tf.minimum(reach, x - ball.lower)
        probe = tf.where(by_feature(by_cell(up - down)) >= 0, up, -down)

        def value_with(cell: tf.Tensor) -> tf.Tensor:
            return objective(task.logits(x + probe * tf.cast(cell == cells, tf.float32)), task.labels)

        values = tf.map_fn(value_with, tf.range(count), fn_output_signature=tf.float32, parallel_iterations=1)
        return by_feature(tf.math.divide_no_nan(values - objective(logits, task.labels), by_cell(probe)))


def _cells(example_shape: Any, most: int) -> np.ndarray:
    """The number of each feature's cell, for the smallest square cells of which there are at most `most`."""
    height, width, channels = as_image(example_shape)
    most = max(most, channels)
    side = next(
        s for s in itertools.count(1) if math.ceil(height / s) * math.ceil(width / s) * channels <= most
    )
    rows, columns, planes = np.ogrid[:height, :width, :channels]
    numbers = (rows // side * math.ceil(width / side) + columns // side) * channels + planes
    return numbers.reshape(tuple(example_shape)).astype("int32")
