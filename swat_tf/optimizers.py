"""Muon for any kind of kernel, and the same with the schedule that `compile()` uses by default."""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf.tf_compat.muon import OpenMuon

__all__ = ["Muon", "ScheduledMuon"]

# The rate rises over the first of these fractions of a run, and falls to zero from the second.
RISES_UNTIL, FALLS_FROM = 0.03, 0.3
LONGEST_RISE = 100
# Where no length is known, the rate rises over this many steps, and stays at this share of its peak.
UNPLANNED_RISE, UNPLANNED_PACE = 30, 0.5
# At the peak rate, the average spans this many steps, and at most this share of those taken.
AVERAGED_STEPS, AVERAGED_SHARE = 50, 0.125
# Each pass over the same inputs adds this much weight decay for each weight, over the steps in a pass.
DECAY_PER_WEIGHT, MOST_DECAY = 4e-5, 2.5
# A pretrained kernel moves by this many times the rate, as a share of its own size. Published weights differ
# tenfold in size, so no one rate would suit them all.
RELATIVE_RATE = 2.0


@keras.saving.register_keras_serializable(package="swat_tf")
class Muon(OpenMuon):
    """Keras's Muon (Jordan et al. 2024), extended to convolutions, with defaults for adversarial training.

    Each kernel is taken as a matrix of inputs by outputs, and moves along its momentum with the singular
    values evened out. The last kernel, those with a single row or column, and all other weights use Adam.

    Args:
        learning_rate: A number or a schedule.
        ns_steps: Newton-Schulz steps. More than three trained no better.
        adam_lr_ratio: Adam's rate, as a multiple of `learning_rate`.
        weight_decay, adam_weight_decay: For the weights that Muon moves, and for those that Adam does.
        **options: As for `keras.optimizers.Muon`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        *,
        momentum: float = 0.9,
        ns_steps: int = 3,
        adam_lr_ratio: float = 0.5,
        adam_beta_2: float = 0.99,
        weight_decay: float | None = None,
        adam_weight_decay: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            momentum=momentum,
            ns_steps=ns_steps,
            adam_lr_ratio=adam_lr_ratio,
            adam_beta_2=adam_beta_2,
            weight_decay=weight_decay,
            adam_weight_decay=adam_weight_decay,
            **options,
        )

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._orthogonalised = frozenset(
            place
            for place, kernel in _inner_kernels(variables)
            if not any(re.search(pattern, kernel.path) for pattern in self.exclude_layers)
        )
        super().build(variables)

    def orthogonalises(self, variable: keras.Variable) -> bool:
        return self.place_of(variable) in self._orthogonalised

    def decay_of(self, variable: keras.Variable) -> Any:
        """Each step shrinks the variable by this times the rate. None is no decay."""
        return self.weight_decay if self.orthogonalises(variable) else self.adam_weight_decay

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if (decay := self.decay_of(variable)) is not None and self.may_decay(variable):
            self.assign_sub(variable, tf.cast(decay * learning_rate, variable.dtype) * variable)
        super().update_step(gradient, variable, learning_rate)

    def lr_adjust(self, x: tf.Tensor) -> tf.Tensor:
        return x if self.rms_rate is None else x * (self.rms_rate * math.sqrt(max(_as_matrix(x.shape))))

    def zeropower_via_newtonschulz5(self, x: tf.Tensor, steps: int) -> tf.Tensor:
        shape = _as_matrix(x.shape)
        matrix = tf.reshape(tf.cast(x, tf.float32), shape)
        # The short cut squares rounding errors, and accelerators multiply with fewer bits.
        on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
        if on_cpu and max(shape) > 1.5 * min(shape):
            matrix = self._through_gram_matrix(matrix, steps)
        else:
            matrix = super().zeropower_via_newtonschulz5(matrix, steps)
        return tf.cast(tf.reshape(matrix, x.shape), x.dtype)

    def _through_gram_matrix(self, x: tf.Tensor, steps: int) -> tf.Tensor:
        """The same iteration. Each step is a polynomial in the small Gram matrix, so `x` is needed twice."""
        is_tall = x.shape[0] > x.shape[1]
        x /= tf.sqrt(2 * tf.nn.l2_loss(x)) + 1e-7
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        linear, product = self.muon_a * tf.eye(min(x.shape)), None
        for step in range(steps):
            factor = linear + self.muon_b * gram + self.muon_c * (gram @ gram)
            product = factor if product is None else factor @ product
            if step < steps - 1:
                gram = factor @ gram @ factor
        return x @ product if is_tall else product @ x


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _inner_kernels(variables: Sequence[keras.Variable]) -> list[tuple[int, keras.Variable]]:
    """With their places: all but the last kernel, and those with a single row or column."""
    kernels = [(place, v) for place, v in enumerate(variables) if "kernel" in v.name and v.ndim >= 2]
    return [(place, kernel) for place, kernel in kernels[:-1] if min(_as_matrix(kernel.shape)) > 1]


def _is_untrained(kernel: np.ndarray) -> bool:
    """Whether its singular values are as even as those of independent draws, which training spreads."""
    matrix = kernel.reshape(_as_matrix(kernel.shape)).astype("float32")
    short, long = sorted(matrix.shape)
    gram = matrix @ matrix.T if len(matrix) == short else matrix.T @ matrix
    return bool(np.square(gram).sum() <= 1.25 * (1 / short + 1 / long) * np.trace(gram) ** 2)


def is_pretrained(model: keras.Layer) -> bool:
    """Whether most of the weights in the kernels before the head have been trained."""
    kernels = [weight.numpy() for _, weight in _inner_kernels(model.weights)]
    return sum(kernel.size * (-1 if _is_untrained(kernel) else 1) for kernel in kernels) > 0


@keras.saving.register_keras_serializable(package="swat_tf")
class ScheduledMuon(Muon):
    """`Muon` with a rate that `AdversarialModel.fit` lays over its own length: the default optimizer.

    The rate rises briefly, stays at `learning_rate`, and falls in a line to zero. Between epochs the model
    holds a running average of its weights, so one that stops while the rate is high is still good.

    Unless `weight_decay` is given, it starts at zero and grows with each pass over the same inputs: fast
    for a large network on few examples, which would learn them by heart. Pretrained kernels get none, and
    their steps are in proportion to their size.
    """

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self.position = self.add_variable((), dtype="int64", name="position")
        self.length = self.add_variable((), dtype="int64", name="length")
        self.pace = self.add_variable((), dtype="float32", name="pace")
        # How far each weight is ahead of its average. Unlike the average, it holds if a user sets weights.
        self.leads = self.add_optimizer_variables(variables, "lead")
        self.shows_average = self.add_variable((), dtype="float32", name="shows_average")
        # The size of each kernel that began untrained, and zero for all other variables.
        self.untrained = self.add_variable((len(variables),), dtype="float32", name="untrained")
        self.rate_factors = self.add_variable((len(variables),), "ones", "float32", name="rate_factors")
        self.decay = self.add_variable((), dtype="float32", name="decay")

    def plan(self, position: int, length: int | None) -> None:
        """Says that the next step is number `position` of a run of `length`, if that is known."""
        self.position.assign(position)
        self.length.assign(length or 0)
        if self.iterations.numpy() == 0:
            untrained, factors = np.zeros(len(self.model_variables)), np.ones(len(self.model_variables))
            for place in self._orthogonalised:
                kernel = self.model_variables[place].numpy().astype("float32")
                if _is_untrained(kernel):
                    untrained[place] = kernel.size
                elif self.rms_rate:
                    factors[place] = RELATIVE_RATE * np.sqrt(np.mean(np.square(kernel))) / self.rms_rate
            self.untrained.assign(untrained)
            self.rate_factors.assign(factors)

    def count_pass(self, steps: float) -> None:
        """Says that a pass has ended, and that it takes this many steps for an input to come again."""
        added = DECAY_PER_WEIGHT * self.untrained.numpy().sum() / steps
        self.decay.assign(min(self.decay.numpy() + added, MOST_DECAY))

    def decay_of(self, variable: keras.Variable) -> Any:
        if self.weight_decay is None and self.orthogonalises(variable):
            return self.decay.value * tf.sign(self.untrained.value[self.place_of(variable)])
        return super().decay_of(variable)

    def show_average(self, shown: bool) -> None:
        """Moves the model's weights to their running average, or back to where training had got."""
        if change := float(self.shows_average.numpy()) - shown:
            for variable, lead in zip(self.model_variables, self.leads, strict=True):
                if lead is not None:
                    moved = variable.value + change * lead.value
                    variable.assign(variable.constraint(moved) if variable.constraint else moved)
            self.shows_average.assign(float(shown))

    def forget_average(self) -> None:
        """Training goes on from the weights as they are."""
        self.shows_average.assign(0.0)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        self.build(trainable_variables)
        variables = self.model_variables if trainable_variables is None else list(trainable_variables)
        position, length = (tf.cast(count.value, tf.float32) for count in (self.position, self.length))
        rising = (position + 1) / tf.minimum(RISES_UNTIL * length + 1, LONGEST_RISE)
        falling = (length - position) / tf.maximum((1 - FALLS_FROM) * length, 1)
        unplanned = UNPLANNED_PACE * tf.minimum((position + 1) / UNPLANNED_RISE, 1)
        pace = tf.where(position < length, tf.minimum(tf.minimum(rising, falling), 1), unplanned)
        self.pace.assign(pace)

        before = [tf.convert_to_tensor(variable) for variable in variables]
        super().apply(grads, variables)
        span = pace * tf.minimum(AVERAGED_SHARE * position, AVERAGED_STEPS)
        kept = span / (span + 1)
        for variable, old in zip(variables, before, strict=True):
            if (lead := self.leads[self.place_of(variable)]) is not None:
                lead.assign(tf.cast(kept, lead.dtype) * (tf.convert_to_tensor(variable) - old + lead.value))
        self.position.assign_add(1)
        self.forget_average()

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        factor = self.pace.value * self.rate_factors.value[self.place_of(variable)]
        super().update_step(gradient, variable, learning_rate * factor)
