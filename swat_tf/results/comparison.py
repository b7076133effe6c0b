"""The result of `compare`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from swat_tf.core.threat import Threat
from swat_tf.results import display
from swat_tf.results.base import Document
from swat_tf.results.display import percent
from swat_tf.results.measurement import FIGURES, Measured, Measurement, columns, figures_under
from swat_tf.storage import documents

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = dict(zip(FIGURES, ("Clean", "FGSM", "Robust", "AUAC"), strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run(Measured):
    """One method trained with one seed. A run that failed has an `error` and no `measurement`."""

    method: str
    seed: int
    epochs: int
    training_seconds: float | None = None
    measurement: Measurement | None = None
    error: str = ""

    def __str__(self) -> str:
        found = self.measurement
        if found is None:
            return f"{self.method}, seed {self.seed}, failed. {self.error}"
        figures = f"clean {percent(found.clean_accuracy)}, robust {percent(found.robust_accuracy)}"
        return found.qualified(f"{self.method}, seed {self.seed}: {figures}")


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Comparison(Document):
    """Several methods on one network, data set and budget. It holds no inputs and no paths.

    Attributes:
        attacks, curve_attacks: `"standard"`, `"quick"` or `"custom"`, for the table and for the curves.
        epsilons: The curves' budgets, or None if there are no curves.
        num_examples: How many test examples every run was attacked on.
        records: One for each method and seed.
    """

    kind = "comparison result"

    threat: Threat
    attacks: str
    curve_attacks: str
    epsilons: list[float] | None
    epochs: int
    training_examples: int
    num_examples: int
    records: list[Run]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(run.method for run in self.records))

    @property
    def failures(self) -> list[Run]:
        return [run for run in self.records if run.measurement is None]

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each method and seed."""
        import pandas as pd

        rows = [
            {"method": run.method, "seed": run.seed}
            | columns(run.measurement, self.threat)
            | {"training_seconds": run.training_seconds, "epochs": run.epochs, "error": run.error}
            for run in self.records
        ]
        return pd.DataFrame(rows).astype({"training_seconds": float}).set_index(["method", "seed"])

    @property
    def table(self) -> pd.DataFrame:
        """A row for each method: means over the seeds that finished, and their sample standard deviations."""
        by_method = self.runs.groupby("method", sort=False)
        statistics = {"": "mean", "_std": "std"}
        table = by_method.agg(
            **{
                name + suffix: (name, statistic)
                for name in (*figures_under(self.threat), "training_seconds")
                for suffix, statistic in statistics.items()
            },
            seeds=("robust_accuracy", "count"),
            failed=("error", lambda errors: int((errors != "").sum())),
        )
        table["warnings"] = [", ".join(self._warnings(method)) for method in table.index]
        table["reliable"] = [self._is_reliable(method) for method in table.index]
        table["error"] = by_method["error"].max()
        return table

    @property
    def curves(self) -> dict[str, np.ndarray]:
        """For each method, accuracies with shape (seeds that finished, epsilons)."""
        curves = {
            method: [found.accuracies for found in self._measurements(method) if found.accuracies]
            for method in self.methods
        }
        return {method: np.array(rows) for method, rows in curves.items() if rows}

    def _measurements(self, method: str) -> list[Measurement]:
        return [run.measurement for run in self.records if run.method == method and run.measurement]

    def _is_reliable(self, method: str) -> bool:
        found = self._measurements(method)
        return bool(found) and all(each.reliable for each in found)

    def _warnings(self, method: str) -> dict[str, str]:
        return {w.code: w.message for found in self._measurements(method) for w in found.warnings}

    def to_dict(self) -> dict[str, Any]:
        stored = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        stored |= {"threat": self.threat.to_dict(), "runs": stored.pop("records")}
        contents = {"table": self.table.reset_index().to_dict("records"), **stored}
        return documents.plain(documents.stamp(self.kind, contents))

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        stored = documents.unstamp(cls.kind, document)
        stored |= {"threat": Threat(**stored["threat"]), "records": list(map(Run.from_dict, stored["runs"]))}
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})

    @property
    def headline(self) -> str:
        methods, epochs = _counted(len(self.methods), "method"), _counted(self.epochs, "epoch")
        return f"{methods}, trained for {epochs} on {self.training_examples:,} examples"

    @property
    def conditions(self) -> str:
        area = (
            f"; AUAC up to {self.epsilons[-1]:.4g} under {self.curve_attacks} attacks"
            if self.epsilons
            else ""
        )
        return f"{self.threat}; {self.attacks} attacks on {self.num_examples:,} test examples{area}"

    def method_table(self) -> display.Table:
        shown = [name for name in FIGURES if name != "auac" or self.epsilons]
        table, headings = self.table, _HEADINGS | {"balanced_robust_accuracy": "Balanced"}
        if (table["robust_accuracy"] - table["balanced_robust_accuracy"]).abs().max() > 0.005:
            shown.insert(3, "balanced_robust_accuracy")
        if self.threat.target is not None:
            shown, headings = ["robust_recall", *shown], headings | {"robust_recall": "Robust recall"}
        rows = [
            (
                f"{method}{'' if row['reliable'] or not row['seeds'] else ' (in doubt)'}",
                *(_with_spread(row[name], row[f"{name}_std"]) for name in shown),
                f"{row['training_seconds']:,.0f} s" if row["seeds"] else "",
                str(row["seeds"]),
                ", ".join(filter(None, (row["warnings"], "failed" if row["failed"] else ""))),
            )
            for method, row in table.iterrows()
        ]
        return display.Table(
            ("Method", *map(headings.__getitem__, shown), "Training", "Seeds", "Warnings"), rows
        )

    def remarks(self) -> list[str]:
        several = len(self.records) > len(self.methods)
        remarks = [
            "Note: figures are means over seeds, ± one standard deviation in points."
            if several
            else "Note: with one seed, small differences may be chance."
        ]
        shorter = {run.method: run.epochs for run in self.records if run.epochs != self.epochs}
        remarks += [
            f"Note: {method} replays each batch, so it trained for {_counted(epochs, 'epoch')}."
            for method, epochs in shorter.items()
        ]
        remarks += [
            f"Warning for {method}, {code}: {message}"
            for method in self.methods
            for code, message in self._warnings(method).items()
        ]
        return remarks + [f"Warning: {run}" for run in self.failures]

    def blocks(self) -> list[display.Block]:
        return [self.headline, self.conditions, self.method_table(), *self.remarks()]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _with_spread(mean: float, deviation: float) -> str:
    return percent(mean) + ("" if math.isnan(deviation) else f" ± {100 * deviation:.1f}")
