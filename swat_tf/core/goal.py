"""What counts as a mistake: which class the attacker wants, and where two classes divide."""

import copy
import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from swat_tf.core import objectives
from swat_tf.core.ball import per_example
from swat_tf.core.task import Task
from swat_tf.core.threat import Threat

# Rivals that are within about this share of the target's gap are pushed down together.
_BLEND = 0.3


def class_number(given: str | int, names: Sequence[str] | None, count: float, what: str) -> int:
    """A number is a position among the outputs, unless only a name fits it."""
    text = str(given)
    is_position = text.isdecimal() and int(text) < count
    if names and text in names and (isinstance(given, str) or not is_position):
        return list(names).index(text)
    if is_position:
        return int(text)
    known = f"Its classes are {list(names[:20])}" if names else "It records no `class_names`: give a number"
    raise ValueError(f"{what} is {given!r}, which is none of the model's classes. {known}.")


@dataclasses.dataclass(frozen=True)
class Goal:
    """The attacker's goal on one model.

    Attributes:
        target: The number of the class that the attacker wants. None is any wrong class.
        shift: The log-odds above which class 1 is the answer.
    """

    target: int | None = None
    shift: float = 0.0

    @classmethod
    def of(cls, threat: Threat, class_names: Sequence[str] | None, num_classes: int) -> Goal:
        target, threshold = threat.target, threat.threshold
        if threshold is not None and num_classes != 2:
            raise ValueError(f"`threshold` is for two classes, and the model has {num_classes}.")
        return cls(
            None if target is None else class_number(target, class_names, num_classes, "`target`"),
            0.0 if threshold is None else math.log(threshold / (1 - threshold)),
        )

    def decided(self, logits: tf.Tensor) -> tf.Tensor:
        """Logits whose highest is the answer."""
        return logits - tf.constant([0.0, self.shift]) if self.shift else logits

    def deciding(self, task: Task) -> Task:
        """For a task whose model gives its own logits."""
        return copy.replace(task, model=lambda x: self.decided(task.model(x))) if self.shift else task

    def is_attacked[Labels](self, labels: Labels) -> Labels:
        return labels != (-1 if self.target is None else self.target)  # type: ignore[return-value]

    def contest(self, logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Logits and labels on which any mistake is the attacker's success."""
        if self.target is None:
            return logits, labels
        return self._against_the_rest(logits), tf.cast(labels == self.target, tf.int32)

    def task(self, task: Task) -> Task:
        """The task whose every mistake meets this goal. It leaves the target's own examples as they are."""
        if self.target is None:
            return task
        is_spared = tf.cast(task.labels == self.target, tf.int32)
        return copy.replace(
            task,
            model=lambda x: self._against_the_rest(task.model(x)),
            ball=task.ball.scaled(per_example(tf.cast(1 - is_spared, tf.float32), task.ball.center)),
            labels=is_spared,
        )

    def _against_the_rest(self, logits: tf.Tensor) -> tf.Tensor:
        """Two logits: the best of the other classes, and the target.

        Following only the leading rival's slope would zigzag between rivals, so the slope blends them, and
        sharpens as the target comes near.
        """
        targets = tf.fill(tf.shape(logits)[:1], self.target)
        own = objectives.logit_of(logits, targets)
        rivals = tf.stop_gradient(objectives.rival_logits(logits, targets))
        best = tf.reduce_max(rivals, axis=1)
        width = _BLEND * tf.abs(best - tf.stop_gradient(own)) + 1e-20
        blend = tf.reduce_sum(tf.nn.softmax((rivals - best[:, None]) / width[:, None]) * logits, axis=1)
        return tf.stack([best + (blend - tf.stop_gradient(blend)), own], axis=1)
