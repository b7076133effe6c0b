"""The figures that searches and comparisons keep of each trained model, and the tables made of them."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from swat_tf.core.threat import Threat
from swat_tf.results.trust import ResultWarning, Trusted
from swat_tf.storage import atomic

if TYPE_CHECKING:
    import pandas as pd

FIGURES = ("clean_accuracy", "fgsm_accuracy", "robust_accuracy", "auac")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement(Trusted):
    """One model under attack. Accuracies are fractions.

    Attributes:
        balanced_robust_accuracy, balanced_auac: The means over the classes.
        robust_recall, recall_auac: Of the attacked classes, if the attacker has a target.
        accuracies: The curve, if one was measured.
        predicts_one_class: Every example got the same answer, though the labels differ.
    """

    clean_accuracy: float
    fgsm_accuracy: float | None
    robust_accuracy: float
    balanced_robust_accuracy: float | None = None
    auac: float | None = None
    balanced_auac: float | None = None
    robust_recall: float | None = None
    recall_auac: float | None = None
    accuracies: list[float] | None = None
    predicts_one_class: bool = False
    warnings: list[ResultWarning] = dataclasses.field(default_factory=list)
    complete: bool = True

    def score(self, figure: str) -> float:
        """The lowest of `"robust_accuracy"` or `"auac"`, its balanced form and its recall."""
        names = (figure, f"balanced_{figure}", "recall_auac" if figure == "auac" else "robust_recall")
        return min(value for name in names if (value := getattr(self, name)) is not None)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        found: Any = [ResultWarning(**warning) for warning in stored["warnings"]]
        return cls(**stored | {"warnings": found})


class Measured:
    """The base of a dataclass with a field `measurement`, which is None after a failure."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        found = stored["measurement"] and Measurement.from_dict(stored["measurement"])
        return cls(**{k: v for k, v in stored.items() if k != "revision"} | {"measurement": found})


def figures_under(threat: Threat) -> tuple[str, ...]:
    return (*FIGURES, "balanced_robust_accuracy", *["robust_recall"] * (threat.target is not None))


def columns(measurement: Measurement | None, threat: Threat) -> dict[str, Any]:
    """A table's cells, with NaN for what was not measured."""
    figures = {name: getattr(measurement, name, None) for name in figures_under(threat)}
    codes = ", ".join(warning.code for warning in measurement.warnings) if measurement else ""
    return {name: float("nan") if value is None else value for name, value in figures.items()} | {
        "warnings": codes
    }


def write_csv(table: pd.DataFrame, path: atomic.Location) -> None:
    """Writes atomically, with an apostrophe before any text that a spreadsheet would run as a formula."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = table.reset_index().map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\r\n")
    atomic.write_bytes(path, text.encode())
