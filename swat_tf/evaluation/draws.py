"""Judges the answers of a model that draws random numbers.

Such a model is right on an example with some probability, and its accuracy is the mean of those. Each example
gets a bar between 0 and 1, evenly spread, and counts as correct where that probability is above its bar. The
share that is correct is then the accuracy. The bar is the same for the clean example and for every attack, so
an attack succeeds only by lowering the probability, never by finding an unlucky draw.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.attacks.loops import choose, loop
from swat_tf.classifiers.traces import NOT_FINITE
from swat_tf.core import objectives
from swat_tf.core.goal import Goal
from swat_tf.data.stream import Examples
from swat_tf.session import Session

_PROBE_SIZE = 32
_ANY_MISTAKE = Goal()
# How many draws an example has had after each round. It leaves once it is clearly on one side of its bar.
_ROUNDS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_STANDARD_ERRORS = 3.5
# Its multiples spread more evenly than random numbers do.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def is_random(session: Session) -> bool:
    """Whether the model answers the same batch differently, by more than rounding."""
    few = session.first.x[: min(_PROBE_SIZE, session.batch_size)]
    first, *others = (session.logits(few, attempt) for attempt in range(1, 4))
    return bool(np.abs(np.array(others) - first).max() > 1e-4 * np.abs(first).max())


class Bars:
    """The bars of one chunk's examples."""

    def __init__(self, session: Session, chunk: Examples) -> None:
        self._session = session
        # Neighbours in this order are about as often right, and get bars that are far apart.
        ranks = np.argsort(np.argsort(self._draw("bars", chunk, _ROUNDS[0], _ANY_MISTAKE)[1]))
        offset = np.random.default_rng([session.seed, chunk.indices[0]]).random()
        self._bars = dict(zip(chunk.indices, (offset + ranks * _GOLDEN_RATIO) % 1, strict=True))

    def logits(self, chunk: Examples, goal: Goal = _ANY_MISTAKE) -> np.ndarray:
        """A fresh draw for each input: a right one if it clears its bar, else a wrong one."""
        bars = np.array([self._bars[index] for index in chunk.indices])
        answers = np.zeros((len(bars), self._session.classifier.num_classes), "float32")
        right, rows, done = np.zeros(len(bars)), np.arange(len(bars)), 0
        # A right and a wrong draw of each example, where there has been one.
        if_right, if_wrong = answers.copy(), answers.copy()
        for total in _ROUNDS:
            count, _, some_right, some_wrong = self._draw(total, chunk.rows(rows), total - done, goal)
            right[rows] += count
            if_right[rows[count > 0]] = some_right[count > 0]
            if_wrong[rows[count < total - done]] = some_wrong[count < total - done]
            lead = right[rows] / total - bars[rows]
            answers[rows] = np.where(lead[:, None] > 0, if_right[rows], if_wrong[rows])
            error = np.sqrt(bars[rows] * (1 - bars[rows]) / total)
            rows, done = rows[np.abs(lead) < _STANDARD_ERRORS * error], total
            if not len(rows):
                break
        return answers

    def _draw(self, name: object, chunk: Examples, count: int, goal: Goal) -> tuple[np.ndarray, ...]:
        """How many of `count` draws were right, their summed margin, and the last right and wrong logits."""
        graphs = self._session.graphs

        def draw(x: tf.Tensor, labels: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # One pass a draw, since a layer may give all the rows of a batch the same noise.
            def add(
                number: tf.Tensor, right: tf.Tensor, margins: tf.Tensor, *kept: tf.Tensor
            ) -> tuple[Any, ...]:
                logits = graphs.forward(x)
                is_right = objectives.is_correct(*goal.contest(logits, labels))
                kept = choose(is_right, logits, kept[0]), choose(is_right, kept[1], logits)
                margins += objectives.margin(logits, labels)
                return number + 1, right + tf.cast(is_right, tf.int32), margins, *kept

            nothing = tf.zeros([tf.shape(x)[0], graphs.classifier.num_classes])
            start = (0, tf.zeros_like(labels), nothing[:, 0], nothing, nothing)
            return tuple(loop(lambda number, *_: number < count, add, start)[1:])

        def compute(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
            found = graphs.run(("draws", goal), draw, (x, labels), np.array(count, "int32"))
            if not np.isfinite(found[1]).all():
                raise ValueError(NOT_FINITE)
            return found

        return self._session.in_batches(("draws", name, goal), compute, chunk.x, chunk.labels)
