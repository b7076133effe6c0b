"""The budgets of a curve around one threat."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from swat_tf.threat import Threat


@dataclasses.dataclass(frozen=True)
class Axis:
    """Names other budgets by one number: epsilon or, with an epsilon per feature, a multiple of it."""

    threat: Threat

    @property
    def unit(self) -> float:
        """The number for the threat's own budget."""
        return 1.0 if np.ndim(self.threat.epsilon) else self.threat.epsilon

    @property
    def feature_scale(self) -> Any:
        """For `accuracy_curve`."""
        return self.threat.epsilon if np.ndim(self.threat.epsilon) else 1.0

    def threat_at(self, epsilon: float) -> Threat:
        """Raises for a budget as wide as the input range."""
        return copy.replace(self.threat, epsilon=epsilon * np.asarray(self.feature_scale))

    def allows(self, epsilon: float) -> bool:
        try:
            return bool(self.threat_at(epsilon))
        except ValueError:
            return False

    def multiples(self, factors: Iterable[float]) -> list[float]:
        """These multiples of the threat's budget, as far as they are allowed."""
        return list(filter(self.allows, (factor * self.unit for factor in factors)))
