"""What an attack is given: one batch, the model and the reachable inputs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from swat_tf.core import seeds
from swat_tf.core.ball import Ball
from swat_tf.core.objectives import Objective, error_log_odds


@dataclasses.dataclass(frozen=True)
class Task:
    """One batch to attack.

    Attributes:
        model: The model, as a differentiable function from inputs to logits.
        ball: The clean examples (`ball.center`) and what can be reached from them.
        labels: The true classes, int32.
        seed: A seed for TensorFlow's stateless random operations.
        training: True inside a training step, which wants the highest loss rather than any mistake, needs
            noise that differs between examples, and may be compiled by XLA.
        objective: What an untargeted attack maximises: cross-entropy, unless a training method has its own.
        stop_early: True in an evaluation, where an example is finished at its first clear mistake.
        validating: True in `fit`'s validation, which runs as training does but prefers any mistake.
        gradient_samples: How many passes each gradient averages, for a model that draws random numbers.
        clear_lead: By what share of the largest logit a mistake must lead for an evaluation to stop at it.
        batch_size: How many rows an evaluation may show the model at once, if that is more than it has here.
    """

    model: Callable[[tf.Tensor], tf.Tensor]
    ball: Ball
    labels: tf.Tensor
    seed: tf.Tensor
    training: bool = False
    objective: Objective = error_log_odds
    stop_early: bool = False
    gradient_samples: int = 1
    validating: bool = False
    batch_size: Any = 0
    clear_lead: float = 1e-5

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """The model's logits at one point for each example, which is first made to obey any rules."""
        return self.model(self.ball.as_seen(x))

    def gather(self, indices: tf.Tensor) -> Task:
        return copy.replace(self, ball=self.ball.gather(indices), labels=tf.gather(self.labels, indices))

    def reseeded(self, number: Any) -> Task:
        return copy.replace(self, seed=seeds.fold(self.seed, number))

    def random_start(self) -> tf.Tensor:
        # Outside training all examples share one draw, so that no result depends on the batching.
        return self.ball.project(self.ball.center + self.ball.noise(self.seed, shared=not self.training))

    def gradient(self, x: tf.Tensor, objective: Objective | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits at `x`, and the objective's gradient there (zero if the model has none)."""
        objective = objective or self.objective
        if self.gradient_samples == 1:
            return self._one_gradient(x, objective)

        def add(i: tf.Tensor, *sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
            logits, gradient = self._one_gradient(x, objective)
            return i + 1, sums[0] + logits, sums[1] + gradient

        count = self.gradient_samples
        start = (1, *self._one_gradient(x, objective))
        _, logits, gradient = tf.while_loop(lambda i, *_: i < count, add, start, parallel_iterations=1)
        return logits / count, gradient / count

    def _one_gradient(self, x: tf.Tensor, objective: Objective) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            logits = self.logits(x)
            value = objective(logits, self.labels)
        gradient = tape.gradient(value, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        gradient = tf.ensure_shape(tf.convert_to_tensor(gradient), x.shape)
        if self.training:
            return logits, gradient
        # A root or a division can have no slope at one feature. The others still show the way.
        return logits, tf.where(tf.math.is_finite(gradient), gradient, tf.zeros_like(gradient))
