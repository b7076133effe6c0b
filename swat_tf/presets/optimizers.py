"""Optimizers with their schedules, described apart from the length of a run."""

import dataclasses
from typing import Any, get_args

import keras
import tensorflow as tf

from swat_tf.optimizers import ScheduledMuon

schedules = keras.optimizers.schedules


@dataclasses.dataclass(frozen=True)
class FallingMuon:
    """The default optimizer, `ScheduledMuon`, which learns the length of a run from `fit`."""

    learning_rate: float = 0.01
    weight_decay: float | None = None

    def build(self, steps: int) -> keras.optimizers.Optimizer:
        return ScheduledMuon(float(self.learning_rate), weight_decay=self.weight_decay)


@dataclasses.dataclass(frozen=True)
class WarmCosineAdam:
    """Adam, rising linearly to `learning_rate` over the fraction `warmup` of a run, then on a cosine to 0."""

    learning_rate: float = 3e-3
    warmup: float = 0.1

    def build(self, steps: int) -> keras.optimizers.Optimizer:
        return keras.optimizers.Adam(self._schedule(steps))

    def _schedule(self, steps: int) -> keras.optimizers.schedules.LearningRateSchedule:
        rising = int(self.warmup * steps)
        # The first step learns too, which matters in a run of a few steps.
        start = self.learning_rate / (rising + 1)
        if rising == 0:
            return schedules.CosineDecay(start, steps)
        return schedules.CosineDecay(
            start, max(steps - rising, 1), warmup_target=self.learning_rate, warmup_steps=rising
        )


@dataclasses.dataclass(frozen=True)
class WarmCosineAdamW(WarmCosineAdam):
    """The same, and each step shrinks the weights by the rate times `weight_decay`."""

    weight_decay: float = 0.05

    def build(self, steps: int) -> keras.optimizers.Optimizer:
        return keras.optimizers.AdamW(self._schedule(steps), self.weight_decay)


@dataclasses.dataclass(frozen=True)
class SteppedSGD:
    """SGD with momentum, whose rate is multiplied by `factor` at each of the fractions `drops` of a run."""

    drops: tuple[float, ...]
    factor: float
    learning_rate: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def build(self, steps: int) -> keras.optimizers.Optimizer:
        last_steps = [max(round(drop * steps) - 1, 0) for drop in self.drops]
        rates = [self.learning_rate * self.factor**count for count in range(len(self.drops) + 1)]
        schedule = schedules.PiecewiseConstantDecay(last_steps, rates)
        return CoupledSGD(learning_rate=schedule, momentum=self.momentum, coupled_decay=self.weight_decay)


type OptimizerSettings = FallingMuon | WarmCosineAdam | WarmCosineAdamW | SteppedSGD


def to_dict(optimizer: OptimizerSettings) -> dict[str, Any]:
    return {"type": type(optimizer).__name__, **dataclasses.asdict(optimizer)}


def from_dict(stored: dict[str, Any]) -> OptimizerSettings:
    kinds: dict[str, Any] = {kind.__name__: kind for kind in get_args(OptimizerSettings.__value__)}
    return kinds[stored["type"]](**{name: value for name, value in stored.items() if name != "type"})


@keras.saving.register_keras_serializable(package="swat_tf")
class CoupledSGD(keras.optimizers.SGD):
    """SGD that adds `coupled_decay` × weight to each gradient, which is what the papers mean by weight decay.

    Keras's own `weight_decay` bypasses the momentum, so at a momentum of 0.9 it is ten times weaker.
    """

    def __init__(self, coupled_decay: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coupled_decay = coupled_decay

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        decayed = tf.cast(tf.convert_to_tensor(gradient), variable.dtype) + self.coupled_decay * variable
        super().update_step(decayed, variable, learning_rate)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "coupled_decay": self.coupled_decay}
