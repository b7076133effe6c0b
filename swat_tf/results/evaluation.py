"""The result of `evaluate`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from swat_tf.results.base import BOOLEANS, INTEGERS, NOT_SAVED, Result, interval
from swat_tf.results.display import Block, Table, percent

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
        correct: Whether each clean example is classified correctly.
        robust: Whether each example is correct when clean and under every attack.
        predictions: The class given to each clean example.
        adversarial_predictions: The class given to each of `adversarial_examples`.
        adversarial_examples: One per example: the clean input where none was found. None, like the logits
            and the gallery, unless examples were kept.
    """

    kind = "evaluation result"
    summary = ("clean_accuracy", "robust_accuracy", "clean_interval", "robust_interval", "accuracy_by_class")

    suite: str
    accuracy_by_attack: dict[str, float]
    correct: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    robust: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    predictions: np.ndarray = dataclasses.field(metadata=INTEGERS)
    adversarial_predictions: np.ndarray = dataclasses.field(metadata=INTEGERS)
    adversarial_examples: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)
    clean_logits: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)
    adversarial_logits: np.ndarray | None = dataclasses.field(default=None, metadata=NOT_SAVED)
    gallery: Gallery | None = dataclasses.field(default=None, metadata=NOT_SAVED)

    @property
    def epsilon(self) -> Any:
        return self.threat.epsilon

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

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
        labels, members, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        clean, robust = (np.bincount(members, right) / counts for right in (self.correct, self.robust))
        return {
            self.class_name(label): {"examples": int(count), "clean": float(c), "robust": float(r)}
            for label, count, c, r in zip(labels, counts, clean, robust, strict=True)
        }

    def _blocks(self) -> list[Block]:
        prefix = "under " if self.suite == "custom" else "after "
        accuracies = {
            "clean": self.clean_accuracy,
            **{prefix + name: accuracy for name, accuracy in self.accuracy_by_attack.items()},
            "robust": self.robust_accuracy,
        }
        classes = list(self.accuracy_by_class.items())
        claim = "Robust accuracy" if self.complete else "Robustness not established: the attacks left"
        heading = "Class"
        if len(classes) > _MOST_CLASSES_SHOWN:
            classes = sorted(classes, key=lambda item: item[1]["robust"])[:_MOST_CLASSES_SHOWN]
            heading = "Weakest classes"
        return [
            f"{claim} {percent(self.robust_accuracy)} on {self.num_examples:,} examples",
            f"{self.threat}; {self.suite} attacks",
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
