"""The trials of a search, and which of them won."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from swat_tf.core.threat import Threat
from swat_tf.results import display
from swat_tf.results.base import Document, interval
from swat_tf.results.display import percent
from swat_tf.results.measurement import Measured, Measurement, columns
from swat_tf.storage import documents

if TYPE_CHECKING:
    import pandas as pd

LAMBDA, TRAINING_EPSILON, LEARNING_RATE = "lambda", "training_epsilon", "learning_rate"
COMPLETED, ONE_CLASS, BELOW_FLOOR, SUSPECT, FAILED = (
    "completed",
    "one class",
    "below floor",
    "suspect",
    "failed",
)
OBJECTIVES = {"robust_accuracy": "robust accuracy", "auac": "AUAC"}
_HEADINGS = {LAMBDA: "Lambda", TRAINING_EPSILON: "Epsilon", LEARNING_RATE: "Rate"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial(Measured):
    """One finished trial.

    Attributes:
        status: Only `"completed"` trials compete. A `"one class"` trial wins if there is none, and
            `"below floor"`, `"suspect"` and `"failed"` trials never do.
        score: The objective on the held-out examples, or its mean over the classes if that is lower. None,
            like `measurement`, if the trial failed.
        reason: Why the status is not `"completed"`.
        parent: Under Hyperband, the trial whose training this one continues.
    """

    number: int
    hyperparameters: dict[str, Any]
    epochs: int
    seconds: float
    status: str
    score: float | None = None
    measurement: Measurement | None = None
    reason: str = ""
    parent: int | None = None

    @property
    def settings(self) -> str:
        return ", ".join(f"{name} {_short(value)}" for name, value in self.hyperparameters.items())

    def __str__(self) -> str:
        if self.measurement is None:
            return f"Trial {self.number} failed ({self.settings}): {self.reason}"
        figures = f"clean {percent(self.measurement.clean_accuracy)}, score {percent(self.score)}"
        status = "" if self.status == COMPLETED else f", {self.status}"
        return f"Trial {self.number}: {figures}{status} ({self.settings})"


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SearchResult(Document):
    """What a search found. It holds no inputs and no paths.

    Attributes:
        threat: What every trial was scored under, whatever it was trained with.
        epsilons: The budgets behind AUAC, if that is the objective.
        num_examples: How many held-out examples each trial was scored on.
        held_out_indices: Their positions in the data given to the search, or in its `validation_data`.
        records: The finished trials, in order. The first is the default setting.
    """

    kind = "search result"

    threat: Threat
    algorithm: str
    max_trials: int | None
    objective: str
    min_clean_accuracy: float | None
    attacks: str
    epsilons: list[float] | None
    seed: int
    training_examples: int
    held_out_indices: list[int]
    records: list[Trial]

    @property
    def num_examples(self) -> int:
        return len(self.held_out_indices)

    @property
    def best_trial(self) -> Trial | None:
        """The highest score. Ties go to the higher clean accuracy, and then to the earlier trial."""
        ranks = {
            (trial.status == COMPLETED, trial.score, trial.measurement.clean_accuracy, -trial.number): trial
            for trial in self.records
            if trial.measurement and trial.status in (COMPLETED, ONE_CLASS)
        }
        return ranks[max(ranks)] if ranks else None

    @property
    def best_hyperparameters(self) -> dict[str, Any] | None:
        return dict(self.best_trial.hyperparameters) if self.best_trial else None

    @property
    def best_score(self) -> float | None:
        return self.best_trial.score if self.best_trial else None

    @property
    def pareto_front(self) -> list[Trial]:
        """The trustworthy trials that no other beats on both clean and robust accuracy, by clean accuracy."""
        points = [
            (trial.measurement.clean_accuracy, trial.measurement.robust_accuracy, trial)
            for trial in self.records
            if trial.measurement and trial.status != SUSPECT
        ]
        front = [
            point
            for point in points
            if not any(p[0] >= point[0] and p[1] >= point[1] and p[:2] != point[:2] for p in points)
        ]
        return [trial for *_, trial in sorted(front, key=lambda point: point[0])]

    @property
    def hyperparameter_names(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self.records for name in trial.hyperparameters))

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial. A hyperparameter named like another column gets the prefix `hp/`."""
        import pandas as pd

        rows, best, front = [], self.best_trial, {trial.number for trial in self.pareto_front}
        for trial in self.records:
            first = {"trial": trial.number, "status": trial.status}
            first["score"] = float("nan") if trial.score is None else trial.score
            last = columns(trial.measurement, self.threat) | {
                "best": trial is best,
                "pareto": trial.number in front,
            }
            last |= {name: getattr(trial, name) for name in ("epochs", "parent", "seconds", "reason")}
            chosen = {
                f"hp/{name}" if name in first | last else name: trial.hyperparameters.get(name)
                for name in self.hyperparameter_names
            }
            rows.append(first | chosen | last)
        return pd.DataFrame(rows, columns=None if rows else ["trial"]).set_index("trial")

    def to_dict(self) -> dict[str, Any]:
        best = self.best_trial
        summary = {"best_trial": best and best.number, "best_score": self.best_score}
        stored = {field.name: getattr(self, field.name) for field in dataclasses.fields(SearchResult)}
        stored |= {"threat": self.threat.to_dict(), "trials": stored.pop("records")}
        contents = summary | {"best_hyperparameters": self.best_hyperparameters} | stored
        return documents.plain(documents.stamp(self.kind, contents))

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        stored = documents.unstamp(cls.kind, document)
        stored |= {
            "threat": Threat(**stored["threat"]),
            "records": list(map(Trial.from_dict, stored["trials"])),
        }
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})

    @property
    def headline(self) -> str:
        best = self.best_trial
        if best is None or best.measurement is None:
            return f"None of {len(self.records)} trials can win"
        score = f"{OBJECTIVES[self.objective]} {percent(best.score)}"
        if best.score == best.measurement.robust_recall:
            score = f"robust recall {percent(best.score)}"
        elif best.score == best.measurement.recall_auac:
            score = f"{score} for the recall of the attacked classes"
        elif best.score != getattr(best.measurement, self.objective):
            score = f"balanced {score}"
        claim = f"Trial {best.number} is the best of {len(self.records)}: {score} on held-out examples"
        return best.measurement.qualified(claim)

    @property
    def conditions(self) -> str:
        floor = (
            f"; clean accuracy of at least {percent(self.min_clean_accuracy)}"
            if self.min_clean_accuracy
            else ""
        )
        area = f"; AUAC up to epsilon {self.epsilons[-1]:.4g}" if self.epsilons else ""
        return f"{self.threat}; {self.attacks} attacks on {self.num_examples:,} examples{area}{floor}"

    def trial_table(self) -> display.Table:
        names, best = self.hyperparameter_names, self.best_trial
        figures = {"Clean": "clean_accuracy", "Robust": "robust_accuracy"}
        figures |= {} if self.threat.target is None else {"Robust recall": "robust_recall"}
        figures |= {"AUAC": "auac"} if self.epsilons else {}
        with_epochs = len({trial.epochs for trial in self.records}) > 1
        rows = [
            (
                f"{trial.number}{' (default)' if trial.number == 0 else ''}",
                *(_short(trial.hyperparameters.get(name, "")) for name in names),
                *[str(trial.epochs)] * with_epochs,
                *(percent(getattr(trial.measurement, name, None)) for name in figures.values()),
                percent(trial.score),
                "best" if trial is best else trial.status,
            )
            for trial in self.records
        ]
        return display.Table(
            (
                "Trial",
                *(_HEADINGS.get(name, name) for name in names),
                *["Epochs"] * with_epochs,
                *figures,
                "Score",
                "Status",
            ),
            rows,
        )

    def remarks(self) -> list[str]:
        remarks = [f"Note: trial {t.number}, {t.status}. {t.reason}" for t in self.records if t.reason]
        if (best := self.best_trial) and best.measurement:
            low, high = interval(best.measurement.robust_accuracy, self.num_examples)
            remarks.append(
                f"Note: the winner's robust accuracy has a 95% interval of {percent(low)} to "
                f"{percent(high)}. The best of many trials is also the luckiest, so quote its figures on a "
                "test set."
            )
            remarks += [f"Warning {warning}" for warning in best.measurement.warnings]
        return remarks

    def blocks(self) -> list[display.Block]:
        return [self.headline, self.conditions, self.trial_table(), *self.remarks()]


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
