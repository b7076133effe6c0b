"""What every result has: its examples, its warnings, its tables and its JSON form."""

import dataclasses
import statistics
from typing import Any, ClassVar, Self

import numpy as np

from swat_tf.core.threat import Threat
from swat_tf.results import display
from swat_tf.results.trust import ResultWarning, Tally, Trusted
from swat_tf.storage import atomic, documents
from swat_tf.storage.atomic import Location


def interval(accuracy: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy measured on `count` examples."""
    spread = statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    middle = (accuracy + spread / 2) / (1 + spread)
    half = (spread * accuracy * (1 - accuracy) + spread**2 / 4) ** 0.5 / (1 + spread)
    return max(min(middle - half, accuracy), 0.0), min(max(middle + half, accuracy), 1.0)


# Field metadata. A "dtype" marks an array, which JSON holds as a list.
BOOLEANS, INTEGERS, FLOATS = {"dtype": "bool"}, {"dtype": "int64"}, {"dtype": "float64"}
# A field that holds or reveals inputs is never saved.
NOT_SAVED = {"saved": False}
# Predictions give the labels away too, wherever they are right.
LABELS = INTEGERS | {"labels": True}
# Format 1 always held the labels.
FORMAT_VERSION = 2


class Document(display.Displayed):
    """Whatever is shown as tables and saved as JSON."""

    kind: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON: the headline figures, and then all that `from_dict` needs."""
        raise NotImplementedError

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        raise NotImplementedError

    def save(self, path: Location) -> None:
        """Writes JSON, atomically. `swat_tf.results.load` reads it back."""
        atomic.write_bytes(path, documents.dumps(self.to_dict()))

    @classmethod
    def load(cls, path: Location) -> Self:
        return documents.parse(path, cls.from_dict)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Result(Trusted, Document):
    """The base of all results.

    Attributes:
        threat: The norm and bounds, and the largest epsilon tried (0 where there is no budget).
        labels: The true class of each example. None, like the predictions, in a result saved without them.
        indices: Each example's position in the data: 0, 1, 2 and so on, unless `max_examples` drew a sample.
        correct: Whether each clean example is classified correctly.
        class_names: In the order of the model's outputs, if known.
        warnings: Reasons to doubt the figures.
        notes: What was swapped or added to suit the model, the data or the attacks asked for.
        complete: False if the model's gradients were unusable, or the work was cut short.
        queries: How many inputs were sent to a served model.
        version: The version of an exported or served model.
        class_counts: What the figures by class need, in place of the labels. See `tallies`.
    """

    summary: ClassVar[tuple[str, ...]]
    summary_with_target: ClassVar[tuple[str, ...]] = ()

    threat: Threat
    labels: Any = dataclasses.field(default=None, metadata=LABELS)
    indices: np.ndarray = dataclasses.field(metadata=INTEGERS)
    correct: np.ndarray = dataclasses.field(metadata=BOOLEANS)
    class_names: tuple[str, ...] | None = None
    warnings: list[ResultWarning] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    complete: bool = True
    seed: int = 0
    queries: int | None = None
    version: int | None = None
    class_counts: Any = dataclasses.field(default=None, metadata=NOT_SAVED)

    @property
    def num_examples(self) -> int:
        return len(self.indices)

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def norm(self) -> str:
        return self.threat.norm

    @property
    def bounds(self) -> Any:
        return self.threat.bounds

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names else str(label)

    @property
    def tallies(self) -> list[Tally]:
        """The counts by class: of the correct examples, and then of those that withstand each budget."""
        if self.labels is not None:
            return [Tally.of(passes, self.labels) for passes in self._passes()]
        classes, examples = self.class_counts["classes"], self.class_counts["examples"]
        return [Tally(classes, examples, passed) for passed in self.class_counts["passed"]]

    @property
    def attacked_tallies(self) -> list[Tally]:
        """`tallies` without the class that the attacker wants."""
        if self.threat.target is None:
            return self.tallies
        return [
            tally.where(lambda label: self.class_name(label) != str(self.threat.target))
            for tally in self.tallies
        ]

    @property
    def num_attacked(self) -> int:
        """How many examples are not of the target class."""
        return sum(self.attacked_tallies[0].examples)

    @property
    def attacked_classes(self) -> str:
        """Their names, for a sentence."""
        names = [self.class_name(label) for label in self.attacked_tallies[0].classes]
        if len(names) > 3:
            return f"every class but {self.threat.target}"
        return ("" if self.class_names else "class ") + " and ".join(names)

    def _passes(self) -> list[np.ndarray]:
        return [self.correct]

    def _need_labels(self, purpose: str) -> None:
        if self.labels is None:
            raise ValueError(
                f"This result lacks its labels, which {purpose} needs. Save it with `labels=True`."
            )

    def to_dict(self, *, labels: bool = False) -> dict[str, Any]:
        """Plain values, fit for JSON. Each example's label and predictions are left out, unless `labels`."""
        saved = [
            field.name
            for field in dataclasses.fields(self)
            if field.metadata.get("saved", True)
            and (not field.metadata.get("labels") or (labels and self.labels is not None))
        ]
        aimed = () if self.threat.target is None else self.summary_with_target
        contents = {
            name: getattr(self, name)
            for name in (*aimed, *self.summary, "reliable", "doubts", "num_examples", *saved)
        }
        contents = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in contents.items()}
        tallies = self.tallies
        contents["class_counts"] = tallies[0]._asdict() | {"passed": [each.passed for each in tallies]}
        contents = contents.pop("threat").to_dict() | contents
        return documents.plain(documents.stamp(self.kind, contents, FORMAT_VERSION))

    def save(self, path: Location, *, labels: bool = False) -> None:
        """Writes `to_dict` as JSON, atomically. `swat_tf.results.load` reads it back."""
        atomic.write_bytes(path, documents.dumps(self.to_dict(labels=labels)))

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        stored = documents.unstamp(cls.kind, document, FORMAT_VERSION)
        threat = Threat.from_dict(stored)
        values: dict[str, Any] = {"threat": threat}
        for field in dataclasses.fields(cls):
            if field.name in stored:
                dtype = field.metadata.get("dtype")
                values[field.name] = np.array(stored[field.name], dtype) if dtype else stored[field.name]
        values["warnings"] = [ResultWarning(**warning) for warning in stored["warnings"]]
        values["class_names"] = stored["class_names"] and tuple(stored["class_names"])
        return cls(**values)

    def blocks(self) -> list[display.Block]:
        """The title, lines and tables that every display of this result is made from."""
        remarks = [f"Note: {note}" for note in self.notes] + [f"Warning {w}" for w in self.warnings]
        if (absent := len(self.class_names or ()) - len(self.tallies[0].classes)) > 0:
            remarks.insert(
                0, f"Note: {absent:,} of the model's classes had no example, and are in no figure."
            )
        if self.queries is not None:
            remarks.insert(0, f"{self.queries:,} inputs were sent to the server.")
        title, *rest = self._blocks()
        return [self.qualified(str(title)), *rest, *remarks]

    def _blocks(self) -> list[display.Block]:
        raise NotImplementedError

    def _accuracy_cells(self, accuracy: float, count: int | None = None) -> tuple[str, str]:
        return display.percent(accuracy), " to ".join(
            map(display.percent, interval(accuracy, count or self.num_examples))
        )
