"""The base class of attacks, and the task that they are given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from swat_tf.attacks.objectives import Objective, error_log_odds
from swat_tf.ball import Ball
from swat_tf.configurable import Configurable


@dataclasses.dataclass(frozen=True)
class Task:
    """One batch to attack.

    Attributes:
        logits: The model, as a differentiable function from inputs to logits.
        ball: The clean examples (`ball.center`) and what can be reached from them.
        labels: The true classes, int32.
        seed: A seed for TensorFlow's stateless random operations.
        training: True inside a training step, which wants the highest loss rather than any mistake, needs
            noise that differs between examples, and may be compiled by XLA.
        objective: What an untargeted attack maximises: cross-entropy, unless a training method has its own.
    """

    logits: Callable[[tf.Tensor], tf.Tensor]
    ball: Ball
    labels: tf.Tensor
    seed: tf.Tensor
    training: bool = False
    objective: Objective = error_log_odds

    def random_start(self) -> tf.Tensor:
        # Outside training all examples share one draw, so that no result depends on the batching.
        return self.ball.project(self.ball.center + self.ball.noise(self.seed, shared=not self.training))

    def gradient(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits at `x`, and the objective's gradient there (zero if the model has none)."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            logits = self.logits(x)
            value = self.objective(logits, self.labels)
        return logits, tape.gradient(value, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)


class Attack(Configurable):
    """An attack within a budget. A subclass keeps its arguments as attributes and implements `perturb`."""

    def perturb(self, task: Task) -> tf.Tensor:
        """Returns one adversarial example for each clean one, in TensorFlow operations that can be traced."""
        raise NotImplementedError
