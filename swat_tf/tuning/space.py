"""The three settings that every search varies, and their ranges."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from swat_tf.core.checks import positive_number
from swat_tf.core.configurable import constructor_arguments
from swat_tf.experiments.experiment import Experiment
from swat_tf.methods import Method
from swat_tf.presets import Preset
from swat_tf.results.trials import LAMBDA, LEARNING_RATE, TRAINING_EPSILON

type Ranges = Mapping[str, float | tuple[float, float]]

# As multiples of the default setting.
_RANGES = {LAMBDA: (1 / 8, 4.0), TRAINING_EPSILON: (0.75, 1.5), LEARNING_RATE: (1 / 4, 4.0)}


class Space:
    """`ranges` replaces a setting's range with `(lowest, highest)`, or fixes it at a number."""

    def __init__(self, experiment: Experiment, ranges: Ranges | None) -> None:
        self._experiment = experiment
        method = experiment.preset.build_method()
        weight = constructor_arguments(method, Method).get("weight")
        self._defaults = {} if weight is None else {LAMBDA: float(weight)}
        self._defaults[TRAINING_EPSILON] = experiment.axis.unit
        self._defaults[LEARNING_RATE] = experiment.preset.optimizer.learning_rate
        self._ranges = {
            name: (default * _RANGES[name][0], default * _RANGES[name][1])
            for name, default in self._defaults.items()
        }
        if not experiment.axis.allows(self._ranges[TRAINING_EPSILON][1]):
            self._ranges[TRAINING_EPSILON] = (self._ranges[TRAINING_EPSILON][0], experiment.axis.unit)
        for name, given in (ranges or {}).items():
            if name not in self._ranges:
                raise ValueError(f"This search has no {name!r}. It varies: {', '.join(self._ranges)}.")
            self._ranges[name] = _checked(name, given)
        experiment.axis.threat_at(self._ranges[TRAINING_EPSILON][1])

    def declare(self, hp: Any) -> None:
        """Leaves alone any of the three that `build_classifier` has declared itself."""
        for name, (low, high) in self._ranges.items():
            if low == high:
                hp.Fixed(name, low)
            else:
                hp.Float(name, low, high, sampling="log", default=min(max(self._defaults[name], low), high))

    def preset_for(self, values: Mapping[str, Any]) -> Preset:
        preset = self._experiment.preset
        weight = {"weight": values[LAMBDA]} if LAMBDA in self._ranges else {}
        return preset.replace(
            epsilon=self._experiment.axis.threat_at(values[TRAINING_EPSILON]).epsilon,
            learning_rate=values[LEARNING_RATE],
            method_options={**preset.method_options, **weight},
        )


def _checked(name: str, given: Any) -> tuple[float, float]:
    if np.ndim(given) == 0:
        value = positive_number(name, given, or_zero=name == LAMBDA)
        return value, value
    ends = [positive_number(name, end) for end in given]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(
            f"The range of `{name}` must be (lowest, highest), or one number. Received: {given!r}."
        )
    return ends[0], ends[1]
