"""Gradient ascent on a model that gives no gradients."""

from __future__ import annotations

import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.arguments import whole_number
from swat_tf.attacks import objectives, patience
from swat_tf.attacks.base import Attack
from swat_tf.attacks.search import Best, State, Visit, best_of_runs, search
from swat_tf.attacks.square import as_image
from swat_tf.attacks.task import Task


@keras.saving.register_keras_serializable(package="swat_tf")
class FiniteDifferences(Attack):
    """Projected ascent on slopes measured one feature at a time (Bhagoji et al. 2018).

    The probes are a good part of epsilon long, so they see through rounding. It is much stronger than Square
    under L2. A step costs one forward pass per cell.

    Args:
        steps: Steps for each example, shrinking from two epsilons.
        max_cells: Inputs with more features than this are probed in square cells.
        give_up: In an evaluation, end a run that is far behind where successful runs are at that step.
    """

    uses_gradients = False

    def __init__(self, steps: int = 8, *, max_cells: int = 1024, give_up: bool = False) -> None:
        self.steps = whole_number("steps", steps)
        self.max_cells = whole_number("max_cells", max_cells)
        self.give_up = give_up

    @property
    def name(self) -> str:
        return "finite-differences"

    @property
    def multi_step(self) -> bool:
        return self.steps >= 5

    def perturb(self, task: Task) -> tf.Tensor:
        return best_of_runs(task, self._run, 1)

    def _run(self, task: Task, aim: State) -> Best:
        x = task.ball.center
        state = {**aim, "x": x, "logits": task.logits(x), "progress": tf.zeros_like(aim["clean"])}
        return search(task, self._step, state, self.steps)

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        ball, x = task.ball, state["x"]
        step_size = 2.0 / (1.0 + tf.cast(number, tf.float32))
        x = ball.project(x + step_size * ball.steepest_step(x, self._slopes(task, x, state["logits"])))
        logits = task.logits(x)
        progress = patience.progress(state, logits, task.labels)
        behind = patience.is_behind(progress, number, patience.FINITE_DIFFERENCES)
        visit = Visit(x, logits, hopeless=behind if self.give_up else None)
        return visit, {**state, "x": x, "logits": logits, "progress": progress}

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
