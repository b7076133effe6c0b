"""The result of `accuracy_curve`, and the area under it."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from swat_tf.results.base import BOOLEANS, NOT_SAVED, Result, interval
from swat_tf.results.display import Block, Table, percent


def sorted_epsilons(epsilons: ArrayLike) -> list[float]:
    grid = np.asarray(epsilons, "float64")
    if grid.ndim != 1 or not np.all(np.isfinite(grid) & (grid >= 0)) or not grid.any():
        raise ValueError(
            f"`epsilons` must list finite numbers, none negative and one above 0. Received: {epsilons!r}."
        )
    return np.unique(grid).tolist()


def auac(epsilons: ArrayLike, accuracies: ArrayLike) -> float:
    """The area under the accuracy curve by trapezoids, over the largest epsilon (Bouniot et al. 2021).

    It is in the units of `accuracies`, and compares only between curves with the same largest epsilon.
    """
    grid, values = sorted_epsilons(epsilons), np.asarray(accuracies, "float64")
    if values.shape != np.shape(epsilons) or len(grid) != len(values) or not np.isfinite(values).all():
        raise ValueError("Give one finite accuracy for each epsilon, and no epsilon twice.")
    if grid[0] != 0:
        raise ValueError("The area starts at epsilon 0. Add it, with the clean accuracy.")
    return float(np.trapezoid(values[np.argsort(epsilons)], grid) / grid[-1])


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Curve(Result):
    """Robust accuracy at several budgets.

    Attributes:
        epsilons: The budgets, sorted.
        protocol: `"worst-case"` or `"poster"`.
        robust: Whether each example survives each budget, with shape (examples, epsilons).
        adversarial_examples: If kept, the mistake at the smallest budget with one, else the clean input.
    """

    kind = "accuracy curve"
    summary = ("auac", "balanced_auac", "clean_accuracy", "accuracies", "intervals")
    summary_with_target = ("recall_auac", "recalls")

    epsilons: list[float]
    suite: str
    protocol: str
    robust: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    adversarial_examples: Any = dataclasses.field(default=None, metadata=NOT_SAVED)

    @property
    def accuracies(self) -> list[float]:
        return self.robust.mean(axis=0).tolist()

    @property
    def intervals(self) -> list[tuple[float, float]]:
        return [interval(accuracy, self.num_examples) for accuracy in self.accuracies]

    @property
    def points(self) -> dict[float, float]:
        """Accuracy by epsilon, from the clean accuracy at 0 whether or not 0 was asked for."""
        return {0.0: self.clean_accuracy, **dict(zip(self.epsilons, self.accuracies, strict=True))}

    @property
    def auac(self) -> float:
        return auac(list(self.points), list(self.points.values()))

    @property
    def balanced_auac(self) -> float:
        """The area under the curve of the mean over the classes."""
        points = {
            epsilon: tally.balanced
            for epsilon, tally in zip([0.0, *self.epsilons], self.tallies, strict=True)
        }
        return auac(list(points), list(points.values()))

    @property
    def recalls(self) -> list[float]:
        """The robust recall of the attacked classes at each budget. With no target, `accuracies`."""
        return [tally.overall for tally in self.attacked_tallies[1:]]

    @property
    def recall_points(self) -> dict[float, float]:
        recalls = (tally.overall for tally in self.attacked_tallies)
        return dict(zip([0.0, *self.epsilons], recalls, strict=True))

    @property
    def recall_auac(self) -> float:
        return auac(list(self.recall_points), list(self.recall_points.values()))

    def _passes(self) -> list[np.ndarray]:
        return [self.correct, *self.robust.T]

    def _blocks(self) -> list[Block]:
        is_aimed = self.threat.target is not None
        of = f" for the recall of {self.attacked_classes}" * is_aimed
        points = zip(self.epsilons, self.recalls, strict=True)
        return [
            f"AUAC {percent(self.recall_auac)}{of} up to epsilon {self.epsilons[-1]:.4g}, "
            f"on {self.num_attacked:,} examples",
            f"{self.threat.norm_name}, {self.threat.describe_bounds()}{self.threat.describe_goal()}; "
            f"{self.suite} attacks, {self.protocol} protocol",
            Table(
                ("Epsilon", "Recall" if is_aimed else "Accuracy", "95% interval"),
                [(f"{each:.4g}", *self._accuracy_cells(share, self.num_attacked)) for each, share in points],
            ),
        ]
