"""The result of `evaluate`."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from swat_tf.results import trust
from swat_tf.results.base import BOOLEANS, LABELS, NOT_SAVED, Result, interval
from swat_tf.results.curve import Curve
from swat_tf.results.display import Block, Table, percent
from swat_tf.results.distortion import Distortion

_MOST_CLASSES_SHOWN = 20


class Gallery(NamedTuple):
    """A few examples that an attack broke. `rows` index the result's arrays."""

    rows: np.ndarray
    clean: np.ndarray
    adversarial: np.ndarray


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Evaluation(Result):
    """Clean and robust accuracy under one threat. Accuracies are fractions.

    Attributes:
        suite: `"standard"`, `"quick"`, or `"custom"` for a list of attacks.
        accuracy_by_attack: In a suite, what is left after each attack and all before it. For a list, each
            attack's own accuracy. `"fgsm"` is always FGSM's own.
        robust: Whether each example is correct when clean and under every attack.
        left_out: How many examples a time budget left unattacked. They are in no figure.
        top_k_accuracy: The share of clean examples whose class is among the `top_k` highest scores. The
            attacks aim at the highest score alone, so there is no robust figure to match it.
        predictions: The class given to each clean example.
        adversarial_predictions: The class given to each of `adversarial_examples`.
        adversarial_examples: One per example: the clean input where none was found. None, like the logits
            and the gallery, unless examples were kept.
    """

    kind = "evaluation result"
    summary = (
        "clean_accuracy",
        "robust_accuracy",
        "balanced_robust_accuracy",
        "robust_score",
        "clean_interval",
        "robust_interval",
        "accuracy_by_class",
    )

    suite: str
    accuracy_by_attack: dict[str, float]
    robust: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    left_out: int = 0
    top_k: int | None = None
    top_k_accuracy: float | None = None
    predictions: Any = dataclasses.field(default=None, metadata=LABELS)
    adversarial_predictions: Any = dataclasses.field(default=None, metadata=LABELS)
    adversarial_examples: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)
    clean_logits: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)
    adversarial_logits: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)
    gallery: Gallery | None = dataclasses.field(default=None, metadata=NOT_SAVED)

    @property
    def epsilon(self) -> Any:
        return self.threat.epsilon

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

    @property
    def balanced_robust_accuracy(self) -> float:
        """The mean of the classes' robust accuracies. A constant answer can't do well on it."""
        return self.tallies[1].balanced

    @property
    def robust_score(self) -> float:
        """The lower of the plain and the balanced robust accuracy. Gates and searches go by this."""
        return self.tallies[1].score

    @property
    def clean_interval(self) -> tuple[float, float]:
        return interval(self.clean_accuracy, self.num_examples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The 95% interval from the sampling of examples. A stronger attack could still find more."""
        return interval(self.robust_accuracy, self.num_examples)

    @property
    def accuracy_by_class(self) -> dict[str, dict[str, float]]:
        """For each class in the data, its number of `examples` and its `clean` and `robust` accuracy."""
        clean, robust = self.tallies
        return {
            self.class_name(label): {"examples": count, "clean": c / count, "robust": r / count}
            for label, count, c, r in zip(*clean, robust.passed, strict=True)
        }

    def gate(self, threshold: float, allow_warnings: Collection[str] = ()) -> trust.Gate:
        """Passes if `robust_score` reaches `threshold`, the work is complete, and no doubt is left.

        Where a time budget chose the number of examples, the low end of the 95% interval must reach it.
        """
        tally = self.tallies[1]
        gate = self._gate("Robust accuracy", tally, threshold, allow_warnings)
        # A mean over unequal classes is as uncertain as a plain one over this many examples.
        count = len(tally.classes) ** 2 / np.sum(1 / np.array(tally.examples))
        lowest = min(self.robust_interval[0], interval(tally.balanced, count)[0])
        if gate.passed and self.left_out and lowest < threshold:
            reason = (
                f"The time allowed for only {self.num_examples:,} examples, so robust accuracy may be as "
                f"low as {lowest:.2%}, under {100 * threshold:g}%. Give it more time."
            )
            return trust.Gate(False, threshold, reason)
        return gate

    def include(self, other: Curve | Distortion) -> None:
        """Takes on another measurement of the same examples: its doubts, and its mistakes within epsilon.

        A curve also gets this result's mistakes, so that the two can't disagree.
        """
        for each in (self, other):
            each._need_labels("`include`")
        known = {warning.code for warning in self.warnings}
        self.warnings += [warning for warning in other.warnings if warning.code not in known]
        self.complete &= other.complete
        if "query-budget" in known:  # It stopped short of the other's examples.
            return
        if not (np.array_equal(self.indices, other.indices) and np.array_equal(self.labels, other.labels)):
            raise ValueError("The two results are of different examples.")
        if "random-outputs" in known:  # One's mistakes may be the luck of its own draws.
            return
        before = self.robust.sum()
        if isinstance(other, Curve):
            self._share_mistakes(other)
        elif not np.ndim(self.epsilon):
            self.robust &= ~(other.distances[:, 2 if self.norm == "linf" else 1] <= self.epsilon)
        if more := before - self.robust.sum():
            self.notes.append(
                f"The {other.kind} found {more:,} more mistakes within epsilon, which count too."
            )

    def _passes(self) -> list[np.ndarray]:
        return [self.correct, self.robust]

    def _share_mistakes(self, curve: Curve) -> None:
        if curve.norm != self.norm:
            raise ValueError("The curve is in another norm.")
        largest = np.asarray(curve.threat.epsilon)
        for level, epsilon in enumerate(curve.epsilons):
            budget, own = largest * epsilon / curve.epsilons[-1], np.asarray(self.epsilon)
            if np.all(budget <= own * (1 + 1e-9)):
                self.robust &= curve.robust[:, level]
            if np.all(budget >= own * (1 - 1e-9)):
                curve.robust[:, level] &= self.robust

    def _blocks(self) -> list[Block]:
        prefix = "under " if self.suite == "custom" else "after "
        accuracies = {
            **({f"clean, top {self.top_k}": self.top_k_accuracy} if self.top_k_accuracy is not None else {}),
            "clean": self.clean_accuracy,
            **{prefix + name: accuracy for name, accuracy in self.accuracy_by_attack.items()},
            "robust": self.robust_accuracy,
        }
        classes = list(self.accuracy_by_class.items())
        figure = percent(self.robust_accuracy)
        if (balanced := percent(self.balanced_robust_accuracy)) != figure:
            figure += f" ({balanced} as a mean over the classes)"
        heading = "Class"
        if len(classes) > _MOST_CLASSES_SHOWN:
            classes = sorted(classes, key=lambda item: item[1]["robust"])[:_MOST_CLASSES_SHOWN]
            heading = "Weakest classes"
        return [
            f"Robust accuracy {figure} on {self.num_examples:,} examples",
            f"{self.threat}; {self.suite} attacks"
            + (f"; the time budget left out {self.left_out:,} more examples" if self.left_out else ""),
            Table(
                ("", "Accuracy", "95% interval"),
                [(name, *self._accuracy_cells(accuracy)) for name, accuracy in accuracies.items()],
            ),
            Table(
                (heading, "Examples", "Clean", "Robust"),
                [
                    (name, f"{c['examples']:,}", percent(c["clean"]), percent(c["robust"]))
                    for name, c in classes
                ],
            ),
        ]
