"""What every result has: its examples, its warnings, its tables and its JSON form."""

import dataclasses
import os
import statistics
from typing import Any, ClassVar, Self

import numpy as np

from swat_tf.core.threat import Threat
from swat_tf.results import display
from swat_tf.results.trust import ResultWarning, Trusted
from swat_tf.storage import documents


def interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy measured on `count` examples."""
    spread = statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    middle = (accuracy + spread / 2) / (1 + spread)
    half = (spread * accuracy * (1 - accuracy) + spread**2 / 4) ** 0.5 / (1 + spread)
    return max(min(middle - half, accuracy), 0.0), min(max(middle + half, accuracy), 1.0)


# Field metadata. A "dtype" marks an array, which JSON holds as a list.
BOOLEANS, INTEGERS, FLOATS = {"dtype": "bool"}, {"dtype": "int64"}, {"dtype": "float64"}
# A field that holds or reveals inputs is never saved.
NOT_SAVED = {"saved": False}


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Result(Trusted, display.Displayed):
    """The base of all results.

    Attributes:
        threat: The norm and bounds, and the largest epsilon tried (0 where there is no budget).
        labels: The true class of each example.
        indices: Each example's position in the data: 0, 1, 2 and so on, unless `max_examples` drew a sample.
        class_names: In the order of the model's outputs, if known.
        warnings: Reasons to doubt the figures.
        notes: What was swapped or added to suit the model, the data or the attacks asked for.
        complete: False if the model's gradients were unusable, or the work was cut short.
        queries: How many inputs were sent to a served model.
        version: The version of an exported or served model.
    """

    kind: ClassVar[str]
    summary: ClassVar[tuple[str, ...]]

    threat: Threat
    labels: np.ndarray = dataclasses.field(metadata=INTEGERS)
    indices: np.ndarray = dataclasses.field(metadata=INTEGERS)
    class_names: tuple[str, ...] | None = None
    warnings: list[ResultWarning] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    complete: bool = True
    seed: int = 0
    queries: int | None = None
    version: int | None = None

    @property
    def num_examples(self) -> int:
        return len(self.labels)

    @property
    def norm(self) -> str:
        return self.threat.norm

    @property
    def bounds(self) -> Any:
        return self.threat.bounds

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names else str(label)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON: the headline figures, and then all that `from_dict` needs."""
        return documents.plain(documents.stamp(self.kind, self._contents()))

    def _contents(self) -> dict[str, Any]:
        saved = [field.name for field in dataclasses.fields(self) if field.metadata.get("saved", True)]
        contents = {
            name: getattr(self, name)
            for name in (*self.summary, "reliable", "doubts", "num_examples", *saved)
        }
        contents = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in contents.items()}
        threat = contents.pop("threat").to_dict()
        return {**threat, **contents}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        stored = documents.unstamp(cls.kind, document)
        threat = Threat(stored["epsilon"], stored["norm"], stored["bounds"], stored.get("padding"))
        values: dict[str, Any] = {"threat": threat}
        for field in dataclasses.fields(cls):
            if field.name in stored:
                dtype = field.metadata.get("dtype")
                values[field.name] = np.array(stored[field.name], dtype) if dtype else stored[field.name]
        values["warnings"] = [ResultWarning(**warning) for warning in stored["warnings"]]
        values["class_names"] = stored["class_names"] and tuple(stored["class_names"])
        return cls(**values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the result as JSON, atomically. `swat_tf.results.load` reads it back."""
        documents.write(path, self.kind, self._contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.from_dict(documents.stamp(cls.kind, documents.read(path, cls.kind)))

    def blocks(self) -> list[display.Block]:
        """The title, lines and tables that every display of this result is made from."""
        remarks = [f"Note: {note}" for note in self.notes] + [f"Warning {w}" for w in self.warnings]
        if (absent := len(self.class_names or ()) - len(np.unique(self.labels))) > 0:
            remarks.insert(
                0, f"Note: {absent:,} of the model's classes had no example, and are in no figure."
            )
        if self.queries is not None:
            remarks.insert(0, f"{self.queries:,} inputs were sent to the server.")
        title, *rest = self._blocks()
        return [self.qualified(str(title)), *rest, *remarks]

    def _blocks(self) -> list[display.Block]:
        raise NotImplementedError

    def _accuracy_cells(self, accuracy: float) -> tuple[str, str]:
        return display.percent(accuracy), " to ".join(
            map(display.percent, interval(accuracy, self.num_examples))
        )
