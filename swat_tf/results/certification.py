"""The result of `certify`."""

import dataclasses
import statistics
from collections.abc import Collection
from typing import Any

import numpy as np

from swat_tf.core.checks import positive_number
from swat_tf.results.base import BOOLEANS, FLOATS, LABELS, Result
from swat_tf.results.display import Block, Table
from swat_tf.results.trust import Gate, Tally

ABSTAINED = -1


def ceiling(sigma: float, draws: int, alpha: float) -> float:
    """The radius when every draw agrees. Only more draws or a larger sigma raise it."""
    return max(sigma * statistics.NormalDist().inv_cdf(alpha ** (1 / draws)), 0.0)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Certification(Result):
    """L2 certificates for the smoothed classifier: the model's majority vote under Gaussian noise.

    Attributes:
        sigma: The noise's standard deviation, in the units of the input.
        draws: How many noisy copies each bound counts.
        alpha: The chance that any one certificate is wrong.
        predictions: The smoothed classifier's class for each example, or -1 where it abstained.
        radii: Within this L2 distance the prediction, right or wrong, doesn't change. 0 where it abstained.
    """

    kind = "certification"
    summary = ("certified_accuracy", "abstention_rate", "mean_radius", "max_radius")

    sigma: float
    draws: int
    alpha: float
    predictions: Any = dataclasses.field(default=None, metadata=LABELS)
    radii: np.ndarray = dataclasses.field(metadata=FLOATS)
    correct: Any = dataclasses.field(default=None, metadata=BOOLEANS)

    def __post_init__(self) -> None:
        if self.correct is None:
            self.correct = self.predictions == self.labels

    def accuracy_at(self, radius: float) -> float:
        """The fraction of examples that are correct and certified to at least this radius."""
        return float(self._certified(radius).mean())

    def gate(self, threshold: float, radius: float, allow_warnings: Collection[str] = ()) -> Gate:
        """As `Evaluation.gate`, for the accuracy at this radius."""
        name = f"Certified accuracy at radius {radius:g}"
        self._need_labels("the gate")
        return self._gate(name, Tally.of(self._certified(radius), self.labels), threshold, allow_warnings)

    def _certified(self, radius: float) -> np.ndarray:
        radius = positive_number("radius", radius, or_zero=True)
        return self.correct & (self.radii >= radius)

    @property
    def max_radius(self) -> float:
        return ceiling(self.sigma, self.draws, self.alpha)

    @property
    def mean_radius(self) -> float:
        """The average certified radius, with wrong and abstained examples as 0."""
        return float(np.mean(self.radii * self.correct))

    @property
    def abstention_rate(self) -> float:
        return float(np.mean(self.radii == 0))

    @property
    def certified_accuracy(self) -> list[tuple[float, float]]:
        """(radius, accuracy) at every half sigma up to the ceiling."""
        radii = self.sigma / 2 * np.arange(1 + int(2 * self.max_radius / self.sigma))
        return [(radius, self.accuracy_at(radius)) for radius in radii.tolist()]

    def _blocks(self) -> list[Block]:
        return [
            f"Certified accuracy of the smoothed classifier on {self.num_examples:,} examples",
            f"L2, sigma {self.sigma:g}, {self.draws:,} draws; alpha {self.alpha:g}",
            Table(
                ("Radius", "Accuracy", "95% interval"),
                [
                    (f"{radius:.4g}", *self._accuracy_cells(value))
                    for radius, value in self.certified_accuracy
                ],
            ),
            f"Abstained on {self.abstention_rate:.1%}. The draws cap the radius at {self.max_radius:.4g}.",
            "The certificates hold for the majority vote under noise, not for the model's plain answer.",
        ]
