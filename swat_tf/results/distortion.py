"""The result of `minimal_distortion`."""

import dataclasses

import numpy as np

from swat_tf.results.base import BOOLEANS, FLOATS, NOT_SAVED, Result
from swat_tf.results.display import Block, Table


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Distortion(Result):
    """How little change an attack needed. Examples that were wrong already are in no mean and no rate.

    Attributes:
        attack: The attack and its settings.
        success: Whether each example was correct, and the attack found a mistake.
        distances: The L1, L2 and L-infinity distortion, with shape (examples, 3). NaN without success.
        adversarial_examples: If kept, one per example: the clean input where none was found.
    """

    kind = "minimal distortion"
    summary = ("l1", "l2", "linf", "success_rate", "clean_accuracy", "accuracy")

    attack: str
    success: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    distances: np.ndarray = dataclasses.field(metadata=FLOATS)
    adversarial_examples: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)

    @property
    def l1(self) -> float:
        return _mean(self.distances[self.success, 0])

    @property
    def l2(self) -> float:
        return _mean(self.distances[self.success, 1])

    @property
    def linf(self) -> float:
        return _mean(self.distances[self.success, 2])

    @property
    def success_rate(self) -> float:
        return _mean(self.success[self.correct])

    @property
    def accuracy(self) -> float:
        """The accuracy left after the attack. With no budget, this is not a robust accuracy."""
        return _mean(self.correct & ~self.success)

    def _blocks(self) -> list[Block]:
        found = self.distances[self.success].T
        rows = [
            (name, f"{np.mean(values):.4g}", f"{np.median(values):.4g}")
            for name, values in zip(("L1", "L2", "L∞"), found, strict=True)
            if len(values)
        ]
        return [
            f"Minimal distortion: {self.success.sum():,} of {self.correct.sum():,} correct examples broken",
            f"{self.attack}; {self.threat.describe_bounds()}",
            Table(("Norm", "Mean", "Median"), rows),
        ]


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else float("nan")
