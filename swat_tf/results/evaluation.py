"""The result of `evaluate`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from swat_tf.core.goal import class_number
from swat_tf.core.layout import Layout
from swat_tf.results import trust
from swat_tf.results.base import BOOLEANS, LABELS, NOT_SAVED, Result, interval
from swat_tf.results.curve import Curve
from swat_tf.results.display import Block, Table, percent
from swat_tf.results.distortion import Distortion

_MOST_CLASSES_SHOWN = 20


class Gallery(NamedTuple):
    """A few examples that an attack broke. `rows` index the result's arrays, and `layout` names features."""

    rows: np.ndarray
    clean: np.ndarray
    adversarial: np.ndarray
    layout: Layout | None = None


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Evaluation(Result):
    """Clean and robust accuracy under one threat. Accuracies are fractions.

    Attributes:
        suite: `"standard"`, `"quick"`, or `"custom"` for a list of attacks.
        accuracy_by_attack: In a suite, what is left after each attack and all before it. For a list, each
            attack's own accuracy. `"fgsm"` is always FGSM's own.
        robust: Whether each example is correct when clean and under every attack.
        left_out: How many examples a time budget left unattacked. They are in no figure.
        needed_features: With budgets by name, the share of the attacks' mistakes that each feature was needed
            for: putting it alone back undoes them.
        top_k_accuracy: The share of clean examples whose class is among the `top_k` highest scores. The
            attacks aim at the highest score alone, so there is no robust figure to match it.
        predictions: The class given to each clean example.
        adversarial_predictions: The class given to each of `adversarial_examples`.
        adversarial_examples: One per example: the clean input where none was found. None, like the logits
            and the gallery, unless examples were kept. With budgets by name or several inputs, they have the
            form that the examples came in.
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
    summary_with_target = ("robust_recall", "clean_recall", "recall_interval")

    suite: str
    accuracy_by_attack: dict[str, float]
    robust: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    left_out: int = 0
    needed_features: dict[str, float] = dataclasses.field(default_factory=dict)
    top_k: int | None = None
    top_k_accuracy: float | None = None
    predictions: Any = dataclasses.field(default=None, metadata=LABELS)
    adversarial_predictions: Any = dataclasses.field(default=None, metadata=LABELS)
    adversarial_examples: Any = dataclasses.field(default=None, metadata=NOT_SAVED)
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
        """The lowest of robust accuracy and recall, plain and balanced. Gates and searches go by this."""
        return min(self.tallies[1].score, self.attacked_tallies[1].score)

    @property
    def robust_recall(self) -> float:
        """Robust accuracy on the examples that are attacked: all but those of the `target` class."""
        return self.attacked_tallies[1].overall

    @property
    def clean_recall(self) -> float:
        return self.attacked_tallies[0].overall

    @property
    def recall_interval(self) -> tuple[float, float]:
        """The 95% interval of `robust_recall`."""
        return interval(self.robust_recall, self.num_attacked)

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

    def gate(
        self, threshold: float | Mapping[Any, float], allow_warnings: Collection[str] = ()
    ) -> trust.Gate:
        """Passes if `robust_score` reaches `threshold`, the work is complete, and no doubt is left.

        A dictionary gives a bar for the robust recall of each class that it names, and one for `robust_score`
        under the key None. Where a time budget chose the number of examples, the low end of the 95% interval
        must reach each bar.
        """
        bars = threshold if isinstance(threshold, Mapping) else {None: threshold}
        if not bars:
            raise ValueError("The gate needs a bar, such as 0.7.")
        gates = [
            self._judged(name, tally, least, allow_warnings)
            for key, least in bars.items()
            for name, tally in self._gated(key).items()
        ]
        failed = [gate for gate in gates if not gate.passed]
        reasons = dict.fromkeys(gate.reason for gate in failed or gates)
        return trust.Gate(not failed, (failed or gates)[0].threshold, " ".join(reasons))

    def _gated(self, key: Any) -> dict[str, trust.Tally]:
        robust = self.tallies[1]
        if key is None:
            recall = {f"Robust recall of {self.attacked_classes}": self.attacked_tallies[1]}
            return (recall if self.threat.target is not None else {}) | {"Robust accuracy": robust}
        label = class_number(key, self.class_names, len(self.class_names or ()) or np.inf, "The gate's class")
        if label not in robust.classes:
            raise ValueError(f"The gate has a bar for {key!r}, and there was no example of that class.")
        kind = "Robust" if label in self.attacked_tallies[1].classes else "Unattacked"
        return {f"{kind} recall of {self.class_name(label)}": robust.where(lambda each: each == label)}

    def _judged(self, name: str, tally: trust.Tally, least: float, allowed: Collection[str]) -> trust.Gate:
        gate, examples = self._gate(name, tally, least, allowed), sum(tally.examples)
        # A mean over unequal classes is as uncertain as a plain one over this many examples.
        count = len(tally.classes) ** 2 / np.sum(1 / np.array(tally.examples))
        lowest = min(interval(tally.overall, examples)[0], interval(tally.balanced, count)[0])
        if gate.passed and self.left_out and lowest < least:
            reason = (
                f"The time allowed for only {examples:,} examples, so {name[0].lower()}{name[1:]} may be as "
                f"low as {lowest:.2%}, under {100 * least:g}%. Give it more time."
            )
            return trust.Gate(False, least, reason)
        return gate

    def include(self, other: Curve | Distortion) -> None:
        """Takes on another measurement of the same examples: its doubts, and its mistakes within epsilon.

        A curve also gets this result's mistakes, so that the two can't disagree.
        """
        for each in (self, other):
            each._need_labels("`include`")
        if (self.threat.target, self.threat.threshold) != (other.threat.target, other.threat.threshold):
            raise ValueError("The two results have another `target` or `threshold`.")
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
        elif not self.threat.is_per_feature:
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
        if self.threat.rules_apart_from_size != curve.threat.rules_apart_from_size:
            raise ValueError("The curve has other budgets by name.")
        for level, epsilon in enumerate(curve.epsilons):
            budget, own = curve.threat.sizes * epsilon / curve.epsilons[-1], self.threat.sizes
            if np.all(budget <= own * (1 + 1e-9)):
                self.robust &= curve.robust[:, level]
            if epsilon and np.all(budget >= own * (1 - 1e-9)):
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
        title, recalls = f"Robust accuracy {figure} on {self.num_examples:,} examples", []
        if self.threat.target is not None:
            title = (
                f"Robust recall of {self.attacked_classes} {percent(self.robust_recall)} on "
                f"{self.num_attacked:,} examples"
            )
            rows = {"clean": self.clean_recall, "robust": self.robust_recall}.items()
            cells = [(name, *self._accuracy_cells(recall, self.num_attacked)) for name, recall in rows]
            recalls = [Table(("", "Recall", "95% interval"), cells)]
        return [
            title,
            f"{self.threat}; {self.suite} attacks"
            + (f"; the time budget left out {self.left_out:,} more examples" if self.left_out else ""),
            *recalls,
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
            *([self.budget_table()] if isinstance(self.epsilon, dict) else []),
        ]

    def budget_table(self) -> Table:
        """What the attacker may do to each named feature, with those that the attacks needed most first."""
        budgets, needed = self.threat.describe_budgets(), self.needed_features
        names = sorted(budgets, key=lambda name: -needed.get(name, 0))
        return Table(
            ("Feature", "May change", "Mistakes that need it"),
            [(name, budgets[name], percent(needed.get(name))) for name in names],
        )
