"""The base classes of attacks."""

import copy
import functools
import numbers
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from swat_tf.attacks.sweeps import with_best_choices
from swat_tf.classifiers import LoadOptions
from swat_tf.core.ball import Ball, feature_axes
from swat_tf.core.configurable import Configurable
from swat_tf.core.progress import Progress
from swat_tf.core.task import Task
from swat_tf.data.stream import Examples
from swat_tf.session import Options, Session
from swat_tf.storage import fingerprint
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED


class Attack(Configurable):
    """An attack within a budget. A subclass keeps its arguments as attributes and implements `perturb`.

    Attributes:
        uses_gradients: False for a black-box attack, which needs only the model's scores.
        makes_choices: True if it searches a threat's categories itself. For any other, they are chosen first.
        multi_step: True if the attack iterates enough to stand behind a robust accuracy.
        open_settings: The whole-number settings that `perturb` also takes as tensors, so that one trace
            serves all their values.
    """

    uses_gradients = True
    makes_choices = False
    open_settings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The attack's key in `accuracy_by_attack`."""
        return type(self).__name__.lower()

    @property
    def multi_step(self) -> bool:
        return False

    def perturb(self, task: Task) -> tf.Tensor:
        """Returns one adversarial example for each clean one, in TensorFlow operations that can be traced."""
        raise NotImplementedError

    def obeying_rules(self, task: Task) -> tf.Tensor:
        """`perturb`, with any categories chosen first, and the result as the model saw it."""
        if self.makes_choices:
            return self.perturb(task)
        task = with_best_choices(task)
        return task.ball.as_seen(self.perturb(task))

    def generate(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        epsilon: Any,
        norm: str | None = None,
        bounds: Any = RECORDED,
        target: Any = RECORDED,
        threshold: Any = RECORDED,
        batch_size: int | None = None,
        max_examples: int | None = None,
        seed: int | None = 0,
        class_names: Sequence[str] | None = None,
        directory: Location | None = None,
        progress: Progress | None = None,
        unseen: bool = True,
        **loading: Unpack[LoadOptions],
    ) -> Any:
        """Attacks every example, aiming at the highest loss rather than the first mistake.

        Args:
            model: Anything that `swat_tf.evaluate` takes.
            x: The inputs, or a `tf.data.Dataset` of (inputs, labels) pairs.
            y: The true labels.
            epsilon: The budget, in the units of the input.
            norm: `"linf"` or `"l2"`. Defaults to what the model records, else `"linf"`.
            bounds: The range of valid inputs. Defaults to what the model records, else (0, 1).
            target, threshold, batch_size, max_examples, seed, class_names, directory, progress, **loading: As
                for `evaluate`.
            unseen: Has no effect: nothing is measured, so training examples are attacked too.

        Returns:
            One float32 input for each example, within the budget and the bounds. With budgets by name or
            several inputs, they come in the form of `x`.
        """
        options = Options(
            norm,
            bounds,
            batch_size,
            max_examples,
            seed,
            class_names,
            directory,
            progress,
            True,
            loading,
            target,
            threshold,
        )
        with Session("generation", model, x, y, epsilon, {"attack": self.describe()}, options) as session:
            attack = functools.partial(
                session.attack, self, threat=session.threat, keep_inputs=True, stop_early=False
            )
            found = Examples.join(chunk._replace(x=attack(chunk).x) for chunk in session.chunks())
            return session.restore(found.x, found.indices)

    def describe(self) -> str:
        """The attack's class and settings, the same in every process."""
        settings = [f"{k}={_described(v)}" for k, v in vars(self).items()]
        return f"{type(self).__name__}({', '.join(settings)})"


def _described(value: Any) -> str:
    if isinstance(value, Attack):
        return value.describe()
    if isinstance(value, np.ndarray):
        return fingerprint.of_arrays([value])
    if isinstance(value, list | tuple | dict):
        return f"[{', '.join(map(_described, value.items() if isinstance(value, dict) else value))}]"
    # Any other object's text may hold its address in memory.
    return repr(value) if isinstance(value, str | numbers.Real | np.bool_ | None) else type(value).__name__


class MinimalAttack(Attack):
    """Seeks the nearest mistake, for `swat_tf.minimal_distortion`.

    Given a budget, as in `evaluate`, it searches as usual and then projects what it found.
    """

    def perturb(self, task: Task) -> tf.Tensor:
        ball = task.ball
        free = ball.with_budget("linf", tf.where(ball.epsilon > 0, np.inf, 0.0))
        # XLA can't drop finished examples, and a training objective has a row for each.
        found = self.minimize(copy.replace(task, ball=free, stop_early=not task.training))
        return ball.project(tf.ensure_shape(found, ball.center.shape))

    def minimize(self, task: Task) -> tf.Tensor:
        """The nearest mistake in `task.ball`, which is now only the bounds. The clean input if none."""
        raise NotImplementedError


def input_scale(ball: Ball) -> tf.Tensor:
    """The unit of an attack's settings, per example: the width of the bounds, else the largest input."""
    width = tf.reduce_max(ball.upper - ball.lower)
    largest = tf.reduce_max(tf.abs(ball.center), axis=feature_axes(ball.center), keepdims=True)
    return tf.where(tf.math.is_finite(width), width, tf.where(largest > 0, largest, 1.0))
